"""The log-likelihood: one formula, and the two forms in which data meet it.

For a row x with mean m and covariance S, the log-density is

    -1/2 (d log 2 pi + log det S + (x - m)^T S^-1 (x - m))

A row with gaps has the same density in the columns that it observes. The covariance supplies the
last two terms, in whatever way its structure makes cheapest.
"""

import math
from typing import Protocol

from jaxtyping import Bool, Float, Int

from mvn_jax._kernels.sums import Residuals
from mvn_jax._types import Array, Scalar, pytree, static

Table = Float[Array, "m d"]
Mask = Bool[Array, "m d"]  # True where observed


def log_density(cells: Scalar, log_det: Scalar, distance: Scalar) -> Array:
    """The formula above. It is linear, so each term may also be a sum over rows."""
    return -(cells * math.log(2 * math.pi) + log_det + distance) / 2


class Evaluable(Protocol):
    """What the data ask of a covariance; `covariance/` derives it from three simpler methods."""

    def terms(self, residuals: Table, mask: Mask | None = None) -> tuple[Array, Array]:
        """log det S and r^T S^-1 r, in the observed columns of each row."""

    def total(self, residuals: Residuals, widths: tuple[int, ...] | None = None) -> Array:
        """The weighted sum of the rows' log-densities, a block of rows at a time."""


@pytree
class Data:
    """What was seen, as m weighted rows. Their means are `design @ coefficients`.

    The first column of the design is that of the intercept, and any others are covariates.
    """

    values: Table
    design: Float[Array, "#m q"]
    weights: Float[Array, " m"]
    mask: Mask | None = None

    @property
    def n(self) -> Scalar:
        """The total weight of the rows that these stand for."""
        return (self.weights * self.design[:, 0]).sum()

    def log_likelihood(self, mean: Float[Array, "#m d"], covariance: Evaluable) -> Array:
        raise NotImplementedError


@pytree
class Moments(Data):
    """Complete rows, of which the likelihood sees only the mean and the covariance.

    The first row here is their mean, and the others are the columns of a root of their covariance.
    Those are deviations already, so their entry for the intercept is zero. All have the weight n.
    """

    def log_likelihood(self, mean: Float[Array, "m d"], covariance: Evaluable) -> Array:
        log_det, distances = covariance.terms(self.values - mean)
        return self.n * log_density(mean.shape[-1], log_det, distances.sum())


@pytree
class Rows(Data):
    """Rows as they are, which may have gaps, and a mean or a covariance of their own.

    They may be sorted by their number of gaps, which makes the blocks of a pass alike, and padded
    to a round number, which lets data of a similar size share a compiled program.
    """

    origins: Int[Array, " m"] | None = None  # the place of each row before sorting
    used: Scalar | None = None  # the number before padding
    widths: tuple[int, ...] | None = static(default=None)  # the numbers of gaps to compile for

    def log_likelihood(self, mean: Float[Array, "#m d"], covariance: Evaluable) -> Array:
        mean = mean[0] if len(mean) == 1 else mean
        residuals = Residuals(self.values, mean, None, self.weights, self.mask, self.used)
        return covariance.total(residuals, self.widths)
