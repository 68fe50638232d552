"""Helpers that tests in several folders share."""

from pathlib import Path

from hypothesis import settings

ROOT = Path(__file__).parent.parent


def examples(quick):
    """A costly property's number of examples: `quick` in CI, scaled up by the deep profile."""
    return quick * settings().max_examples // settings.get_profile("quick").max_examples
