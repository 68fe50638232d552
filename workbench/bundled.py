"""The notebooks and data that ship with the package."""

from pathlib import Path

from workbench.atomic import atomic_path
from workbench.errors import WorkbenchError

_PACKAGE = Path(__file__).parent
FOLDERS = ("notebooks", "data")


def bundled_folder(name: str) -> Path:
    """One of `FOLDERS`: inside an installed package, or beside the package in a checkout."""
    installed = _PACKAGE / "_bundled" / name
    return installed if installed.is_dir() else _PACKAGE.parent / name


def copy_bundled(home: Path) -> list[Path]:
    """Copy into `home` each bundled file that it lacks, and return the new paths."""
    added = []
    for name in FOLDERS:
        folder = bundled_folder(name)
        for source in sorted(folder.rglob("[!.]*.*")):
            relative = source.relative_to(folder)
            target = home / name / relative
            if target.exists() or relative.parts[0].startswith("."):
                continue
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise WorkbenchError(
                    f"Cannot create {target.parent}: {error.strerror}. Name a writable folder."
                ) from error
            with atomic_path(target) as partial:
                partial.write_bytes(source.read_bytes())
            added.append(target)
    return added
