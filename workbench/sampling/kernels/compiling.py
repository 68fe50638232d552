"""Compiling with Numba, and telling the user why the first use is slow."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba.core import event

from workbench.errors import notice

_say_once = cache(notice)


def build(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """`function` under an eager Numba `decorator(cache=)`, from the disk cache if it is there."""

    class Announcer(event.Listener):
        def on_start(self, started: event.Event) -> None:
            if started.data["module"] == function.__module__:  # Not another thread's own code.
                _say_once("Compiling for this processor. Only the first use waits for this.")

        def on_end(self, ended: event.Event) -> None:
            """Required of a listener."""

    # Compiler passes run only when the cache has nothing.
    with event.install_listener("numba:run_pass", Announcer()):
        try:
            return decorator(cache=True)(function)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
    _say_once("Compiling for this processor. To keep the result, set NUMBA_CACHE_DIR to a folder.")
    return decorator(cache=False)(function)
