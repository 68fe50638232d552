"""Writes that replace a file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workbench.errors import WorkbenchError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with its suffix, that replaces it on success."""
    target = Path(path).expanduser().resolve()
    partial = target.parent / f".partial-{uuid.uuid4().hex}{target.suffix}"
    try:
        partial.touch()
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    except OSError as error:
        raise WorkbenchError(
            f"Cannot write {path}: {error.strerror or error}. Choose a file in a writable folder."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")
