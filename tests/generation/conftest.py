import pytest

from workbench.generation import drafts


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Tiny drafts are as large as their targets, and would seldom guess more than one token."""
    monkeypatch.setattr(drafts, "_HIGHEST_COST", 0.05)
