"""Compiled programs for eager calls: quick to compile when small, and bounded in number."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from mvn_jax._runtime.modes import is_staging, is_traced, namespace, plain_rules
from mvn_jax._runtime.placement import Home, host_float64, is_in_host_memory, send_home, to_host
from mvn_jax._runtime.threads import run_side_by_side, run_with_serial_blas
from mvn_jax._runtime.types import Array, PyTree

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
Shapes = tuple[tuple[tuple[int, ...], Hashable], ...]  # with the dtype of each argument
Static = tuple[tuple[str, Hashable], ...]

# A program keeps up to 600 memory maps, and Linux ends a process at 65,530.
_MOST_PROGRAMS = 48
# For each function under `bounded_jit`, whose programs keep 15 to 100 each.
_MOST_SHAPES = 100
# Up to this many values in its matrices, a program takes longer to optimize than to run.
_SMALL = 2**12
# jax 0.10 has an older code generator too. It takes half the time, but its passes over gaps twice.
_MANY_GAPS = 2**21  # n d^2

_compiling_process: list[int] = []


def program(function: Function, to_numpy: bool = True) -> Function:
    """`jit`, with static keyword arguments. An eager call gives its results as NumPy arrays."""

    @functools.wraps(function)
    def call(*args: PyTree, **static: Hashable) -> PyTree:
        leaves, structure = jax.tree.flatten(args)
        is_eager = not (is_staging() or is_traced(leaves))
        jitted = _jitted(function, structure, _shapes(leaves), tuple(static.items()), is_eager)
        refuse_forked_child()
        if is_eager and to_numpy:
            return run_with_serial_blas(jitted, leaves)
        return _awaited(jitted(*leaves), leaves)

    return call  # type: ignore[return-value]


def sum_in_threads(
    function: Callable[..., Result], parts: Sequence[PyTree], *shared: PyTree
) -> Result:
    """The sum of the eager program `function(part, *shared)` over parts that have one shape."""
    shared_leaves = jax.tree.leaves(shared)
    calls = [jax.tree.leaves(part) + shared_leaves for part in parts]
    structure = jax.tree.structure((parts[0], *shared))
    jitted = _jitted(function, structure, _shapes(calls[0]), (), True)
    return jax.tree.map(lambda *terms: np.sum(terms, axis=0), *run_side_by_side(jitted, calls))


def device_program(function: Function) -> Function:
    """A `program` whose results stay where they are."""
    return program(function, to_numpy=False)


def numpy_or_program(function: Function, to_numpy: bool = True) -> Function:
    """For a function that serves both kinds of array: NumPy's need no compilation."""
    compiled = program(function, to_numpy)

    @functools.wraps(function)
    def call(*args: PyTree, **static: Hashable) -> PyTree:
        if namespace(args) is not np:
            return compiled(*args, **static)
        with jax.core.eval_context():
            return function(*args, **static)

    return call  # type: ignore[return-value]


def in_place(function: Function) -> Function:
    """As `numpy_or_program`, for results with an entry for each row, which stay on their device."""
    return numpy_or_program(function, to_numpy=False)


def python_or_program(function: Function) -> Function:
    """For a function that calls programs: Python runs it, unless it has to be traced whole."""
    compiled = program(function)

    @functools.wraps(function)
    def call(*args: PyTree, **static: Hashable) -> PyTree:
        return (compiled if is_staging() or is_traced(args) else function)(*args, **static)

    return call  # type: ignore[return-value]


def bounded_jit(function: Function, static_argnums: tuple[int, ...] = ()) -> Function:
    """`jax.jit` under `plain_rules`, which keeps the programs of its latest shapes only.

    It is for calls that take microseconds. Unlike a `program`, it is always fully optimized.
    """

    @functools.lru_cache(_MOST_SHAPES)
    def jitted(shapes: Hashable) -> Callable[..., PyTree]:
        # JAX keeps programs for as long as their function lives, so each `jit` gets a new one.
        return jax.jit(plain_rules(function), static_argnums=static_argnums)

    @functools.wraps(function)
    def call(*args: PyTree) -> PyTree:
        leaves = jax.tree_util.tree_leaves(args)
        results = jitted(tuple(getattr(leaf, "shape", None) for leaf in leaves))(*args)
        return _awaited(results, leaves)

    return call  # type: ignore[return-value]


