"""Any covariance, held as its Cholesky factor L.

The neighbours of (m, L) are m + L u and L T(A), for a vector u and a lower-triangular A, where T
exponentiates the diagonal. The gradient in (u, A) is the whitened data's mean and second moment,
less those of a standard normal.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.tree_util import Partial

from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals, seen_together
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.cholesky import with_diagonal
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Matrix, Scalar
from mvn_jax._solve import optimizers
from mvn_jax._status import Status
from mvn_jax.covariance import Cholesky, Structure
from mvn_jax.models._built_in import BuiltIn, Family, Frame, Pilot, Step
from mvn_jax.models._means import Mean

_NEARLY_SINGULAR = 1e3  # as an amplification: some column has R^2 above 0.999999


@dataclasses.dataclass(frozen=True)
class Unstructured(Family):
    name = "unstructured"
    wide = None
    is_exact = is_saturated = True

    def start(self, pilot: Pilot) -> Matrix:
        # Twice the variances, so that not even a single column starts at its closed form.
        return linalg.diagonal_matrix(2**0.5 * pilot.spread)

    def start_at(self, covariance: Structure) -> Matrix:
        return covariance.scale_tril()

    def covariance(self, d: int) -> Callable[[Matrix], Structure]:
        return Partial(Cholesky)

    def frame(self, params: Matrix, marginals: Marginals) -> Frame:
        d = len(params)
        return Frame(Partial(_stretch), np.tri(d, dtype=np.int8) + np.eye(d, dtype=np.int8))

    def estimates(self, params: Matrix, d: int) -> tuple[dict[str, Array], Structure]:
        return {"cov": linalg.times_transpose(params)}, Cholesky(params)

    def natural_step(self, mean: Mean) -> Callable[[Step, Scalar], Step]:
        return Partial(moment_step, Partial(mean.explained))

    def optimizer(self, model: BuiltIn, data: Data) -> Any:
        exact = model.has_one_stationary_point(data)
        return optimizers.scoring if exact else optimizers.accelerated_scoring

    def obstacle(self, model: BuiltIn, data: Data) -> Scalar:
        if data.is_reduced:
            (root, spent), marginals = model.mean.residual_root(data), model.marginals
            return rounding.rank_obstacle(
                marginals.anchor, root, marginals.rows - spent, marginals.epsilon, marginals.spread
            )
        # With so few rows, some pattern of gaps has fewer than its columns need.
        spent = model.mean.size(2) - model.mean.size(1)
        has_none = model.marginals.rows - spent < model.width
        if data.mask is not None:
            has_none |= ~seen_together(data).all()
        return has_none * Status.NO_MAXIMUM.value

    def is_concave(self, data: Data) -> bool:
        return data.mask is None

    def is_degenerate(self, params: Matrix) -> Scalar:
        return rounding.amplification(params, linalg.row_norms(params)) > _NEARLY_SINGULAR


def moment_step(explained: Callable[[Array], Array], gradient: Step, rate: Scalar) -> Step:
    """The natural gradient step: move the moments toward the data's, by the share `rate`.

    The rate has to act on the moments themselves. On the step that leads to them it would act
    after a factorization and a logarithm, and on noisy gradients that is biased.
    """
    xp = namespace(gradient)
    shift, lower = -rate * gradient.mean, -rate * xp.tril(gradient.covariance)
    excess = lower + xp.tril(lower, -1).T
    # Far from the maximum rounding can make the target indefinite; near it this term vanishes.
    size = xp.minimum(1, xp.abs(excess).max())
    damping = rate * size * rounding.epsilon(excess.dtype) ** 0.5 * (2 + linalg.diagonal(excess))
    taken = explained(shift)
    target = linalg.diagonal_matrix(1 + damping) + excess - taken.T @ taken
    return Step(shift, with_diagonal(linalg.cholesky(target), xp.log))


def _stretch(scale_tril: Matrix, step: Matrix) -> Matrix:
    return scale_tril @ with_diagonal(step, namespace(step).exp)
