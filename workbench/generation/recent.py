"""The caches of the latest recorded runs, so that a branch starts where its trace left off.

An entry goes when its trace does, or when newer ones need the room. None keeps a model alive.
"""

from __future__ import annotations

import threading
from weakref import WeakKeyDictionary

from workbench.caching.context import Context
from workbench.models.model import Model
from workbench.traces.trace import Trace

MAX_RUNS = 64
MAX_BYTES = 256 * 2**20  # The latest run is kept whatever its size.

_kept: WeakKeyDictionary[Trace, tuple[Context, int]] = WeakKeyDictionary()
_lock = threading.Lock()


def remember(traces: list[Trace], context: Context) -> None:
    """Take over `context`, which holds the tokens that `traces` share."""
    entry = context, context.nbytes // len(traces)
    del context.model
    with _lock:
        _kept.update(dict.fromkeys(traces, entry))
        held = 0
        for age, (trace, (other, nbytes)) in enumerate(reversed(list(_kept.items()))):
            held += nbytes
            if other is not context and (held > MAX_BYTES or age >= MAX_RUNS):
                del _kept[trace]


def recall(trace: Trace, model: Model) -> Context | None:
    """A copy of the context that `trace` ended with, if it is still kept."""
    with _lock:
        entry = _kept.pop(trace, None)
        if entry is None:
            return None
        _kept[trace] = entry
        entry[0].model = model
        try:
            return entry[0].fork()
        finally:
            del entry[0].model
