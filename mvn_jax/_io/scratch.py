"""The temporary files of this process, so that Ctrl-C can remove them and end it at once."""

from pathlib import Path

_paths: set[Path] = set()


def track(path: Path) -> Path:
    _paths.add(path)
    return path


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _paths.discard(path)


def remove_all() -> None:
    for path in list(_paths):
        remove(path)
