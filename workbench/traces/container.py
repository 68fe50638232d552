"""A safetensors file whose logits are streamed, and whose last four bytes are a checksum.

The library writes only tensors that are whole in memory and reads through a mapping, and either
would make gigabytes of logits resident. So it checks the layout and reads the small tensors, while
the logits, which come first, go through plain reads and writes.
"""

import json
import struct
import zlib
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from workbench.atomic import PathLike, atomic_path
from workbench.errors import WorkbenchError
from workbench.traces.rows import Row, keep

FORMAT = "mlx-workbench-trace"
VERSION = "1"


def write(path: PathLike, arrays: Mapping[str, np.ndarray], rows: Sequence[Row]) -> None:
    """Write the file atomically."""
    header: dict[str, object] = {"__metadata__": {"format": FORMAT, "version": VERSION}}
    small = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    width = rows[0].nbytes // 4 if rows else 0
    layout = [("logits", "F32", [len(rows), width], len(rows) * width * 4)]
    for name, array in small.items():
        dtype = f"{array.dtype.kind.upper()}{array.itemsize * 8}"
        layout.append((name, dtype, list(array.shape), array.nbytes))
    offset = 0
    for name, dtype, shape, size in [*layout, ("checksum", "U8", [4], 4)]:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    checksum = 0
    with atomic_path(path) as partial, partial.open("wb") as file:
        for part in chain(
            [struct.pack("<Q", len(text)), text],
            (row.read().tobytes() for row in rows),
            (array.tobytes() for array in small.values()),
        ):
            checksum = zlib.crc32(part, checksum)
            file.write(part)
        file.write(struct.pack("<I", checksum))


def read(path: PathLike, budget: int) -> tuple[dict[str, np.ndarray], list[Row]]:
    """What `write` was given. The rows are copies, so the file is free to change afterwards."""
    try:
        source = Path(path).expanduser()
        with source.open("rb") as file, safe_open(source, "np") as tensors:
            _check_identity(path, tensors.metadata() or {})
            count, width = tensors.get_slice("logits").get_shape()
            if count and not width:
                raise ValueError("its logits are empty")
            prefix = file.read(8)
            checksum = zlib.crc32(prefix + file.read(*struct.unpack("<Q", prefix)))
            rows = []
            for _ in range(count):
                data = file.read(width * 4)
                checksum = zlib.crc32(data, checksum)
                rows.append(keep(np.frombuffer(data, np.float32), budget))
            rest = file.read()
            if struct.pack("<I", zlib.crc32(rest[:-4], checksum)) != rest[-4:]:
                raise ValueError("its checksum does not match")
            names = set(tensors.keys()) - {"logits", "checksum"}
            return {name: tensors.get_tensor(name) for name in names}, rows
    except OSError as error:
        raise WorkbenchError(
            f"Cannot read {path}: {error.strerror or error}. Give a file written by trace.save()."
        ) from error
    except WorkbenchError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error


def damaged(path: PathLike, cause: Exception) -> WorkbenchError:
    """The error for a file that cannot be trusted."""
    return WorkbenchError(
        f"{path} is cut short, damaged or not a trace ({cause}). "
        "Copy it again, or give a file written by trace.save()."
    )


def _check_identity(path: PathLike, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise WorkbenchError(
            f"{path} is a safetensors file but not a trace. Give a file written by trace.save()."
        )
    if metadata.get("version") != VERSION:
        raise WorkbenchError(
            f"{path} has trace format version {metadata.get('version')}, and this mlx-workbench "
            f"reads version {VERSION}. Upgrade mlx-workbench."
        )
