"""Rows of logits, kept in memory up to a budget and on disk beyond it.

All traces of a process share the budget and one nameless temporary file, so any number of them
costs one descriptor and nothing outlives the process. The file is read, never mapped: mapped
pages would count as resident memory. A row's space is reused once nothing refers to it.
"""

import os
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from typing import IO, Any

import numpy as np

from workbench.errors import WorkbenchError

MEMORY_BUDGET = 256 * 2**20


class _Space:
    """Counts the bytes in memory and hands out slots of the file."""

    def __init__(self) -> None:
        self.in_memory = 0
        self.on_disk = 0
        self.latest: weakref.ref[_Copy] | None = None
        self._file: IO[bytes] | None = None
        self._end = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # Offsets, by size.
        self._released: deque[tuple[int, int | None]] = deque()
        self._lock = threading.Lock()

    def place(self, values: np.ndarray, budget: int) -> int | None:
        """Write `values` to the file and give their offset, or None if they fit in memory."""
        size = values.nbytes
        with self._lock:
            self._reclaim()
            if self.in_memory + size <= budget:
                self.in_memory += size
                return None
            free = self._free[size]
            offset = free[-1] if free else self._end
            self._write(values, offset)
            if free:
                free.pop()
            else:
                self._end += size
            self.on_disk += size
            return offset

    def read(self, size: int, offset: int) -> bytes:
        assert self._file is not None
        return os.pread(self._file.fileno(), size, offset)

    def release(self, size: int, offset: int | None) -> None:
        # The collector may call this on a thread that holds the lock, so it must not wait.
        self._released.append((size, offset))
        if self._lock.acquire(blocking=False):
            try:
                self._reclaim()
            finally:
                self._lock.release()

    def _write(self, values: np.ndarray, offset: int) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            rest = values.data.cast("B")
            while rest:
                written = os.pwrite(self._file.fileno(), rest, offset)
                rest, offset = rest[written:], offset + written
        except OSError as error:
            raise WorkbenchError(
                f"Cannot keep more logits in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, start Python with TMPDIR on a larger disk, or use record=False."
            ) from error

    def _reclaim(self) -> None:
        while self._released:
            size, offset = self._released.popleft()
            if offset is None:
                self.in_memory -= size
            else:
                self.on_disk -= size
                self._free[size].append(offset)
        if self._file is not None and not self.on_disk:
            self._file.close()
            self._file, self._end = None, 0
            self._free.clear()


_space = _Space()


def _reset_after_fork() -> None:
    """A forked child must not write into its parent's file."""
    global _space
    _space = _Space()


os.register_at_fork(after_in_child=_reset_after_fork)


class StoredLogits(ABC):
    """An immutable float32 vector, wherever it is kept."""

    __slots__ = ("nbytes",)
    nbytes: int

    @abstractmethod
    def read(self) -> np.ndarray:
        """The values, read-only."""

    def __reduce__(self) -> tuple[Any, ...]:
        return keep, (self.read(),)


class _Copy(StoredLogits):
    """A row in memory or in the temporary file."""

    __slots__ = ("__weakref__", "_bytes", "_offset", "_space")

    def __init__(self, values: np.ndarray, budget: int) -> None:
        self.nbytes = values.nbytes
        self._offset = _space.place(values, budget)
        self._space = _space
        # A copy: a view would keep a whole batch's logits alive, and could be changed.
        self._bytes = values.tobytes() if self._offset is None else None

    def read(self) -> np.ndarray:
        if self._offset is not None:
            return np.frombuffer(self._space.read(self.nbytes, self._offset), np.float32)
        assert self._bytes is not None
        return np.frombuffer(self._bytes, np.float32)

    def holds(self, values: np.ndarray) -> bool:
        """Whether `values` are bit for bit this row. Always False for a row on disk."""
        held = self._bytes
        return held is not None and len(held) == values.nbytes and held.startswith(values.data)

    def __del__(self) -> None:
        if hasattr(self, "_space"):  # Missing if __init__ failed on a full disk.
            self._space.release(self.nbytes, self._offset)


def keep(logits: np.ndarray, budget: int = MEMORY_BUDGET) -> StoredLogits:
    """Store a row. A row equal to the last one stored, as in merged runs, is stored once."""
    values = np.ascontiguousarray(logits, np.float32)
    row = _space.latest() if _space.latest else None
    if row is None or not row.holds(values):
        row = _Copy(values, budget)
        _space.latest = weakref.ref(row)
    return row
