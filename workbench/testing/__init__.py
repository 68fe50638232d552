"""Tools for testing your own stages and caches, as the workbench tests its own."""

from workbench.testing.audit import Audit, audit_cache
from workbench.testing.stage_laws import check_stage
from workbench.testing.strategies import histories, logits, samplers, steps, values

__all__ = [
    "Audit",
    "audit_cache",
    "check_stage",
    "histories",
    "logits",
    "samplers",
    "steps",
    "values",
]
