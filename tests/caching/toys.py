"""A model whose caches hold the very tokens it has read, and ways to break a running pass."""

import dataclasses
import functools
import sys
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

import workbench as wb

tiny = functools.cache(wb.tiny)
WINDOW = 4


@dataclasses.dataclass
class Arguments:
    kinds: tuple
    width: int


def digest(tokens, state=0):
    for token in tokens:
        state = (state * 31 + token + 1) % 65521
    return state


class Toy(nn.Module):
    """Keys are the tokens themselves, and recurrent state is a hash of them all."""

    def __init__(self, kinds, width):
        super().__init__()
        self.args = Arguments(kinds, width)

    def make_cache(self):
        makers = {
            "plain": KVCache,
            "window": lambda: RotatingKVCache(WINDOW),
            "recurrent": lambda: ArraysCache(1),
        }
        return [makers[kind]() for kind in self.args.kinds]

    def __call__(self, tokens, cache):
        rows = mx.broadcast_to(tokens[:, None, :, None], (1, 1, tokens.shape[1], self.args.width))
        for layer in cache:
            if isinstance(layer, ArraysCache):
                before = 0 if layer[0] is None else layer[0][0, 0].item()
                layer[0] = mx.array([[digest(tokens[0].tolist(), before)] * self.args.width])
            else:
                layer.update_and_fetch(rows.astype(mx.float32), -rows.astype(mx.float32))
        return (tokens[..., None] == mx.arange(16)).astype(mx.float32)


@functools.cache
def toy(*kinds, width=1):
    return wb.Model(Toy(kinds, width), kernels=False)


def assert_holds(context, tokens):
    """A toy's context has exactly these tokens in every layer."""
    assert context.tokens == tokens
    for layer in context.cache if tokens else ():
        if isinstance(layer, ArraysCache):
            assert layer[0][0, 0].item() == digest(tokens)
            continue
        assert layer.offset == len(tokens)
        if isinstance(layer, KVCache):
            assert layer.keys_and_values()[0][0, 0, :, 0].tolist() == tokens
        else:
            held = layer._temporal_order(layer.keys)[0, 0, :, 0].tolist()
            assert held[1 - WINDOW :] == tokens[1 - WINDOW :]


def assert_invisible(context, tolerance=1e-4):
    """The context's logits are those of the stock module, with no cache."""
    expected = context.model.module(mx.array([context.tokens]))[0, -1].astype(mx.float32)
    np.testing.assert_allclose(context.logits, np.array(expected), atol=tolerance, rtol=0)


def processed(model, work):
    """How many tokens `work` sends through the model."""
    before = model.tokens_processed
    work()
    return model.tokens_processed - before


@contextmanager
def interrupted(line, where=("workbench/caching/", "mlx_lm/models/")):
    """Raise and swallow a KeyboardInterrupt at the `line`-th line run in those folders.

    Yields a list, which is left empty if the block ended first.
    """
    struck = []

    def count(frame, event, argument):
        nonlocal line
        line -= event == "line"
        if line < 0:
            struck.append(frame.f_code.co_name)
            raise KeyboardInterrupt
        return count

    def enter(frame, event, argument):
        # Python would swallow an exception in a generator expression that is being discarded.
        watched = any(folder in frame.f_code.co_filename for folder in where)
        return count if watched and frame.f_code.co_name not in ("<genexpr>", "<module>") else None

    earlier = sys.gettrace()
    sys.settrace(enter)
    try:
        yield struck
    except KeyboardInterrupt:
        if not struck:
            raise
    finally:
        sys.settrace(earlier)
