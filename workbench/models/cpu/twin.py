"""A second module tree over the same weights, which runs on the kernels."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.models.cpu.layers import blank, host_layer, widened
from workbench.models.cpu.namespace import Rebinder, is_library_code
from workbench.models.cpu.symbols import Untraceable, substitute, to_mlx
from workbench.models.cpu.tracing import Recordings, state


class Twins:
    """Builds twins. A twin's call is recorded whole if it can be, or else its children's are."""

    def __init__(self) -> None:
        self._rebind = Rebinder()
        self._classes: dict[type, type | None] = {}

    def __call__(self, node: Any, name: str = "") -> Any:
        """The twin of a module, or of anything that a module holds under `name`."""
        if isinstance(node, nn.Module):
            return self._module(node, name)
        if isinstance(node, mx.array):
            return widened(node)
        if type(node) is dict:
            return {key: self(item) for key, item in node.items()}
        if type(node) in (list, tuple):
            items = [self(item) for item in node]
            unchanged = all(new is old for new, old in zip(items, node, strict=True))
            return node if unchanged else type(node)(items)
        return node

    def _module(self, module: nn.Module, name: str) -> nn.Module:
        kind = self._class(type(module))
        if kind is None:  # The user's own code runs as it is, on their own attributes.
            twin = blank(type(module))
            object.__setattr__(twin, "__dict__", vars(module))
            dict.update(twin, {key: self(item, key) for key, item in module.items()})
            return twin
        if (layer := host_layer(module, is_head=name == "lm_head")) is not None:
            return layer
        twin = blank(kind)
        vars(twin).update({key: self._rebind(item) for key, item in vars(module).items()})
        dict.update(twin, {key: self(item, key) for key, item in module.items()})
        parts = _children(twin)
        hooked = any(callable(item) and not is_library_code(item) for item in vars(module).values())
        trusted = not hooked and all(vars(part).get("_trusted") for part in parts)
        # Without a matrix product to do, leaving MLX's lazy graph costs more than it saves.
        multiplies = any(vars(part).get("_multiplies") for part in parts)
        recordings = Recordings() if trusted and multiplies else None
        vars(twin).update(_trusted=trusted, _multiplies=multiplies, _recordings=recordings)
        return twin

    def _class(self, kind: type) -> type | None:
        """A subclass with its methods rebound, or None if any is not the library's."""
        if kind not in self._classes:
            methods = {
                name: value
                for base in reversed(kind.__mro__)
                if base not in nn.Module.__mro__
                for name, value in vars(base).items()
                if isinstance(value, FunctionType) or name == "__call__"
            }
            self._classes[kind] = None
            if all(map(is_library_code, methods.values())):
                body = {name: self._rebind(value) for name, value in methods.items()}
                if "__call__" in body:
                    body["__call__"] = _recorded(body["__call__"])
                self._classes[kind] = type(kind.__name__, (kind,), body | {"__setattr__": _set})
        return self._classes[kind]


def _children(module: nn.Module) -> list[nn.Module]:
    leaves: list[Any] = []
    substitute(list(module.values()), leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, nn.Module)]


def _recorded(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if state.recorder is None and self._recordings is not None:
            result = self._recordings.run(partial(method, self), args, kwargs)
            if result is not NotImplemented:
                if self is state.root:
                    return result
                return substitute(result, lambda x: to_mlx(x) if type(x) is np.ndarray else x)
        return method(self, *args, **kwargs)

    return call


def _set(self: nn.Module, name: str, value: Any) -> None:
    """A module that changes as it runs cannot be replayed."""
    if state.recorder:
        raise Untraceable
    vars(self)["_recordings"] = None
    nn.Module.__setattr__(self, name, value)
