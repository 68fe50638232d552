import os

import pytest
from playwright.sync_api import expect

from tests.browser.lab import CHROMIUM, PATIENCE, Lab

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="session")
def running_lab():
    if CHROMIUM is None:
        message = "Chromium is not on PATH, so the browser tests cannot run"
        if os.environ.get("WORKBENCH_REQUIRE_BROWSER") == "1":
            pytest.fail(f"{message}, and WORKBENCH_REQUIRE_BROWSER=1 forbids skipping them")
        pytest.skip(message)
    with Lab() as lab:
        lab.run("import workbench as wb")
        yield lab


@pytest.fixture
def lab(running_lab):
    """An empty notebook on the shared kernel, with `wb` imported. JavaScript errors fail a test."""
    running_lab.clear()
    running_lab.errors.clear()
    yield running_lab
    running_lab.value("'tuner' in globals() and tuner.close()")  # A failed test may leave it busy.
    assert running_lab.errors == []
