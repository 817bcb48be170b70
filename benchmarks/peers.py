"""The same three computations in other libraries, each at its best: jitted, and unvalidated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

from benchmarks.harness import Call, optional

Density = Callable[[Any, Any, Any], Any]  # (rows, mean, matrix) to one value per row
ON_GPU = jax.default_backend() == "gpu"
_installed = functools.cache(optional)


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
    if numpyro := _installed("numpyro.distributions"):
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
    if torch := _installed("torch"):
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
    if torch := _installed("torch"):
        tensors = _tensors(torch, arguments)
        leaves = [tensors[index].requires_grad_() for index in argnums]

        def backward() -> Any:
            value = _torch_density(torch, kind)(*tensors).sum()
            gradients = list(torch.autograd.grad(value, leaves))
            if 2 in argnums:
                gradients[-1] = gradients[-1].tril()
            return _finished(torch, (value, gradients))

        peers["torch"] = backward
    return peers


def closed_form(rows: Any) -> dict[str, Call]:
    """The mean and the covariance. Unlike ours, these neither factor it nor check its rank."""

    def moments(xp: Any, x: Any, **options: Any) -> Any:
        return x.mean(axis=0), xp.cov(x, rowvar=False, bias=True, **options)

    peers: dict[str, Call] = {}
    if isinstance(rows, jax.Array):
        peers["jax.numpy"] = bind(jax.jit(functools.partial(moments, jnp)), rows)
    if torch := _installed("torch"):
        (tensor,) = _tensors(torch, [rows])
        peers["torch"] = lambda: _finished(
            torch, (tensor.mean(0), torch.cov(tensor.T, correction=0))
        )
    if ON_GPU and isinstance(rows, jax.Array):
        if cupy := _installed("cupy"):
            on_card = cupy.from_dlpack(rows)
            peers["CuPy"] = lambda: [
                part.get() for part in moments(cupy, on_card, dtype=rows.dtype)
            ]
        return peers
    x = np.asarray(rows)
    peers["NumPy"] = lambda: moments(np, x, dtype=x.dtype)
    if sklearn := _installed("sklearn.covariance"):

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
