import mlx.core as mx
import pytest


@pytest.fixture
def exact_allocations():
    """Stop MLX from recycling freed buffers, which may be larger than what was asked for."""
    limit = mx.set_cache_limit(0)
    mx.clear_cache()
    yield
    mx.set_cache_limit(limit)
