"""The Kullback-Leibler divergence between two Gaussians of one mean, with covariances S and T.

Twice that is tr(T^-1 S) - d - log det(T^-1 S). Near S = T its terms are of the order of d, and
their sum is of second order in the difference, so it would be lost in their rounding. The formulas
here add up terms that are small themselves.
"""

import jax
from jaxtyping import Float

from mvn_jax._kernels import linalg
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.types import Array
from mvn_jax.covariance._base import Structure, check_dense_size, with_batch_axis
from mvn_jax.covariance._dense import Dense
from mvn_jax.covariance._diagonal import Diagonal, reciprocal_and_log
from mvn_jax.covariance._kronecker import Kronecker
from mvn_jax.covariance._low_rank import LowRank
from mvn_jax.covariance._scores import Explainer, Pivoted

Batch = Float[Array, "*batch"]
Matrices = Float[Array, "*batch d d"]

_CHEAP_COLUMNS = 256  # up to so many, any structure may as well be written out
_SERIES_RANGE, _SERIES_TERMS = 0.1, 11  # the next term is below the rounding of float64


def twice_divergence(ours: Structure, theirs: Structure) -> Batch:
    """2 KL(ours || theirs), by the cheapest formula that the pair allows."""
    match ours, theirs:
        case Diagonal(), Diagonal():
            return _of_variances(ours.variances, theirs.variances).sum(axis=-1)
        case Kronecker(), Kronecker() if ours.left.shape[-1] == theirs.left.shape[-1]:
            return _of_products(ours, theirs)
        case Diagonal() | LowRank(), Diagonal() | LowRank():
            return _of_low_ranks(*_with_one_rank(ours, theirs))
        case Diagonal() | LowRank(), _ if _is_too_wide_to_form(theirs):
            return _by_trace(_with_one_rank(ours, ours)[0], theirs)
        case Diagonal(), _:
            return _of_diagonal(ours, theirs)
    if _is_too_wide_to_form(ours) and _is_too_wide_to_form(theirs):
        check_dense_size(ours.width, "the divergence between these two structures")
    return _of_roots(ours.scale_tril(), theirs.scale_tril())


def _is_too_wide_to_form(covariance: Structure) -> bool:
    held = max(leaf.size for leaf in jax.tree.leaves(covariance))
    return covariance.width > _CHEAP_COLUMNS and held < covariance.width**2


def _excess(logs: Array) -> Array:
    """x - 1 - log x, from log x. It is twice the divergence between variances in the ratio x."""
    xp = namespace(logs)
    is_near = xp.abs(logs) < _SERIES_RANGE
    small, series = xp.where(is_near, logs, 0), 1
    for power in range(_SERIES_TERMS, 2, -1):
        series = 1 + series * small / power
    return xp.where(is_near, series * small * small / 2, xp.expm1(logs) - logs)


def _log_ratio(ours: Array, theirs: Array) -> Array:
    """log(ours / theirs), to a relative error of rounding even where it is nearly zero."""
    xp, unit = namespace(ours, theirs), 1 / constant(theirs)
    is_near = xp.abs(ours - theirs) < theirs / 2
    change = xp.where(is_near, (ours - theirs) * unit, 0) / (theirs * unit)
    return xp.where(is_near, xp.log1p(change), xp.log(ours) - xp.log(theirs))


def _of_variances(ours: Array, theirs: Array) -> Array:
    """`_excess` of their ratio, at the price of one logarithm, as a large batch may ask for it."""
    xp, (precisions, their_logs) = namespace(ours, theirs), reciprocal_and_log(theirs)
    change = (ours - theirs) * precisions
    plain = change - (xp.log(ours) - their_logs)
    is_near = xp.abs(change) < _SERIES_RANGE
    # log(1 + x) is 2 (u + u^3 / 3 + ...) for u = x / (2 + x), and x - 2 u is x u.
    small = constant(xp.where(is_near, change, 0))
    u, tail = small / (2 + small), 0
    for power in range(_SERIES_TERMS + 2, 1, -2):
        tail = (tail + 1 / power) * u * u
    near = u * (small - 2 * tail) + (plain - constant(plain))  # the plain slopes are good enough
    return xp.where(is_near, near, plain)


def _of_roots(ours: Matrices, theirs: Matrices) -> Batch:
    logs, shear = _stretch(ours, theirs)
    return _excess(logs).sum(axis=-1) + shear


def _stretch(ours: Matrices, theirs: Matrices) -> tuple[Array, Batch]:
    """Of theirs^-1 ours: the logarithms of its squared diagonal, and its other squares' sum."""
    xp = namespace(ours, theirs)
    logs = 2 * _log_ratio(linalg.diagonal(ours), linalg.diagonal(theirs))
    below = xp.tril(linalg.invert_lower(theirs) @ (ours - theirs), -1)
    return logs, linalg.squared_norms(below).sum(axis=-1)


def _of_diagonal(ours: Diagonal, theirs: Structure) -> Batch:
    """By way of the diagonal covariance nearest to theirs, which a batch of ours can share."""
    nearest = Diagonal(1 / theirs.inverse_diagonal())
    return twice_divergence(ours, nearest) + _of_roots(nearest.scale_tril(), theirs.scale_tril())


def _of_products(ours: Kronecker, theirs: Kronecker) -> Batch:
    """Only the product of the two factors' scales counts, so they are taken out first."""

    def scale_and_shape(own: Matrices, other: Matrices) -> tuple[Batch, Batch]:
        """The mean logarithm of the eigenvalues, and the divergence per column without it."""
        logs, shear = _stretch(Dense(own).scale_tril(), Dense(other).scale_tril())
        scale = logs.mean(axis=-1)
        shape = _excess(logs - scale[..., None]).sum(axis=-1) + shear * xp.exp(-scale)
        return scale, shape / logs.shape[-1]

    xp = namespace(ours, theirs)
    left_scale, left = scale_and_shape(ours.left, theirs.left)
    right_scale, right = scale_and_shape(ours.right, theirs.right)
    scale = left_scale + right_scale
    return ours.width * (_excess(scale) + xp.exp(scale) * (left + right + left * right))


