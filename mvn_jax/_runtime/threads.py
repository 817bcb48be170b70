"""Keep BLAS on one thread, and share rows among threads of our own.

After a threaded call its workers spin for about 0.1 s, and NumPy and SciPy each bring their own.
That costs whatever runs next more than threads gain on all but the largest matrices.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from mvn_jax._runtime.types import Array

BLOCK_VALUES = 2**16  # a block and a copy of it stay in a core's cache
_VALUES_PER_THREAD = 2**18  # at up to 63 columns; the work grows with more

# The limit holds for the whole process, and only the thread that set it can take it back.
_owner = threading.Lock()
_allowed: list[int] = []  # the threads that it had, while it is limited


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def blas_threads() -> int:
    """How many threads the user lets BLAS have."""
    return max(_allowed[:] or [library.num_threads for library in _blas().lib_controllers] or [1])


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    if not _owner.acquire(blocking=False):
        yield
        return
    try:
        _allowed.append(blas_threads())
        with _blas().limit(limits=1):
            yield
    finally:
        _allowed.clear()
        _owner.release()


def serial_unless_large(values: int) -> contextlib.AbstractContextManager[None]:
    """For work on a matrix of so many values. BLAS leaves the smallest on one thread by itself."""
    return serial_blas() if 2**9 <= values <= 2**22 else contextlib.nullcontext()


def in_threads(function: Callable[[slice], Any], values: Array) -> list[Any]:
    """Give each core a share of the rows: BLAS does not spread a tall, thin product by itself."""
    n, d = values.shape
    workers = min(values.size * max(1, d // 32) // _VALUES_PER_THREAD, n // (2 * d), 2**24 // d**2)
    workers = min(workers, blas_threads()) if workers > 1 else 1
    if workers == 1:
        with serial_unless_large(values.size):
            return [function(slice(None))]

    def share(worker: int) -> Any:
        with np.errstate(all="ignore"):
            return function(slice(n * worker // workers, n * (worker + 1) // workers))

    with serial_blas(), ThreadPoolExecutor(workers - 1) as pool:
        others = pool.map(share, range(1, workers))
        return [share(0), *others]


def by_blocks(function: Callable[[slice], Any], values: Array) -> Any:
    """The joined results for blocks of rows, each of which stays in a core's cache."""
    size = max(BLOCK_VALUES // values.shape[1], 256)
    with serial_unless_large(min(size, len(values)) * values.shape[1]):
        first = function(slice(size))
    if len(values) <= size:
        return first
    # Written in place: blocks that were kept until the end would each take fresh pages.
    joined = jax.tree.map(lambda part: np.empty((len(values), *part.shape[1:]), part.dtype), first)

    def store(rows: slice, results: Any) -> None:
        for whole, part in zip(*map(jax.tree.leaves, (joined, results)), strict=True):
            whole[rows] = part

    def on_share(share: slice) -> None:
        start, stop, _ = share.indices(len(values) - size)
        for at in range(size + start, size + stop, size):
            rows = slice(at, min(at + size, size + stop))
            store(rows, function(rows))

    store(slice(size), first)
    in_threads(on_share, values[size:])
    return joined
