"""Writing a file completely or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mvn_jax._io.scratch import remove, track


@contextmanager
def atomic_write(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(path)} is not a regular file. Name a file to write.")
    name = f".partial-{os.urandom(6).hex()}{Path(path).suffix}"
    temporary = track(target.with_name(name))
    try:
        temporary.touch(exist_ok=False)  # Unlike mkstemp, this follows the umask.
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        yield temporary
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    finally:
        remove(temporary)
