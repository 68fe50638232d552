"""A context as a safetensors file: its arrays, and a JSON description in the metadata."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from safetensors import SafetensorError, safe_open

from workbench.atomic import PathLike, atomic_path
from workbench.caching.arrays import evaluated
from workbench.caching.checkpoints import Checkpoint, thinned
from workbench.caching.kinds import kind_of, layers_of, layout_of, nested_like
from workbench.caching.layer import Cache, Layer
from workbench.caching.lossy.policy import as_policy
from workbench.errors import WorkbenchError
from workbench.models.identity import hash_arrays
from workbench.models.model import Model

FORMAT = "mlx-workbench context"
VERSION = "1"
_MAX_UNPINNED = 4  # Enough that a short rewind after loading stays short.


class SavedContext(NamedTuple):
    """What a file holds. `cache` is None where a layer's class is unknown: replay the tokens."""

    tokens: list[int]
    cache: Cache | None
    logits: np.ndarray | None = None
    checkpoints: Sequence[Checkpoint] = ()


def write_context(
    path: PathLike, model: Model, policy: str | None, saved: SavedContext, prompt_length: int | None
) -> None:
    """Write `saved` atomically."""
    arrays = {"tokens": mx.array(saved.tokens, mx.int32)}

    def set_aside(value: Any) -> Any:
        if not isinstance(value, mx.array | np.ndarray):
            return value
        name = str(len(arrays))
        arrays[name] = mx.array(value)
        return {"array": name}

    def dump(layers: Sequence[Layer | None]) -> list[Any]:
        return [None if layer is None else kind_of(layer).dump(layer) for layer in layers]

    layers, body = layers_of(saved.cache or ()), None
    if saved.tokens and all(kind_of(layer).saves for layer in layers):
        checkpoints = thinned(saved.checkpoints, 2**63, _MAX_UNPINNED)
        body = [
            [type(layer).__name__ for layer in layers],
            dump([kind_of(layer).snapshot(layer) for layer in layers]),
            saved.logits,
            [[c.position, c.pinned, dump(c.layers)] for c in checkpoints],
        ]
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "model": model.name,
        "fingerprint": model.fingerprint,
        "policy": policy or "",
        "cache": json.dumps(tree_map(set_aside, body)),
    }
    if prompt_length is not None:
        metadata["prompt_length"] = str(prompt_length)
    metadata["checksum"] = _checksum(metadata, arrays)
    with atomic_path(path) as partial, partial.open("wb") as file:
        mx.save_safetensors(file, arrays, metadata)


class ContextFile:
    """A file whose header says that it is a context of this very model."""

    def __init__(self, path: PathLike, model: Model) -> None:
        if not isinstance(model, Model):
            raise WorkbenchError(f"load_context takes a model, then a path, not {model!r:.60}.")
        self._path = Path(path).expanduser()
        try:
            with safe_open(self._path, "numpy") as file:
                self._metadata: dict[str, str] = file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise self._refusal(f"it is missing, cut short or not safetensors ({error})") from error
        found = self._metadata.get
        if found("format") != FORMAT:
            raise self._refusal("it is not a saved context")
        if found("version") != VERSION:
            cause = f"it has version {found('version')!r:.20} of the format, not {VERSION}"
            raise self._refusal(cause, "Use the release of mlx-workbench that wrote it.")
        if why := model.mismatch(found("fingerprint")):
            cause = f"it was saved from {found('model')!r:.80}, and this {model.name} {why}"
            raise self._refusal(cause, "Load it into the model that made it.")

    @property
    def prompt_length(self) -> int | None:
        """Where a policy that acts after the prompt did so. `read` notices if it is damaged."""
        stated = self._metadata.get("prompt_length", "")
        return (int(stated[:18]) or None) if stated.isdecimal() else None

    def policy(self, given: Any) -> Any:
        """The policy that the user gave, or else the one that the file names."""
        name = self._metadata.get("policy")
        if given is not None or not name:
            return given
        try:
            return as_policy(name)
        except WorkbenchError:
            cause = f"it was made under your own cache policy {name!r}"
            raise self._refusal(cause, "Pass that policy as policy=.") from None

    def read(self, policy: str | None, make_cache: Callable[[], Cache]) -> SavedContext:
        """The contents, for a context under `policy`."""
        if (made_under := self._metadata.get("policy") or None) != policy:
            cause = f"it was made under the cache policy {made_under!r}, not {policy!r}"
            raise self._refusal(cause, "Pass the same policy, or none.")
        with self._path.open("rb") as file:
            arrays: Any = evaluated(mx.load(file, format="safetensors"))
        if self._metadata.get("checksum") != _checksum(self._metadata, arrays):
            raise self._refusal("it has been damaged or edited")
        tokens = arrays["tokens"].tolist()
        body = json.loads(self._metadata["cache"], object_hook=lambda link: arrays[link["array"]])
        if body is None:
            return SavedContext(tokens, None)
        classes, layers, logits, checkpoints = body
        empty = make_cache()

        def load(dumps: list[Any]) -> list[Layer]:
            pairs = zip(layers_of(make_cache()), dumps, strict=True)
            return [new if d is None else kind_of(new).load(new, d) for new, d in pairs]

        same_classes = classes == [type(layer).__name__ for layer in layers_of(empty)]
        if not same_classes or layout_of(layers := load(layers)) != layout_of(empty):
            cause = "its layers are of other cache classes or sizes than this model makes"
            raise self._refusal(cause, "Load it into the model that made it.")
        return SavedContext(
            tokens,
            nested_like(empty, layers),
            None if logits is None else np.array(logits),
            [Checkpoint.of(load(dumps), at, pinned, None) for at, pinned, dumps in checkpoints],
        )

    def _refusal(
        self, cause: str, remedy: str = "Give a whole file written by Context.save."
    ) -> WorkbenchError:
        return WorkbenchError(f"Cannot load {self._path}: {cause}. {remedy}")


def _checksum(metadata: Mapping[str, str], arrays: Mapping[str, mx.array]) -> str:
    described = sorted(item for item in metadata.items() if item[0] != "checksum")
    return hash_arrays(json.dumps(described), arrays)
