"""Columns with their own spreads and one correlation parameter. A row costs O(d), gaps or not."""

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Float

from mvn_jax._runtime import control
from mvn_jax._runtime.modes import namespace, plain_rules
from mvn_jax._runtime.types import Array, pytree
from mvn_jax.covariance._base import Indices, Marginalizing, Mask, RowMap, Rows, Structure, Terms
from mvn_jax.covariance._dense import FromEntries
from mvn_jax.covariance._diagonal import reciprocal_and_log


@pytree
class Serial(Marginalizing, FromEntries):
    """Standard deviations, and correlations that follow from rho and the lag."""

    spread: Float[Array, "*batch d"]
    rho: Float[Array, "*batch"]

    ranks = (1, 0)

    def entries(self, kept: Indices) -> Array:
        spread, lags = self.spread[..., kept], np.abs(kept[:, None] - kept)
        return spread[..., :, None] * spread[..., None, :] * self.correlations(lags)

    def correlations(self, lags: np.ndarray) -> Array:
        raise NotImplementedError

    def diagonal(self) -> Array:
        return self.spread**2

    def in_unit(self, unit: Array) -> Structure:
        return type(self)(self.spread / unit, self.rho)

    def _standardized(self, residuals: Rows, mask: Mask | None) -> tuple[Array, Array, Array]:
        """The residuals in standard units, the log det of those units, and rho to broadcast."""
        scale, logs = reciprocal_and_log(self.spread)
        log_det = 2 * (logs if mask is None else mask * logs).sum(axis=-1)
        return residuals * scale, log_det, self.rho[..., None]

    @property
    def _scale(self) -> Array:
        """1 / spread, with slopes that do not overflow."""
        return reciprocal_and_log(self.spread)[0]


@pytree
class Equicorrelated(Serial):
    """Every pair of columns has the correlation rho.

    The average of k columns has the variance (1 + (k - 1) rho) / k, and each contrast 1 - rho.
    """

    def correlations(self, lags: np.ndarray) -> Array:
        return namespace(self).where(lags == 0, 1, self.rho[..., None, None])

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        xp, (z, log_det, _) = namespace(self, residuals), self._standardized(residuals, mask)
        count = self.width if mask is None else xp.maximum(mask.sum(axis=-1, dtype=z.dtype), 1)
        average = z.sum(axis=-1) / count
        contrasts = z - average[..., None] * (1 if mask is None else mask)
        along, across = 1 + (count - 1) * self.rho, 1 - self.rho
        log_det = log_det + xp.log(along) + (count - 1) * xp.log(across)
        log_det = log_det + 0 * xp.log(1 + (self.width - 1) * self.rho)  # NaN if S is invalid
        return log_det, count * average**2 / along + (contrasts**2).sum(axis=-1) / across

    def inverse_diagonal(self) -> Array:
        (along, across), d = self._eigenvalues(), self.width
        return (1 / along + (d - 1) / across) / d * self._scale**2

    def solve(self, rows: Rows) -> Rows:
        along, across = self._eigenvalues()
        return _rescale(self._scale, 1 / along, 1 / across, rows * self._scale)

    def times(self, rows: Rows) -> Rows:
        return _rescale(self.spread, *self._eigenvalues(), rows * self.spread)

    def conditional(self, residuals: Rows, mask: Mask) -> tuple[Array, Array]:
        """Every gap has the same regression on the sum of the observed cells."""
        z, rho = residuals / self.spread, self.rho[..., None]
        count = mask.sum(axis=-1, keepdims=True, dtype=z.dtype)
        along = 1 + (count - 1) * rho
        expected = rho * z.sum(axis=-1, keepdims=True) / along
        left = (1 - rho) * (1 + count * rho) / along
        return expected * self.spread, left * self.spread**2

    def root(self) -> RowMap:
        return Partial(_rescale, self.spread, *(value**0.5 for value in self._eigenvalues()))

    def _eigenvalues(self) -> tuple[Array, Array]:
        rho = self.rho[..., None]
        return 1 + (self.width - 1) * rho, 1 - rho


def _rescale(spread: Array, along: Array, across: Array, rows: Array) -> Array:
    average = rows.mean(axis=-1, keepdims=True)
    return spread * (along * average + across * (rows - average))


