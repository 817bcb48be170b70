"""Keep BLAS on one thread, and share rows among threads of our own.

After a threaded call its workers spin for about 0.1 s, and NumPy and SciPy each bring their own.
That costs whatever runs next more than threads gain on all but the largest matrices.

The limit holds for the whole process. So it is held only around our own arithmetic, and never
while a user's function runs or a program compiles.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import jax
import numpy as np

from mvn_jax._runtime.types import Array, PyTree

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

BLOCK_VALUES = 2**16  # a block and a copy of it stay in a core's cache
_VALUES_PER_THREAD = 2**18  # at up to 63 columns; the work grows with more
_MOST_RESULT_VALUES = 2**24  # in the d x d results of all threads together
_FEWEST_SERIAL = 2**9  # values in a matrix; BLAS leaves a smaller one on one thread by itself
_MOST_SERIAL = 2**22  # beyond this, its threads gain more than their spinning costs

_owner = threading.Lock()  # only the thread that set the limit can take it back
_allowed: list[int] = []  # the threads that it had, while it is limited
_compiled: MutableMapping[jax.stages.Wrapped, jax.stages.Compiled] = weakref.WeakKeyDictionary()


@functools.cache
def _blas() -> "ThreadpoolController":
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def blas_threads() -> int:
    """How many threads the user lets BLAS have."""
    allowed = list(_allowed)  # a copy, as another thread may clear it
    return max(allowed or [library.num_threads for library in _blas().lib_controllers], default=1)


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
    """For work on a matrix of so many values."""
    return serial_blas() if _FEWEST_SERIAL <= values <= _MOST_SERIAL else contextlib.nullcontext()


def run_with_serial_blas(jitted: jax.stages.Wrapped, arrays: list[Array]) -> PyTree:
    """A program's results as NumPy arrays. XLA's calls of LAPACK use the threads of BLAS too."""
    _compile(jitted, arrays)
    width = max((array.shape[-1] for array in arrays if np.ndim(array) > 1), default=0)
    with serial_unless_large(max(width**2, _FEWEST_SERIAL)):
        return jax.tree.map(np.asarray, jitted(*arrays))


def run_side_by_side(jitted: jax.stages.Wrapped, calls: list[list[Array]]) -> list[PyTree]:
    """The same for several calls of a program. XLA runs a loop of small steps on one core."""
    compiled, has_x64 = _compile(jitted, calls[0]), jax.config.values["jax_enable_x64"]

    def run(arrays: list[Array]) -> PyTree:
        with jax.enable_x64(has_x64), jax.debug_nans(False), jax.debug_infs(False):  # by thread
            return jax.tree.map(np.asarray, compiled(*arrays))

    with serial_blas(), ThreadPoolExecutor(blas_threads()) as pool:
        return list(pool.map(run, calls))


def _compile(jitted: jax.stages.Wrapped, arrays: list[Array]) -> jax.stages.Compiled:
    """Tracing runs users' functions, so it has to come before the limit."""
    if jitted not in _compiled:
        _compiled[jitted] = jitted.lower(*arrays).compile()
    return _compiled[jitted]


def in_threads(function: Callable[[slice], Result], values: Array) -> list[Result]:
    """Give each core a share of the rows: BLAS does not spread a tall, thin product by itself."""
    n, workers = len(values), _workers(*values.shape)
    if workers == 1:
        with serial_unless_large(values.size):
            return [function(slice(None))]

    def share(worker: int) -> Result:
        with np.errstate(all="ignore"):
            return function(slice(n * worker // workers, n * (worker + 1) // workers))

    with serial_blas(), ThreadPoolExecutor(workers - 1) as pool:
        others = pool.map(share, range(1, workers))
        return [share(0), *others]


def _workers(n: int, d: int) -> int:
    by_work = n * d * max(1, d // 32) // _VALUES_PER_THREAD
    by_rows = n // (2 * d)  # a share has to outweigh the d x d result that it adds
    by_memory = _MOST_RESULT_VALUES // d**2
    useful = min(by_work, by_rows, by_memory)
    return min(useful, blas_threads()) if useful > 1 else 1


def by_blocks(function: Callable[[slice], Result], values: Array) -> Result:
    """The joined results for blocks of rows, each of which stays in a core's cache."""
    size = max(BLOCK_VALUES // values.shape[1], 256)
    with serial_unless_large(min(size, len(values)) * values.shape[1]):
        first = function(slice(size))
    if len(values) <= size:
        return first
    # Written in place: blocks that were kept until the end would each take fresh pages.
    joined = jax.tree.map(lambda part: np.empty((len(values), *part.shape[1:]), part.dtype), first)

    def store(rows: slice, results: Result) -> None:
        for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(results), strict=True):
            whole[rows] = part

    def on_share(share: slice) -> None:
        start, stop, _ = share.indices(len(values) - size)
        for at in range(size + start, size + stop, size):
            rows = slice(at, min(at + size, size + stop))
            store(rows, function(rows))

    store(slice(size), first)
    in_threads(on_share, values[size:])
    return joined
