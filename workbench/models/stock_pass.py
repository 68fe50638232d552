"""The forward pass in stock MLX, which every device but a CPU with the kernels on takes."""

import copy
from functools import partial
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.utils import maybe_set_recommended_wired_limit

from workbench.errors import WorkbenchError
from workbench.models.rebinding import Alias, Rebinder, is_library_code, methods_of
from workbench.models.tapped_pass import TappedPass, intercepted
from workbench.models.watch import Watch, children, own_bases

# Past this many unwanted positions, a second pass costs less than their logits would.
_HEAD_SKIP = 16


class StockPass:
    """Runs `module` itself, unless the pass is tapped."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._taps = module, StockTaps()
        # Or macOS pages a large model out between tokens. The limit stays set, as in mlx-lm's
        # server, since a notebook's next run may come at any time.
        maybe_set_recommended_wired_limit()

    def __call__(
        self, ids: np.ndarray, cache: list[Any] | None, keep: int, tap: TappedPass | None
    ) -> np.ndarray:
        """The float32 logits [rows, keep, vocabulary] of the last `keep` positions."""
        module, inputs = self._module, mx.array(ids)
        if tap is None and cache is not None and keep and ids.shape[1] - keep > _HEAD_SKIP:
            module(inputs[:, :-keep], cache=cache)  # MLX is lazy: these logits are never computed.
            inputs = inputs[:, -keep:]
        logits = self._taps.run(module, tap, inputs, cache) if tap else module(inputs, cache=cache)
        rows, length, width = logits.shape
        kept = logits[:, length - keep :].astype(mx.float32) if keep else mx.zeros((rows, 0, width))
        try:
            mx.eval(kept, [getattr(layer, "state", None) for layer in cache or ()])
        except RuntimeError as error:
            if "GatherMM" not in str(error):
                raise
            raise WorkbenchError(
                "On a CPU, stock MLX runs unquantized experts only in float32. Leave kernels on, "
                "load the model with dtype='float32', or use a quantized one."
            ) from error
        return np.array(kept)


class StockTaps(Rebinder):
    """Runs tapped passes in stock MLX, on a copy of the module tree that lasts for one pass."""

    def __init__(self) -> None:
        super().__init__(Watch())
        self._classes: dict[type, type] = {}
        self._tap = TappedPass()

    def run(self, module: nn.Module, tap: TappedPass, inputs: mx.array, cache: Any) -> mx.array:
        """The module's logits, not yet evaluated."""
        if self.watch.changed():  # One of mlx-lm's functions or classes has been replaced.
            StockTaps.__init__(self)
        aliases: list[Alias] = []
        twin = self._copy(module, {id(layer) for layer in module.layers}, aliases)
        lent = [alias.lend() for alias in aliases]
        around = partial(tap.run_layer, given=partial(copy.copy, tap.given), keep=tap.add_hidden)
        try:
            self._tap = tap
            with intercepted(twin.layers if tap.reads_layers else (), around):
                return twin(inputs, cache=cache)
        finally:
            self._tap = TappedPass()
            for alias, items in zip(aliases, lent, strict=True):
                alias.take_back(items)

    def counterpart(self, function: Any) -> Any:
        if function is mx.fast.scaled_dot_product_attention:
            return self._attend
        is_plain = type(function) is FunctionType and is_library_code(function)
        return self.rebound(function) if is_plain else function

    def _attend(self, q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        output = mx.fast.scaled_dot_product_attention(q, k, v, **options)
        if self._tap.wants_attention:
            self._tap.add_attention(q, k, v, output, **options)
        return output

    def _copy(self, node: Any, layers: set[int], aliases: list[Alias]) -> Any:
        if not isinstance(node, dict | list | tuple):
            return node
        if not (id(node) in layers or children(node)):
            return node
        if not isinstance(node, dict):
            return type(node)(self._copy(item, layers, aliases) for item in node)
        items = {name: self._copy(item, layers, aliases) for name, item in node.items()}
        if not isinstance(node, nn.Module):
            return items
        aliases.append(Alias(node, items, self._class(type(node))))
        return aliases[-1].twin

    def _class(self, kind: type) -> type:
        if kind not in self._classes:
            for base in own_bases(kind):
                self.watch.add(base)
            body = {name: self(method) for name, method in methods_of(kind).items()}
            self._classes[kind] = type(kind.__name__, (kind,), body)
        return self._classes[kind]
