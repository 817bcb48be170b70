"""The log-likelihood: one formula, and the two forms in which data meet it.

For a row x with mean m and covariance S, the log-density is

    -1/2 (d log 2 pi + log det S + (x - m)^T S^-1 (x - m))

A row with gaps has the same density in the columns that it observes. The covariance supplies the
last two terms, in whatever way its structure makes cheapest.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from mvn_jax._kernels.forms import Pooled
from mvn_jax._kernels.sums import Residuals
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Scalar, pytree, static
from mvn_jax.covariance import Structure, _passes

Table = Float[Array, "m d"]
Mask = Bool[Array, "m d"]  # True where observed

_VALUES_IN_A_PART = 2**18  # some milliseconds of work, beside which a call costs little
_PART_ROWS_PER_COLUMN = 16  # and so does the d^3 that each part repeats
_FEWEST_PARTS = 4  # fewer would leave a core idle for too much of a pass


def log_density(cells: Scalar, log_det: Scalar, distance: Scalar) -> Array:
    """The formula above. It is linear, so each term may also be a sum over rows."""
    return -(cells * math.log(2 * math.pi) + log_det + distance) / 2


@pytree
class Data:
    """What was seen, as m weighted rows. They are centred, and hold zeros in their gaps."""

    n: Scalar  # the total weight of the observations
    values: Table
    weights: Float[Array, " m"]
    mask: Mask | None = None
    design: Float[Array, "m *d p"] | Any = None  # the covariates of each row, or of each cell
    sums: Float[Array, "2 d"] | None = field(default=None, kw_only=True)  # see `Pooled`
    # From the log-likelihood and the covariance to the objective, as with shrinkage and REML.
    term: Callable[[Scalar, Structure], Scalar] | None = field(default=None, kw_only=True)

    is_reduced: ClassVar[bool] = False

    def objective(self, mean: Float[Array, "#m d"], covariance: Structure) -> Array:
        """What a fit maximizes."""
        value = self.log_likelihood(mean, covariance)
        return value if self.term is None else self.term(value, covariance)

    def log_likelihood(self, mean: Float[Array, "#m d"], covariance: Structure) -> Array:
        """`mean` has one row, which all share, or one for each."""
        if self.sums is not None and len(mean) == 1 and not covariance.batch_shape:
            rows = Pooled(self.n, self.values, self.weights, self.ones, self.sums, mean)
            if (terms := covariance.pooled(rows)) is not None:
                return log_density(*terms)
        return self.row_by_row(mean, covariance)

    def row_by_row(self, mean: Float[Array, "#m d"], covariance: Structure) -> Array:
        raise NotImplementedError

    @property
    def ones(self) -> Float[Array, "#m 1"]:
        """The design of a mean that all rows share."""
        return np.ones((1, 1), self.values.dtype)

    def differentiable(self) -> "Data":
        """Without what only an eager call can make use of."""
        return self

    def parts(self) -> Sequence["Data"]:
        """Data of one shape whose objectives add up to this one, for threads to share."""
        return [self]

    def in_order(self, per_observation: Array) -> Array:
        """The entries that belong to these rows, from one for each observation."""
        return per_observation


@pytree
class Moments(Data):
    """Complete rows, of which the likelihood sees only the mean and the covariance.

    The first row here is their mean, and the others are the columns of a root of their covariance.
    Those are deviations from the mean already. Each has the weight n.
    """

    is_reduced = True

    def row_by_row(self, mean: Float[Array, "#m d"], covariance: Structure) -> Array:
        mean = self.ones * mean if len(mean) == 1 else mean
        log_det, distances = covariance.terms(self.values - mean)
        return self.n * log_density(self.values.shape[1], log_det, distances.sum())

    @property
    def ones(self) -> Float[Array, "m 1"]:
        return np.eye(len(self.values), 1, dtype=self.values.dtype)


@pytree
class Rows(Data):
    """Rows as they are, which may have gaps, and a mean or a covariance of their own.

    They may be sorted by their number of gaps, which makes the blocks of a pass alike, and padded
    to a round number, which lets data of a similar size share a compiled program.
    """

    origins: Int[Array, " m"] | None = None  # the place of each row before sorting
    used: Scalar | None = None  # their number before padding
    widths: tuple[int, ...] | None = static(default=None)  # the numbers of gaps to compile for

    def row_by_row(self, mean: Float[Array, "#m d"], covariance: Structure) -> Array:
        mean = mean[0] if len(mean) == 1 else mean
        residuals = Residuals(self.values, mean, None, self.weights, self.mask, self.used)
        return _passes.total(log_density, covariance, residuals, self.widths)

    def differentiable(self) -> "Rows":
        return replace(self, used=None)  # reverse mode needs a loop of known length

    def parts(self) -> Sequence["Rows"]:
        """Long padded rows with gaps are cut up, and the slowest parts come first."""
        d = self.values.shape[1]
        size = 2 ** int(math.log2(max(_VALUES_IN_A_PART / d, _PART_ROWS_PER_COLUMN * d)))
        are_separable = self.term is None and self.origins is None and self.mask is not None
        used = self.used if isinstance(self.used, np.ndarray | np.integer) else 0
        if not are_separable or used <= _FEWEST_PARTS * size:
            return [self]

        def part(start: int) -> Rows:
            values, weights, mask, design = jax.tree.map(
                lambda per_row: per_row[start : start + size],
                (self.values, self.weights, self.mask, self.design),
            )
            own = np.int32(min(used - start, size))
            return Rows(self.n, values, weights, mask, design, used=own, widths=self.widths)

        return [part(start) for start in reversed(range(0, used, size))]

    def in_order(self, per_observation: Array) -> Array:
        if self.origins is None:
            return per_observation
        return namespace(per_observation, self.origins).asarray(per_observation)[self.origins]
