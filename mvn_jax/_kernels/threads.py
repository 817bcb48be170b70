"""Keep BLAS on one thread for a while.

After a threaded call its workers spin for about 0.1 s, and NumPy and SciPy each bring their own.
That costs whatever runs next more than threads gain on all but the largest matrices.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

# The limit holds for the whole process, and only the thread that set it can take it back.
_owner = threading.RLock()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def blas_threads() -> int:
    """How many threads the user lets BLAS have."""
    return max((library["num_threads"] for library in _blas().info()), default=1)


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    if not _owner.acquire(blocking=False):
        yield
        return
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        _owner.release()


def serial_unless_large(matrix: Any) -> contextlib.AbstractContextManager[None]:
    """For work on this matrix, or on one of so many entries."""
    return (
        serial_blas()
        if 2**13 <= getattr(matrix, "size", matrix) <= 2**22
        else contextlib.nullcontext()
    )
