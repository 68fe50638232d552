"""Taps: the hidden states and attention of a model's passes, on stock MLX and on the kernels.

Each kind of tap is tried on a model before its first use, and refused if it would misread it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from workbench.errors import WorkbenchError
from workbench.models.identity import probe_tokens
from workbench.models.model import Model
from workbench.models.stock_pass import StockTaps
from workbench.models.tapped_pass import TappedPass, as_numpy


class AttentionSite(NamedTuple):
    """Where an attention call is made, and whose keys it reads. Layers may share a cache."""

    layer: int
    cache: int


@contextmanager
def tap(
    model: Model, *, hidden: bool = False, attention: bool = False
) -> Iterator[list[TappedPass]]:
    """A list that gains an entry for each `model.forward` in the block. Taps may be nested.

    Other threads wait for the model meanwhile.
    """
    with model.lock:
        sites = attention_sites(model) if attention else ()
        if hidden:
            hidden_shape(model)
        passes: list[TappedPass] = []

        def receive(tapped: TappedPass) -> None:
            if hidden:
                _check_layers(model, tapped)
            if attention:
                _label(model, tapped, sites)
            passes.append(tapped)

        outer = model.open_taps
        try:
            model.open_taps = (*outer, (hidden, attention, receive))
            yield passes
        finally:
            model.open_taps = outer


def head(model: Model, hidden: Any) -> np.ndarray:
    """Logits [n, vocabulary] of hidden states [n, width], as if the last layer had given them.

    The model's own code runs with its layers left out, so any scaling or soft cap applies.
    """
    return _head(model, hidden, _hidden_layout(model)[0])


def hidden_shape(model: Model) -> tuple[int, int]:
    """How many layers give a hidden state, and the width of the last."""
    return _hidden_layout(model)[1]


def attention_sites(model: Model) -> tuple[AttentionSite, ...]:
    """The attention calls of a pass, in order. None in a recurrent model."""
    return model.once(partial(_try_attention, model), "attention tap")


def _hidden_layout(model: Model) -> tuple[int, tuple[int, int]]:
    """The arity of the layers' results, and `hidden_shape`."""
    return model.once(partial(_try_hidden, model), "hidden tap")


def _head(model: Model, hidden: Any, arity: int) -> np.ndarray:
    given = mx.stack([mx.array(state) for state in hidden])[:, None]
    tapped = TappedPass(given=given, arity=arity)
    return model.probe(np.zeros((len(hidden), 1)), None, 1, tapped)[:, 0]


def _trial(model: Model, tapped: TappedPass) -> np.ndarray:
    """The logits of a tapped decode step, which must be those of a plain one."""
    if not len(getattr(model.module, "layers", ())):
        raise _refusal(model, "layers", "its module does not list them as `layers`")
    first, last = probe_tokens(model.vocab_size, model.max_positions)[:2]
    logits = []
    for wanted in (None, tapped):
        cache = model.make_cache()
        model.probe([[first]], cache)
        logits.append(model.probe([[last]], cache, 1, wanted)[0, 0])
    if not model.rounding.agree(logits[1], logits[0]):
        raise _refusal(model, "layers", "two passes over the same tokens give different logits")
    return logits[0]


def _try_hidden(model: Model) -> tuple[int, tuple[int, int]]:
    logits = _trial(model, tapped := TappedPass(wants_hidden=True))
    _check_layers(model, tapped)
    lazy = TappedPass(wants_hidden=True)  # A replay on the kernels does not see layers' results.
    StockTaps().run(model.module, lazy, mx.array([[0]]), model.make_cache())
    if not model.rounding.agree(_head(model, tapped.hidden[-1][0], lazy.arity)[0], logits):
        raise _refusal(model, "hidden states", "its logits do not follow from its last layer alone")
    return lazy.arity, (len(tapped.hidden), tapped.hidden[-1].shape[2])


def _check_layers(model: Model, tapped: TappedPass) -> None:
    shapes = {getattr(hidden, "shape", ()) for hidden in tapped.hidden}
    if len(tapped.hidden) != len(model.module.layers) or list(map(len, shapes)) != [3]:
        reason = "its layers do not each give one state of shape [rows, tokens, width]"
        raise _refusal(model, "hidden states", reason)


def _try_attention(model: Model) -> tuple[AttentionSite, ...]:
    _trial(model, tapped := TappedPass(wants_attention=True, wants_values=True))
    _label(model, tapped, sites := tuple(_SiteFinder(model).sites))
    for call in tapped.attention:
        weights, values = call.weights(), as_numpy(call.values)
        output = weights @ values.repeat(weights.shape[1] // values.shape[1], axis=1)
        if not model.rounding.agree(output, as_numpy(call.output)):
            reason = f"the weights of layer {call.layer} do not reproduce its output"
            raise _refusal(model, "attention", reason)
    return sites


class _SiteFinder(TappedPass):
    """Follows the keys from the caches to the calls. MLX is lazy, so nothing is computed."""

    def __init__(self, model: Model) -> None:
        super().__init__(wants_hidden=True, wants_attention=True)
        self.sites: list[AttentionSite] = []
        self._refusal = partial(_refusal, model, "attention")
        self._fetched: list[tuple[Any, int]] = []  # Keys, and the index of their cache.
        self._unread: int | None = None  # A cache that awaits its attention call.
        cache = model.make_cache()
        flat = [part for layer in cache if layer is not None for part in _parts(layer)]
        for index, part in enumerate(flat):
            if hasattr(part, "update_and_fetch"):
                part.update_and_fetch = partial(self._fetch, index, part.update_and_fetch)
        StockTaps().run(model.module, self, mx.array([[0]]), cache)
        self._check_read()

    def add_attention(self, q: Any, k: Any, v: Any, output: Any, **options: Any) -> None:
        shared = (index for keys, index in self._fetched if keys is k)
        cache, layer = next(shared, self._unread), len(self.hidden)
        if cache is None or (layer, cache) in self.sites:
            raise self._refusal(f"the keys of layer {layer} cannot be traced to one cache")
        self.sites.append(AttentionSite(layer, cache))
        self._unread = None

    def _fetch(self, index: int, update: Any, *new: Any) -> Any:
        self._check_read()
        keys, values = update(*new)
        self._fetched.append((keys, index))
        self._unread = index
        return keys, values

    def _check_read(self) -> None:
        if self._unread is not None:
            raise self._refusal("it is written out by hand, or called by code outside mlx-lm")


def _parts(layer: Any) -> Any:
    return getattr(layer, "caches", [layer])


def _label(model: Model, tapped: TappedPass, sites: tuple[AttentionSite, ...]) -> None:
    if len(tapped.attention) != len(sites):
        reason = f"a pass showed {len(tapped.attention)} of its {len(sites)} attention calls"
        raise _refusal(model, "attention", reason)
    for call, site in zip(tapped.attention, sites, strict=True):
        call.layer, call.cache = site


def _refusal(model: Model, subject: str, reason: str) -> WorkbenchError:
    return WorkbenchError(f"The {subject} of {model.name} cannot be read: {reason}.")
