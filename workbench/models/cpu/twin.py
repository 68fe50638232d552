"""A second module tree over the same weights, which runs on the kernels."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.errors import WorkbenchError
from workbench.models.cpu.in_place import AsWritten
from workbench.models.cpu.layers import host_layer, stop_replaying, widened
from workbench.models.cpu.namespace import RecordingRebinder
from workbench.models.cpu.program import state
from workbench.models.cpu.symbols import substitute, to_mlx
from workbench.models.cpu.tapping import run_layer
from workbench.models.cpu.tracing import Recordings
from workbench.models.rebinding import Alias, blank, is_library_code, methods_of
from workbench.models.tapped_pass import TappedPass, intercepted
from workbench.models.watch import Watch, children, own_bases, used_items

_HALVES = (mx.bfloat16, mx.float16)
_LOADING = ("__init__", "sanitize")  # Methods that no pass runs, whoever wrote them.


class Twin:
    """The twin of `module`, valid until `watch` changes. Without `kernels`, stock MLX in float32.

    Each module's call is recorded whole if it can be, or else its children's are.
    """

    def __init__(self, module: nn.Module, kernels: bool = True) -> None:
        self.original, self.watch = module, Watch()
        self.fallbacks: dict[str, set[str]] = defaultdict(set)  # Reasons, by a layer's path.
        self.library_parts: dict[str, nn.Module] = {}  # The largest with none of the user's code.
        self._kernels, self._rebind = kernels, RecordingRebinder(self.watch)
        self._classes: dict[type, type | None] = {}
        self._own: list[Alias] = []
        self.module = self._copy(module, "", under_library=True)

    def run(
        self, inputs: np.ndarray, keep: int, tap: TappedPass | None = None, **options: Any
    ) -> np.ndarray:
        """The module's output at the last `keep` positions, as float32."""
        outer = {**vars(state)}  # The user's layer may be running another model.
        given = [layer.lend() for layer in self._own]
        try:
            state.root, state.keep, state.tap = self.module, keep, tap
            state.in_place = False
            if type(options.get("cache")) is AsWritten:
                # A user's layer might run on a copy of its cache, which shares the buffers.
                state.in_place = vars(self.module).get("_trusted", False)
                options["cache"] = list(options["cache"])
            with intercepted(self.module.layers if tap and tap.reads_layers else (), run_layer):
                logits = self.module(mx.array(inputs), **options)
            if self._kernels and self._own and self.watch.changed():
                raise WorkbenchError(
                    "Your code changed one of the model's layers in the middle of a pass, which "
                    "the CPU kernels cannot follow. Change it between passes, or use kernels=False."
                )
        finally:
            vars(state).clear()
            vars(state).update(outer)
            for layer, items in zip(self._own, given, strict=True):
                layer.take_back(items)
        logits = logits[:, logits.shape[1] - keep :]
        if isinstance(logits, mx.array):
            logits = logits.astype(mx.float32)
        mx.eval(logits, [getattr(layer, "state", None) for layer in options.get("cache") or ()])
        # A view of the arena saves a copy, but keeps all of it alive.
        memory = getattr(logits, "base", None)
        is_most = memory is not None and 2 * logits.nbytes > memory.nbytes
        return np.array(logits, order="C", copy=None if is_most else True)

    def _copy(self, node: Any, path: str, under_library: bool) -> Any:
        """The twin of a module, or of anything that a module holds."""
        if isinstance(node, nn.Module):
            kind = self._class(type(node)) if self._kernels else None
            build = self._own_module if kind is None else partial(self._library_module, kind)
            return build(node, path, under_library)
        self.watch.add(node)
        if isinstance(node, mx.array):
            return widened(node)
        if type(node) is dict:
            return self._items(node, path, under_library)
        if type(node) in (list, tuple):
            items = list(self._items(dict(enumerate(node)), path, under_library).values())
            unchanged = all(new is old for new, old in zip(items, node, strict=True))
            return node if unchanged else type(node)(items)
        return node

    def _items(self, items: dict[Any, Any], path: str, under_library: bool) -> dict[Any, Any]:
        return {
            key: self._copy(item, f"{path}.{key}".lstrip("."), under_library)
            for key, item in items.items()
        }

    def _own_module(self, module: nn.Module, path: str, _: bool) -> nn.Module:
        """The user's own code runs as it is, on their own attributes."""
        if self._kernels:
            self.fallbacks[path].add(f"{type(module).__name__} is your own code")
        # What extends a library layer has that layer's weights, which are widened as usual.
        bases = own_bases(type(module))
        extends = any(base.__module__.startswith(("mlx.", "mlx_lm.")) for base in bases)
        copied = {
            name: item
            for name, item in module.items()
            if children([item])
            or (extends and isinstance(item, mx.array) and item.dtype in _HALVES)
        }
        self.watch.add_class_of(module)
        for name in copied:
            self.watch.add_entry(module, name)
        self._own.append(layer := Alias(module, self._items(copied, path, False)))
        return layer.twin

    def _library_module(
        self, kind: type, module: nn.Module, path: str, under_library: bool
    ) -> nn.Module:
        self.watch.add(module)
        hooked = any(callable(item) and not is_library_code(item) for item in vars(module).values())
        if hooked:
            self.fallbacks[path].add("holds a function of your own")
        # Only mlx-lm's own code is known to want nothing of the head but the model's result.
        under_library = under_library and not hooked
        twin = None if hooked else host_layer(module, path if under_library else None)
        if twin is not None:
            self.watch.add_tree(module)
            if twin._matrix is None:
                self.fallbacks[path].add("weights of this shape or format")
        else:
            twin = blank(kind)
            vars(twin).update({key: self._rebind(item) for key, item in vars(module).items()})
            earlier = dict(self.library_parts)
            dict.update(twin, module | self._items(used_items(module), path, under_library))
            parts = children(twin)
            library = [part for part in parts if "_trusted" in vars(part)]
            for part in library:
                vars(part)["_parent"] = twin
            trusted = not hooked and all(vars(part).get("_trusted") for part in parts)
            # Without a matrix product to do, leaving MLX's lazy graph costs more than it saves.
            multiplies = any(part._multiplies for part in library)
            recordings = Recordings() if trusted and multiplies else None
            vars(twin).update(_trusted=trusted, _multiplies=multiplies, _recordings=recordings)
            vars(twin)["_fallbacks"] = self.fallbacks[path]
            if trusted:
                self.library_parts = earlier
        if twin._recordings is not None:
            self.library_parts[path] = module
        return twin

    def _class(self, kind: type) -> type | None:
        """A subclass with its methods rebound, or None if any is not the library's."""
        if kind not in self._classes:
            methods = {name: x for name, x in methods_of(kind).items() if name not in _LOADING}
            self._classes[kind] = None
            if all(map(is_library_code, methods.values())):
                body = {name: self._rebind(value) for name, value in methods.items()}
                if "__call__" in body:
                    body["__call__"] = _recorded(body["__call__"])
                self._classes[kind] = type(kind.__name__, (kind,), body | {"__setattr__": _set})
        return self._classes[kind]


def _recorded(method: Callable[..., Any]) -> Callable[..., Any]:
    def trace(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        recorder: Any = state.recorder
        outer, recorder.fallbacks = recorder.fallbacks, self._fallbacks
        result = method(self, *args, **kwargs)
        recorder.fallbacks = outer
        return result

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if state.recorder:
            return trace(self, *args, **kwargs)
        if self._recordings is not None:
            result = self._recordings.run(partial(trace, self), args, kwargs)
            if result is not NotImplemented:
                if self is state.root:
                    return result
                return substitute(result, lambda x: to_mlx(x) if type(x) is np.ndarray else x)
            self._fallbacks.add("cannot be recorded whole, so only its parts are")
        return method(self, *args, **kwargs)

    return call


def _set(self: nn.Module, name: str, value: Any) -> None:
    stop_replaying(self)
    vars(self)["_recordings"] = None
    nn.Module.__setattr__(self, name, value)
