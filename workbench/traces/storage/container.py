"""A safetensors file whose logits are streamed, and whose last eight bytes are a checksum.

The library writes only tensors that are whole in memory and reads through a mapping, and either
would make gigabytes of logits resident. So it checks the layout and reads the small tensors, while
the logits, which come first, go through plain reads and writes.
"""

import json
import os
import struct
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open
from xxhash import xxh3_64, xxh3_64_digest

from workbench.atomic import PathLike, atomic_path
from workbench.errors import WorkbenchError
from workbench.traces.storage.logit_storage import StoredLogits, keep

FORMAT = "mlx-workbench-trace"
VERSION = "2"  # Adds partial evidence to version 1, and changes nothing that it had.
_READABLE = ("1", VERSION)


def write(path: PathLike, arrays: Mapping[str, np.ndarray], rows: Sequence[StoredLogits]) -> None:
    """Write the file atomically."""
    header: dict[str, object] = {"__metadata__": {"format": FORMAT, "version": VERSION}}
    small = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    width = rows[0].nbytes // 4 if rows else 0
    layout = [("logits", "F32", [len(rows), width], len(rows) * width * 4)]
    for name, array in small.items():
        dtype = f"{array.dtype.kind.upper()}{array.itemsize * 8}"
        layout.append((name, dtype, list(array.shape), array.nbytes))
    offset = 0
    for name, dtype, shape, size in [*layout, ("checksum", "U8", [8], 8)]:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(head := struct.pack("<Q", len(text)) + text)
        checksum = xxh3_64(head)
        for row in rows:
            file.write(data := row.read().data)
            checksum.update(xxh3_64_digest(data))
        file.write(rest := b"".join(array.tobytes() for array in small.values()))
        checksum.update(rest)
        file.write(checksum.digest())


class _HeldFile:
    """A file held open, so that it outlives being deleted or saved over."""

    def __init__(self, path: PathLike, descriptor: int) -> None:
        self.path = path
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor)


class _InTraceFile(StoredLogits):
    __slots__ = ("_digest", "_offset", "_source")

    def __init__(self, source: _HeldFile, offset: int, nbytes: int, digest: bytes) -> None:
        self._source, self._offset, self.nbytes, self._digest = source, offset, nbytes, digest

    def read(self) -> np.ndarray:
        data = os.pread(self._source.descriptor, self.nbytes, self._offset)
        if xxh3_64_digest(data) != self._digest:
            raise WorkbenchError(
                f"{self._source.path} has changed since it was opened, and its logits were too "
                "large to copy. Open it again with wb.load_trace."
            )
        return np.frombuffer(data, np.float32)


def read(path: PathLike, budget: int) -> tuple[dict[str, np.ndarray], list[StoredLogits]]:
    """What `write` was given. Logits of more than `budget` bytes stay in the file."""
    source = Path(path).expanduser()
    with source.open("rb") as file, safe_open(source, "np") as tensors:
        _check_format(tensors.metadata() or {})
        count, width = tensors.get_slice("logits").get_shape()
        if count and not width:
            raise ValueError("its logits are empty")
        prefix = file.read(8)
        checksum = xxh3_64(prefix + file.read(*struct.unpack("<Q", prefix)))
        held = _HeldFile(path, file.fileno()) if 4 * count * width > budget else None
        rows: list[StoredLogits] = []
        for _ in range(count):
            offset, data = file.tell(), file.read(4 * width)
            checksum.update(digest := xxh3_64_digest(data))
            if held:
                rows.append(_InTraceFile(held, offset, len(data), digest))
            else:
                rows.append(keep(np.frombuffer(data, np.float32), budget))
        rest = file.read()
        checksum.update(rest[:-8])
        if checksum.digest() != rest[-8:]:
            raise ValueError("its checksum does not match")
        names = set(tensors.keys()) - {"logits", "checksum"}
        return {name: tensors.get_tensor(name) for name in names}, rows


def is_text(path: PathLike) -> bool:
    """Whether a file holds text, or gzipped text. A safetensors file begins with its header's
    length in eight bytes, of which the last are zero."""
    try:
        with Path(path).expanduser().open("rb") as file:
            start = file.read(8)
    except (OSError, TypeError, ValueError):
        return False  # `read_trace` reports it.
    return bool(start) and (not start.endswith(b"\0\0") or str(path).lower().endswith(".gz"))


def _check_format(metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise WorkbenchError("It is safetensors, but not a trace. Give a file from trace.save().")
    if metadata.get("version") not in _READABLE:
        raise WorkbenchError(
            f"It has trace format version {metadata.get('version')}, and this mlx-workbench reads "
            f"up to version {VERSION}. Upgrade mlx-workbench."
        )
