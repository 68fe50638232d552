"""Loading, tokens and chat templates, and tiny offline models."""
