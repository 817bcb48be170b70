"""JAX's settings for the command, which it reads from the environment when it is imported."""

import hashlib
import os
import platform
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import platformdirs

_CACHE_BYTES = 64 * 2**20  # a program takes some tens of kilobytes


def configure_jax() -> None:
    """Compute on the CPU, and keep compiled programs for the next run, unless JAX is loaded."""
    if "jax" in sys.modules:
        return
    os.environ["JAX_PLATFORMS"] = "cpu"  # files come in chunks that are too small to send
    folder = Path(platformdirs.user_cache_dir("mvn-jax"), _processor())
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not os.access(
        folder, os.R_OK | os.W_OK | os.X_OK
    ):
        return
    with suppress(OSError):
        _remove_unfinished(folder)
    os.environ.update(
        JAX_COMPILATION_CACHE_DIR=str(folder),
        JAX_COMPILATION_CACHE_MAX_SIZE=str(_CACHE_BYTES),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    # JAX compiles again whatever it cannot read or write, which only costs time.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _remove_unfinished(folder: Path) -> None:
    """JAX writes a program and then its stamp, and stores nothing more while one has no stamp."""
    for program in folder.glob("*-cache"):
        if not program.with_name(program.name.removesuffix("cache") + "atime").exists():
            program.unlink(missing_ok=True)


def _processor() -> str:
    """A name for this kind of CPU: a home folder may be shared, but machine code is not."""
    description = platform.machine()
    try:
        with open("/proc/cpuinfo") as lines:
            description += next(
                (line for line in lines if line.startswith(("flags", "Features"))), ""
            )
    except OSError:
        description += platform.processor()
    return hashlib.sha256(description.encode()).hexdigest()[:16]
