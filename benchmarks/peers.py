"""The same three computations in other libraries, each at its best: jitted, and unvalidated."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

from benchmarks.harness import Call, optional

Density = Callable[[Any, Any, Any], Any]  # (rows, mean, matrix) to one value per row
ON_GPU = jax.default_backend() == "gpu"


@contextlib.contextmanager
def tolerated(name: str) -> Iterator[None]:
    """A peer may lack a build for the card, or run out of its memory. The others still race."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:120]
        print(f"({name} is left out: {type(error).__name__}: {cause})", file=sys.stderr)


def working(peers: dict[str, Call]) -> dict[str, Call]:
    """Those that get through one call."""
    kept = {}
    for name, call in peers.items():
        with tolerated(name):
            jax.block_until_ready(call())
            kept[name] = call
        release()
    return kept


def release() -> None:
    """Hand back the memory on the card that the peers keep for later."""
    with tolerated("a peer's memory"):
        if ON_GPU and (torch := sys.modules.get("torch")):
            torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()


@functools.cache
def installed(module: str) -> Any:
    with tolerated(module):
        return optional(module)


def jax_densities(kind: str) -> dict[str, Density]:
    """`kind` is "cov", "scale_tril" or "precision"."""
    to_cov = {
        "cov": lambda m: m,
        "scale_tril": lambda m: jnp.tril(m) @ jnp.tril(m).mT,
        "precision": jnp.linalg.inv,
    }
    peers: dict[str, Density] = {
        "jax.scipy": lambda x, mean, m: jax.scipy.stats.multivariate_normal.logpdf(
            x, mean, to_cov[kind](m)
        )
    }
    if numpyro := installed("numpyro.distributions"):
        peers["NumPyro"] = lambda x, mean, m: numpyro.MultivariateNormal(
            mean, validate_args=False, **{_KEYWORDS[kind]: m}
        ).log_prob(x)
    return peers


_KEYWORDS = {
    "cov": "covariance_matrix",
    "scale_tril": "scale_tril",
    "precision": "precision_matrix",
}


def logpdf(kind: str, *arguments: Any) -> dict[str, Call]:
    peers = {
        name: bind(jax.jit(density), *arguments) for name, density in jax_densities(kind).items()
    }
    if torch := installed("torch"):
        with tolerated("torch"):
            peers["torch"] = bind(_torch_density(torch, kind), *_tensors(torch, arguments))
    rows, mean, matrix = arguments
    if not ON_GPU and matrix.ndim == 2:
        x, mean, matrix = np.asarray(rows), np.asarray(mean), np.asarray(matrix)
        wrap = {
            "scale_tril": scipy.stats.Covariance.from_cholesky,
            "precision": scipy.stats.Covariance.from_precision,
        }
        peers["SciPy"] = lambda: scipy.stats.multivariate_normal.logpdf(
            x, mean, wrap.get(kind, np.asarray)(matrix)
        )
    return peers


def value_and_gradient(
    kind: str, *arguments: Any, argnums: tuple[int, ...] = (1, 2)
) -> dict[str, Call]:
    peers = {
        name: bind(jax.jit(differentiated(summed(density), argnums)), *arguments)
        for name, density in jax_densities(kind).items()
    }
    if torch := installed("torch"):
        with tolerated("torch"):
            peers["torch"] = torch_gradient(_torch_density(torch, kind), arguments, argnums)
    return peers


def torch_gradient(
    density: Density, arguments: Any, argnums: tuple[int, ...], tril: bool = True
) -> Call:
    """As `differentiated`, of the sum of a density in torch."""
    torch = installed("torch")
    tensors = _tensors(torch, arguments)
    leaves = [tensors[index].requires_grad_() for index in argnums]

    def backward() -> Any:
        value = density(*tensors).sum()
        gradients = list(torch.autograd.grad(value, leaves))
        if tril and 2 in argnums:
            gradients[-1] = gradients[-1].tril()
        return _finished(torch, (value, gradients))

    return backward


def closed_form(rows: Any) -> dict[str, Call]:
    """The mean and the covariance. Unlike ours, these neither factor it nor check its rank."""

    def moments(xp: Any, x: Any, **options: Any) -> Any:
        return x.mean(axis=0), xp.cov(x, rowvar=False, bias=True, **options)

    peers: dict[str, Call] = {}
    if isinstance(rows, jax.Array):
        peers["jax.numpy"] = bind(jax.jit(functools.partial(moments, jnp)), rows)
    if torch := installed("torch"):
        with tolerated("torch"):
            (tensor,) = _tensors(torch, [rows])
            peers["torch"] = lambda: _finished(
                torch, (tensor.mean(0), torch.cov(tensor.T, correction=0))
            )
    if ON_GPU and isinstance(rows, jax.Array):
        if cupy := installed("cupy"):
            with tolerated("CuPy"):
                on_card = cupy.from_dlpack(rows)
                peers["CuPy"] = lambda: [
                    part.get() for part in moments(cupy, on_card, dtype=rows.dtype)
                ]
        return peers
    x = np.asarray(rows)
    peers["NumPy"] = lambda: moments(np, x, dtype=x.dtype)
    if sklearn := installed("sklearn.covariance"):

        def empirical() -> Any:
            estimator = sklearn.EmpiricalCovariance(store_precision=False).fit(x)
            return estimator.location_, estimator.covariance_

        peers["scikit-learn"] = empirical
    return peers


def summed(density: Density) -> Density:
    return lambda *arguments: density(*arguments).sum()


def differentiated(function: Density, argnums: tuple[int, ...] = (1, 2)) -> Density:
    """Value and gradients; of the matrix only the lower triangle, on which all libraries agree."""

    def both(*arguments: Any) -> Any:
        value, gradients = jax.value_and_grad(function, argnums)(*arguments)
        return value, [
            jnp.tril(g) if index == 2 else g for index, g in zip(argnums, gradients, strict=True)
        ]

    return both


def bind(function: Callable[..., Any], *arguments: Any) -> Call:
    return functools.partial(function, *arguments)


def _torch_density(torch: Any, kind: str) -> Density:
    def density(x: Any, mean: Any, matrix: Any) -> Any:
        normal = torch.distributions.MultivariateNormal(
            mean, validate_args=False, **{_KEYWORDS[kind]: matrix}
        )
        return _finished(torch, normal.log_prob(x))

    return density


def _tensors(torch: Any, arrays: Any) -> list[Any]:
    return [torch.from_dlpack(array) for array in arrays]


def _finished(torch: Any, result: Any) -> Any:
    if ON_GPU:
        torch.cuda.synchronize()
    return result
