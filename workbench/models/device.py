"""What MLX needs from the process around it: no fork, a bounded buffer pool, tidy threads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from workbench.errors import WorkbenchError

# Freed buffers that a run may keep for reuse: enough for a step's temporaries.
_POOL_BYTES, _POOL_SHARE = 32 * 2**20, 0.02
_owner: int | None = None  # The process that started MLX's threads.
_idle_streams: list[mx.Stream] = []


def check_process() -> None:
    """Refuse to go on in a fork of a process that has run MLX, which would wait for ever."""
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():
        raise WorkbenchError(
            "This process was forked after a model was loaded, and MLX's threads do not survive "
            "a fork. Use multiprocessing.get_context('spawn') and load the model in each process."
        )


def bound_buffer_pool() -> None:
    """Give freed buffers back once they pass a small share of the memory in use.

    Metal keeps each for an array of about its size, which a growing cache never asks for again.
    """
    if mx.get_cache_memory() > max(_POOL_BYTES, _POOL_SHARE * mx.get_active_memory()):
        mx.clear_cache()


@contextmanager
def short_lived_thread() -> Iterator[None]:
    """Wrap all the work of a thread that will end, so that it leaves nothing behind in MLX."""
    # MLX gives each thread a CPU stream, whose OS thread never ends. So streams are passed on.
    try:
        stream = _idle_streams.pop()
    except IndexError:
        stream = mx.new_thread_unsafe_stream(mx.cpu)
    mx.set_default_stream(stream)
    try:
        yield
    finally:
        mx.synchronize(stream)
        mx.clear_streams()  # Left to the thread's own teardown, this can abort Python's exit.
        mx.clear_cache()
        _idle_streams.append(stream)
