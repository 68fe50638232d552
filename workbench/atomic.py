"""Writes that replace a file whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workbench.errors import WorkbenchError

PathLike = str | os.PathLike[str]


def writable_path(path: PathLike) -> Path:
    """Where `path` leads, if a file can be put there. Ask before work that a typo would lose."""
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError(f"Expected the path of a file, not {path!r:.60}.")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if os.path.lexists(target) and not target.is_file():  # A rename would replace even a device.
        raise _cannot_write(path, "it is not a regular file")
    if not os.path.isdir(target.parent):
        raise _cannot_write(path, f"there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise _cannot_write(path, "its folder is read-only")
    return target


def _cannot_write(path: PathLike, cause: object) -> WorkbenchError:
    return WorkbenchError(f"Cannot write {path}: {cause}. Choose a file in a writable folder.")


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with its suffix, that replaces it on success."""
    target = writable_path(path)
    partial = target.parent / f".partial-{uuid.uuid4().hex}{target.suffix}"
    try:
        partial.touch()
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        with suppress(OSError):  # A private file stays private, where there are modes at all.
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise _cannot_write(path, error.strerror or error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")
