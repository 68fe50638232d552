"""The prefix cache of a call that was given none. Its prompts and later branches share it."""

import threading
from weakref import WeakKeyDictionary

from workbench.caching.budgets import MIB, budget
from workbench.caching.context import Context
from workbench.caching.prefix.prefix_cache import PrefixCache
from workbench.models.model import Model

_sizes: "WeakKeyDictionary[BranchCache, int]" = WeakKeyDictionary()  # Least recently used first.
_lock = threading.Lock()


class BranchCache(PrefixCache):
    """Only the call's traces hold it, so it goes with them. All such caches share one budget."""

    def __init__(self, model: Model) -> None:
        self._budget = budget(model, 256 * MIB, 1 / 4)
        super().__init__(self._budget)

    def keep(self, context: Context) -> None:
        """Store `context` at any size, with all its checkpoints, and empty the oldest caches."""
        self.max_bytes = max(self._budget, context.nbytes + 4 * context.model.vocab_size)
        self.store(context, spacing=0)
        with _lock:
            _sizes.pop(self, None)
            _sizes[self] = self.nbytes
            excess = sum(_sizes.values()) - self._budget
            while excess > 0 and (oldest := next(iter(_sizes))) is not self:
                excess -= _sizes.pop(oldest)
                oldest.clear()
