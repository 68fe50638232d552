"""From logits to a token: stages, chains, engines, noise and grammars. Knows no model."""
