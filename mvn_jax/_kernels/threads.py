"""Keep BLAS on one thread for a while.

After a threaded call its workers spin for about 0.1 s, and NumPy and SciPy each bring their own.
That costs whatever runs next more than threads gain on all but the largest matrices.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_holders: list[Any] = []  # the first one in restores the limits when the last one leaves


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def blas_threads() -> int:
    """How many threads the user lets BLAS have."""
    return max((library["num_threads"] for library in _blas().info()), default=1)


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    with _lock:
        _holders.append(None if _holders else _blas().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            if (limits := _holders.pop()) is not None:
                limits.restore_original_limits()


def serial_unless_large(matrix: Any) -> contextlib.AbstractContextManager[None]:
    return serial_blas() if 2**13 <= matrix.size <= 2**22 else contextlib.nullcontext()
