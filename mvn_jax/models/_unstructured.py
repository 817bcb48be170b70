"""Any covariance, held as its Cholesky factor L.

The neighbours of (m, L) are m + L u and L T(A), for a vector u and a lower-triangular A, where T
exponentiates the diagonal. The gradient in (u, A) is the whitened data's mean and second moment,
less those of a standard normal.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from jax.tree_util import Partial

from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.cholesky import with_diagonal
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Matrix, Scalar
from mvn_jax._solve import optimizers
from mvn_jax._solve.landscape import Landscape
from mvn_jax.covariance import Cholesky, Structure
from mvn_jax.models._built_in import Step
from mvn_jax.models._family import CovarianceOf, Family, Frame, Pilot, RowMap

_NEARLY_SINGULAR = 1e3  # as an amplification: some column has R^2 above 0.999999


@dataclasses.dataclass(frozen=True)
class Unstructured(Family):
    name = "unstructured"
    wide = None
    is_saturated = True

    def start(self, pilot: Pilot) -> Matrix:
        # Twice the variances, so that not even a single column starts at its closed form.
        return linalg.diagonal_matrix(2**0.5 * pilot.spread)

    def start_at(self, covariance: Structure) -> Matrix:
        return covariance.scale_tril()

    def covariance(self, d: int) -> CovarianceOf:
        return Partial(Cholesky)

    def frame(self, params: Matrix, marginals: Marginals) -> Frame:
        d = len(params)
        information = np.tri(d, dtype=np.int8) + np.eye(d, dtype=np.int8)
        return Frame(Partial(_stretch), information, is_exact=True, natural_step=moment_step)

    def estimates(self, params: Matrix, d: int) -> tuple[dict[str, Array], Structure]:
        return {"cov": linalg.times_transpose(params)}, Cholesky(params)

    def landscape(self, data: Data, pilot: Callable[[], Pilot]) -> Landscape:
        return Landscape(
            optimizers.scoring,
            has_one_peak=data.mask is None,
            is_bounded=data.is_reduced,
            is_degenerate=_is_nearly_singular,
        )


def moment_step(explained: RowMap, gradient: Step, rate: Scalar) -> Step:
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


def _is_nearly_singular(scale_tril: Matrix) -> Scalar:
    """A float32 climb cannot come that near, so for it a fifth of the way to its limit counts."""
    near = min(_NEARLY_SINGULAR, 0.2 / rounding.singularity_limit(scale_tril.dtype))
    return rounding.amplification(scale_tril, linalg.row_norms(scale_tril)) > near


def _stretch(scale_tril: Matrix, step: Matrix) -> Matrix:
    return scale_tril @ with_diagonal(step, namespace(step).exp)
