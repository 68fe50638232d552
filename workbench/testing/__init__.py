"""Tools for testing your own stages and caches, as the workbench tests its own."""

from workbench.testing.audit import Audit, audit_cache

__all__ = ["Audit", "audit_cache"]
