"""Rows that are p x q matrices, with a free covariance down them and another across."""

import dataclasses

import numpy as np
from jax.tree_util import Partial

from mvn_jax._data.marginals import Marginals
from mvn_jax._kernels import linalg
from mvn_jax._kernels.cholesky import with_diagonal
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Names
from mvn_jax.covariance import Kronecker, Structure
from mvn_jax.models._family import CovarianceOf, Family, Frame, Pilot, grow

Roots = tuple[Array, Array]  # the Cholesky factors of the two


@dataclasses.dataclass(frozen=True)
class Separable(Family):
    p: int
    q: int

    name = "Kronecker"
    wide = 1000
    is_dense = False
    has_free_variances = False

    def matched(self, d: int, columns: Names) -> Family:
        if d != self.p * self.q:
            raise ValueError(
                f"kronecker({self.p}, {self.q}) needs {self.p * self.q} columns, "
                f"but the data have {d}"
            )
        return self

    def start(self, pilot: Pilot) -> Roots:
        variances = 1.5 * pilot.spread.reshape(self.p, self.q) ** 2
        down = variances.mean(axis=1) / variances.mean()
        across = (variances / down[:, None]).mean(axis=0)
        return linalg.diagonal_matrix(down**0.5), linalg.diagonal_matrix(across**0.5)

    def covariance(self, d: int) -> CovarianceOf:
        return Partial(_covariance)

    def frame(self, params: Roots, marginals: Marginals) -> Frame:
        left, right = np.tri(self.p, dtype=np.int8), np.tri(self.q, dtype=np.int8)
        left[0, 0] = 0  # the common scale is the right factor's alone
        return Frame(Partial(_move), (left, right))

    def estimates(self, params: Roots, d: int) -> tuple[dict[str, Array], Structure]:
        left, right = map(linalg.times_transpose, params)
        scale = linalg.diagonal(left).mean()
        left, right = left / scale, right * scale
        return {"left": left, "right": right}, Kronecker(left, right)


def _covariance(roots: Roots) -> Structure:
    return Kronecker(*map(linalg.times_transpose, roots))


def _move(roots: Roots, step: Roots) -> Roots:
    """An entry of one factor has the information of as many rows as the other has."""
    (left, right), xp = roots, namespace(roots, step)
    down, across = step[0] / len(right) ** 0.5, step[1] / len(left) ** 0.5
    # A reflection that takes the first axis, which is no parameter, to the common scale.
    mirror = np.eye(len(left), dtype=left.dtype)[0] + len(left) ** -0.5
    sizes = linalg.diagonal(down)
    sizes = sizes - mirror * 2 * (mirror @ sizes) / (mirror @ mirror)
    return (
        left @ with_diagonal(down, lambda _: xp.sqrt(grow(2**0.5 * sizes))),
        right @ with_diagonal(across, lambda sizes: xp.sqrt(grow(2**0.5 * sizes))),
    )