@pytree
class Autoregressive(Serial):
    """Columns i and j have the correlation rho^|i - j|: each depends only on the last one seen."""

    def correlations(self, lags: np.ndarray) -> Array:
        return _power(self.rho[..., None, None], lags.astype(np.int32))

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        xp, (z, log_det, rho) = namespace(self, residuals), self._standardized(residuals, mask)
        index = xp.arange(self.width, dtype=np.int32)
        if mask is None:
            slope, last = xp.where(index > 0, rho, 0), _shifted(z, 0)
        else:
            slope, last = _last_seen(rho, z, mask)
            slope = xp.where(mask, slope, 0)
        left = _unexplained(slope)
        log_det = log_det + xp.log(left).sum(axis=-1) + 0 * xp.log(1 - self.rho**2)
        return log_det, ((z - slope * last) ** 2 / left).sum(axis=-1)

    def inverse_diagonal(self) -> Array:
        rho, index = self.rho[..., None], np.arange(self.width)
        neighbours = (index > 0).astype(np.int8) + (index < self.width - 1)
        return (1 + (neighbours - 1) * rho**2) / (1 - rho**2) * self._scale**2

    def solve(self, rows: Rows) -> Rows:
        z, rho = rows * self._scale, self.rho[..., None]
        beside = _shifted(z, 0) + _shifted(z[..., ::-1], 0)[..., ::-1]
        return self.inverse_diagonal() * rows - rho / (1 - rho**2) * beside * self._scale

    def times(self, rows: Rows) -> Rows:
        z, rho = rows * self.spread, self.rho[..., None]
        forward, backward = _decayed_sums(rho, z), _decayed_sums(rho, z[..., ::-1])[..., ::-1]
        return self.spread * (forward + backward - z)

    def root(self) -> RowMap:
        return Partial(_recursion, self.spread, self.rho)

    def conditional(self, residuals: Rows, mask: Mask) -> tuple[Array, Array]:
        """A gap depends only on the nearest observed cell to each side."""
        z, rho = residuals / self.spread, self.rho[..., None]
        left, before = _last_seen(rho, z, mask)
        right, after = (part[..., ::-1] for part in _last_seen(rho, z[..., ::-1], mask[..., ::-1]))
        new_left, new_right = _unexplained(left), _unexplained(right)
        across = _unexplained(left * right)
        expected = (left * new_right * before + right * new_left * after) / across
        return expected * self.spread, new_left * new_right / across * self.spread**2


def _last_seen(rho: Array, z: Rows, mask: Mask) -> tuple[Array, Array]:
    """Each cell's correlation with the last observed one before it, or zero, and that one."""
    xp = namespace(rho, z, mask)
    index = xp.arange(z.shape[-1], dtype=np.int32)
    places = _shifted(xp.where(mask, index, -1), -1)
    if xp is np:
        places = np.maximum.accumulate(places, axis=-1)
    else:
        places = lax.cummax(xp.asarray(places), places.ndim - 1)
    values = xp.take_along_axis(z, xp.broadcast_to(xp.maximum(places, 0), z.shape), axis=-1)
    return xp.where(places >= 0, _power(rho, index - places), 0), values


def _unexplained(correlation: Array) -> Array:
    return (1 - correlation) * (1 + correlation)


def _power(base: Array, exponent: Array) -> Array:
    """For whole exponents. JAX's own derivative of it fails under strict dtype promotion."""
    return base**exponent if namespace(base, exponent) is np else _jax_power(base, exponent)


_jax_power = jax.custom_jvp(plain_rules(lambda base, exponent: base**exponent))


@_jax_power.defjvp
@plain_rules
def _power_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    base, exponent = primals
    slope = exponent * _jax_power(base, exponent - (exponent > 0))
    return _jax_power(base, exponent), slope * tangents[0]


def _shifted(rows: Array, first: int) -> Array:
    widths = [(0, 0)] * (rows.ndim - 1) + [(1, 0)]
    return namespace(rows).pad(rows[..., :-1], widths, constant_values=first)


def _recursion(spread: Array, rho: Array, noise: Array) -> Array:
    """x_j = rho x_(j-1) + sqrt(1 - rho^2) z_j."""
    xp, rho = namespace(spread, noise), rho[..., None]
    innovations = noise * xp.where(xp.arange(noise.shape[-1]) > 0, _unexplained(rho) ** 0.5, 1)
    return spread * _decayed_sums(rho, innovations)


def _decayed_sums(rho: Array, rows: Rows) -> Rows:
    """x_j = rho x_(j-1) + r_j, by doubling the reach of each pass."""
    xp, d = namespace(rho, rows), rows.shape[-1]

    def extend(turn: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (sums, slope), reach = state, 1 << turn
        earlier = xp.where(xp.arange(d) >= reach, xp.roll(sums, reach, -1), 0)
        return sums + slope * earlier, slope**2

    rows = xp.broadcast_to(rows, xp.broadcast_shapes(rows.shape, rho.shape))
    return control.counted_loop((d - 1).bit_length(), extend, (rows, rho))[0]
