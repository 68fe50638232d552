import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.models import cache as stock

from workbench.caching.kinds import contents, kind_of, leaves

LAYERS = {
    "plain": stock.KVCache,
    "window": lambda: stock.RotatingKVCache(5),
    "window with sinks": lambda: stock.RotatingKVCache(6, keep=2),
    "chunked": lambda: stock.ChunkedKVCache(4),
}


@pytest.mark.parametrize("name", LAYERS)
@given(moves=st.lists(st.integers(-4, 8).filter(bool) | st.just(1), max_size=10))
def test_each_slot_is_labelled_with_the_token_in_it(name, moves):
    layer, tokens = LAYERS[name](), []
    for turn, move in enumerate(moves):
        if move > 0:
            tokens += [100 * turn + index for index in range(move)]
            rows = mx.array(tokens[-move:], mx.float32).reshape(1, 1, move, 1)
            if name == "chunked":
                layer.maybe_trim_front()
            layer.update_and_fetch(rows, rows + 0)
        elif len(tokens) > -move and kind_of(layer).can_trim(layer, len(tokens) + move):
            layer = kind_of(layer).trimmed(layer, len(tokens) + move)
            del tokens[move:]
        for each in (layer, kind_of(layer).snapshot(layer)) if tokens else ():
            held = contents(each)
            slots = zip(held.positions.tolist(), held.keys[0, :, 0].tolist(), strict=True)
            found = {position: token for position, token in slots if position >= 0}
            assert all(tokens[position] == token for position, token in found.items())
            needed = {
                "plain": range(len(tokens)),
                "window": range(len(tokens))[-4:],
                "window with sinks": [*range(len(tokens))[:2], *range(len(tokens))[-3:]],
                "chunked": range(len(tokens) // 4 * 4, len(tokens)),
            }
            assert found.keys() >= set(needed[name])
            assert (held.offset, held.used_bytes) == (len(tokens), 8 * len(found))


def test_nested_layers_are_labelled_and_a_subclass_is_unknown():
    class Mine(stock.KVCache):
        pass

    cache = [stock.CacheList(stock.ArraysCache(2), stock.KVCache()), Mine()]
    found = [(label, contents(layer).kind) for label, layer in leaves(cache)]
    assert found == [("0.0", "recurrent"), ("0.1", "plain"), ("1", "unknown")]
