"""Writes that replace a file whole or not at all."""

import fcntl
import os
import re
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workbench.errors import WorkbenchError

PathLike = str | os.PathLike[str]
_PARTIAL = re.compile(r"\.partial-[0-9a-f]{32}(\.[^.]*)?")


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
    # A rename ignores the file's own mode, and `access` lets the superuser write anything.
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise WorkbenchError(
            f"Cannot write {path}: it is write-protected. Choose another name, or make it writable."
        )
    return target


def _cannot_write(path: PathLike, cause: object) -> WorkbenchError:
    return WorkbenchError(f"Cannot write {path}: {cause}. Choose a file in a writable folder.")


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with its suffix, that replaces it on success.

    Write into that file and do not replace it: it carries the permissions and a lock.
    """
    target = writable_path(path)
    _remove_abandoned(target.parent)
    partial = target.parent / f".partial-{uuid.uuid4().hex}{target.suffix}"
    try:
        old = target.stat() if target.exists() else None
        descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
        with os.fdopen(descriptor, "rb"):
            with suppress(OSError):  # Not every file system has locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield partial
            os.fsync(descriptor)
            if old:
                _copy_permissions(old, descriptor)
            partial.replace(target)
    except OSError as error:
        raise _cannot_write(path, error.strerror or error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    mode = stat.S_IMODE(old.st_mode)
    try:
        os.fchown(descriptor, -1, old.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG  # Those rights were another group's.
    with suppress(OSError):  # Not every file system has modes.
        os.fchmod(descriptor, mode)


def _remove_abandoned(folder: Path) -> None:
    """Delete what killed writers left. A running one locks its file before it writes."""
    for partial in folder.glob(".partial-*"):
        with suppress(OSError):
            status = partial.lstat()
            just_made = not status.st_size and time.time() - status.st_mtime < 60
            if _PARTIAL.fullmatch(partial.name) and stat.S_ISREG(status.st_mode) and not just_made:
                with partial.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    partial.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")