def on_host(function: Function) -> Function:
    """For a little `jax.numpy` that cannot be compiled once, as it calls a user's function.

    An eager call runs it on the host in float64, whether or not x64 is on, and gives NumPy arrays.
    """

    @functools.wraps(function)
    def call(*args: PyTree) -> PyTree:
        if is_staging() or is_traced(args):
            return function(*args)
        with host_float64():
            return to_host(function(*to_host(args)))

    return call  # type: ignore[return-value]


def host_or_jax(
    function: Callable[..., Result], *arguments: PyTree, key: jax.Array | None = None
) -> Result:
    """NumPy arguments give float64 NumPy results, even if `function` computes in JAX on the way.

    A random `key` that it draws with does not count as an argument, unless it is traced.
    """
    function = plain_rules(function)
    if namespace(arguments) is not np or is_traced(key):
        return function(*arguments)
    with host_float64():
        return to_host(function(*arguments))


def beside_rows(
    function: Callable[..., Result], rows: Array, *others: PyTree, key: jax.Array | None = None
) -> Result:
    """`function(rows, *others)`, whose results have an entry for each row and lie where those do.

    Rows in the host's memory are worked on by NumPy in float64, which compiles nothing.
    """
    if is_traced((rows, others, key)) or (is_staging() and isinstance(rows, jax.Array)):
        return function(rows, *others)
    if not isinstance(rows, jax.Array):
        return host_or_jax(function, np.asarray(rows, np.float64), *to_host(others))
    if is_in_host_memory(rows):
        results = beside_rows(function, np.asarray(rows), *others)
    else:
        results = function(rows, *others)
    home = Home.of(rows)
    return send_home(results, home._replace(sharding=home.sharding and rows.sharding))


def refuse_forked_child() -> None:
    """A child inherits JAX's locks but not its threads, and would wait for them forever."""
    if _compiling_process and _compiling_process[0] != os.getpid():
        raise RuntimeError(
            "JAX cannot compute in a process that was forked after it started. Start the workers "
            'with "spawn", as in multiprocessing.get_context("spawn").Pool()'
        )
    _compiling_process[:] = [os.getpid()]


def _awaited(results: Result, arguments: list[Array]) -> Result:
    """JAX may read a NumPy array in place after it has returned, when the caller has reused it."""
    borrows_memory = any(isinstance(argument, np.ndarray) for argument in arguments)
    return jax.block_until_ready(results) if borrows_memory else results


def _shapes(leaves: list[Array]) -> Shapes:
    return tuple((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves)


@functools.lru_cache(_MOST_PROGRAMS)
def _jitted(
    function: Callable[..., Any],
    structure: jax.tree_util.PyTreeDef,
    shapes: Shapes,
    static: Static,
    eager: bool,
) -> jax.stages.Wrapped:
    """One `jit` for each signature, so that dropping it frees its one program."""

    def flat(*leaves: Array) -> PyTree:
        return function(*structure.unflatten(leaves), **dict(static))

    flat.__name__ = function.__name__
    options = _quick_compilation(shapes, static) if eager else None
    return jax.jit(plain_rules(flat), compiler_options=options or None)


def _quick_compilation(shapes: Shapes, static: Static) -> dict[str, int]:
    """XLA's options for a program that would take longer to optimize than to run."""
    options: dict[str, int] = {}
    masks = [shape for shape, dtype in shapes if dtype == np.bool_ and len(shape) == 2]
    has_few_gaps = sum(n * d * d for n, d in masks) <= _MANY_GAPS
    if has_few_gaps and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    given = [shape for shape, _ in shapes if len(shape) > 1]
    to_be_made = [value.shape for _, value in static if isinstance(value, jax.ShapeDtypeStruct)]
    if sum(int(np.prod(shape)) for shape in given + to_be_made) <= _SMALL:
        options["xla_backend_optimization_level"] = 0
    return options
