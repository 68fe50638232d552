import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def uncompiled():
    """On a CPU, mx.compile runs a C++ compiler for each new form, and changes no cache."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def exact_allocations():
    """Stop MLX from recycling freed buffers, which may be larger than what was asked for."""
    limit = mx.set_cache_limit(0)
    mx.clear_cache()
    yield
    mx.set_cache_limit(limit)