def _by_trace(ours: LowRank, theirs: Structure) -> Batch:
    """The plain formula, for wide structures of different kinds, which are seldom near."""
    trace = (ours.variances * theirs.inverse_diagonal()).sum(axis=-1)
    trace = trace + theirs.map_batch(with_batch_axis).distances(ours.factor.mT).sum(axis=-1)
    return _not_negative(trace - ours.width + theirs.log_det() - ours.log_det())


def _of_low_ranks(ours: LowRank, theirs: LowRank) -> Batch:
    """tr(T^-1 (S - T)) less the change in log det, both from the change in the parameters."""
    xp = namespace(ours, theirs)
    ours, theirs = jax.tree.map(_rounded, (ours, theirs))
    pivoted = theirs.pivoted()
    explainer = pivoted.explainer(None)
    of_noise = ((ours.variances - theirs.variances) * explainer.inverse_diagonal()).sum(axis=-1)
    of_factors = explainer.trace_between(ours.factor - theirs.factor, ours.factor + theirs.factor)
    trace = of_noise + of_factors
    plain = trace - (ours.log_det() - explainer.log_determinant)
    is_near, change = _small_log_det_change(*constant((ours, theirs, pivoted, explainer)))
    value = constant(xp.where(is_near, trace - change, plain))
    return _not_negative(value + (plain - constant(plain)))  # the plain slopes are good enough


def _rounded(array: Array) -> Array:
    """The same numbers, behind a choice that the compiler cannot fuse a product through.

    It might else leave the caller's last product unrounded in one of two terms that cancel.
    """
    xp = namespace(array)
    return xp.where(xp.isfinite(array), array, xp.nan)


def _small_log_det_change(
    ours: LowRank, theirs: LowRank, pivoted: Pivoted, explainer: Explainer
) -> tuple[Array, Batch]:
    """Whether the two are near enough for this, and log det S - log det T.

    A log det has three parts: that of the noise outside the pivots, that of what those columns tell
    about the factors, and that of the pivots given those. Each is compared with its counterpart.
    `pivoted` and `explainer` are of theirs.
    """
    xp, is_pivot = namespace(ours, theirs), pivoted.precisions == 0
    has_noise = is_pivot | (ours.variances > 0)
    own = xp.where(is_pivot | ~has_noise, 1, ours.variances)
    logs = _log_ratio(own, xp.where(is_pivot, 1, theirs.variances))
    step = (ours.factor - theirs.factor) @ pivoted.axes @ explainer.whitener.mT

    units = xp.sqrt(pivoted.precisions)[..., None]
    loadings = units * (pivoted.factor @ explainer.whitener.mT)
    by_noise = xp.expm1(-logs / 2)[..., None]
    in_loadings = units * step * (1 + by_noise) + loadings * by_noise
    in_information = _change_of_square(loadings.mT, in_loadings.mT)
    is_small, in_information = _if_small(in_information)

    of_columns = explainer.pivot_whitener @ explainer.selector()
    loadings, in_loadings = explainer.pivot_whitener @ explainer.loadings, of_columns @ step
    identity = xp.eye(in_information.shape[-1], dtype=step.dtype)
    whitener = linalg.invert_lower(linalg.cholesky(identity + in_information))
    moved = loadings + in_loadings
    in_pivots = (
        _change_of_square(loadings, in_loadings)
        - moved @ whitener.mT @ whitener @ in_information @ moved.mT
        + (of_columns * (ours.variances - theirs.variances)[..., None, :]) @ of_columns.mT
    )
    is_small_too, in_pivots = _if_small(in_pivots)

    change = logs.sum(axis=-1) + _log_det_1p(in_information) + _log_det_1p(in_pivots)
    return is_small & is_small_too & has_noise.all(axis=-1), change


def _change_of_square(matrix: Array, step: Array) -> Array:
    """The change in M M^T."""
    half = step @ (matrix + step / 2).mT
    return half + half.mT


def _if_small(change: Matrices) -> tuple[Array, Matrices]:
    """Whether I + change is safely positive definite, and the change, or else zeros."""
    xp = namespace(change)
    is_small = xp.abs(change).sum(axis=-1).max(axis=-1) < 0.5
    return is_small, xp.where(is_small[..., None, None], change, 0)


def _log_det_1p(change: Matrices) -> Batch:
    """log det(I + change), with the digits that adding I rounds away."""
    identity = namespace(change).eye(change.shape[-1], dtype=change.dtype)
    second_order = _of_roots(linalg.cholesky(identity + change), identity)
    return linalg.diagonal(change).sum(axis=-1) - second_order


def _with_one_rank(*pair: Diagonal | LowRank) -> list[LowRank]:
    """Both as `LowRank`, with as many factors of zero as that takes."""
    factors = [
        each.factor if isinstance(each, LowRank) else 0 * each.variances[..., None] for each in pair
    ]
    rank = max(factor.shape[-1] for factor in factors)

    def padded(factor: Array) -> Array:
        widths = [(0, 0)] * (factor.ndim - 1) + [(0, rank - factor.shape[-1])]
        return namespace(factor).pad(factor, widths)

    return [LowRank(padded(f), each.variances) for f, each in zip(factors, pair, strict=True)]


def _not_negative(value: Batch) -> Batch:
    return value - constant(namespace(value).minimum(value, 0))
