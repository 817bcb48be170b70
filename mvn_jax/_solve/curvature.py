"""The one check of curvature: eigenvalues of the Hessian, known only by its products."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mvn_jax._data.likelihood import Data
from mvn_jax._kernels import linalg
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.programs import program
from mvn_jax._runtime.types import Array, Scalar
from mvn_jax._solve.local import Flat, Local, flatten

Product = Callable[[Flat], Flat]

WEAK = 1e-4  # with less curvature than this, a gradient of 1e-10 leaves an error above 1e-6
DENSE_PARAMETERS = 1000
_DENSE_WORK = 3e9  # parameters x rows x d^2, where each product is a pass over the rows
_FEW_PARAMETERS = 8  # the whole matrix takes no more products than Lanczos does for a bound
_ALWAYS_DENSE = 40  # or than it does for both ends
_MOST_LANCZOS_STEPS = 600
_CHECK_EVERY = 8  # Lanczos steps
_RISK = 1e-4  # of missing an eigenvalue, for a random start
# A difference over a step of sqrt(noise) is off by about that step, times the third derivative.
_DIFFERENCE_ERROR = 100
_WORST_DIFFERENCE_ERROR = 0.03  # which rules out float32
_LEAST_NOISE = 1e-12  # in case a model's own function is coarser than it seems


class Spectrum(NamedTuple):
    """Of the Hessian of the log-likelihood per row, in local coordinates."""

    lowest: Scalar
    highest: Scalar
    direction: Flat  # along which it is highest
    zeros: Scalar  # how many eigenvalues count as zero; at most 1 if they are not all known
    eigenvalues: Float[Array, " parameters"] | None = None


@program
def derivatives(local: Local, data: Data, direction: Flat) -> tuple[Scalar, Flat, Flat]:
    """The loss, its gradient, and the log-likelihood's Hessian times `direction`."""
    loss = jax.value_and_grad(lambda step: local.loss(step, data))
    origin, direction = control.varying_like((local.here(data), direction), ())
    (value, gradient), (_, product) = jax.jvp(loss, (origin,), (direction,))
    return value, gradient, -product


def flatness(gradient_norm: Scalar, noise: Scalar) -> Scalar:
    """An eigenvalue within this of zero counts as zero.

    Along a curved ridge the eigenvalue is a multiple of the gradient, which never quite vanishes.
    The power leaves room for a multiple of 10 in float32, and of 1,000 in float64.
    """
    return (gradient_norm + noise) ** 0.75


class Differences(NamedTuple):
    """Products as differences of the gradient: rough, but they take half the time of autodiff's.

    And a program for the gradient exists already, so the usual eager fit compiles no other.
    """

    change: Product  # of the loss's gradient with a step
    noise: Scalar  # of a gradient

    def are_below(self, local: Local, bound: Scalar, most_steps: int) -> bool:
        """As `_is_below`, with room for their error. It is for eager calls."""
        length = math.sqrt(max(self.noise, _LEAST_NOISE) * math.sqrt(len(local.origin())))
        error = _DIFFERENCE_ERROR * length

        def product(vector: Flat) -> Flat:
            return self.change(length * vector) / -length

        is_usable = error < _WORST_DIFFERENCE_ERROR
        return is_usable and _is_below(product, local, bound - error, most_steps)


def curvature(
    local: Local,
    data: Data,
    zero: Scalar,
    enough: Scalar | None = None,
    differences: Differences | None = None,
) -> Spectrum:
    """The spectrum. If it is `enough` to know that it lies below minus that, it may say only so."""
    origin = local.origin()

    def product(direction: Flat) -> Flat:
        return derivatives(local, data, direction)[2]

    count = len(control.places(local.free))
    work = 0 if data.is_reduced else count * data.values.size * data.values.shape[1]
    most = DENSE_PARAMETERS if enough is None else 2 * DENSE_PARAMETERS  # to count flat directions
    dense = count <= _ALWAYS_DENSE or (count <= most and work <= _DENSE_WORK)

    def spectrum() -> Spectrum:
        return (_all_eigenvalues if dense else _both_ends)(product, local, zero)

    if enough is None:
        return spectrum()
    bound = Spectrum(-enough, -enough, origin, zeros=np.int32(0))
    steps = min(count, _MOST_LANCZOS_STEPS)
    if differences and control.shortcut(lambda: differences.are_below(local, -enough, steps)):
        return bound
    if count <= _FEW_PARAMETERS:
        return spectrum()._replace(eigenvalues=None)
    doubt = ~_is_below(product, local, -enough, steps)
    return control.when(doubt, lambda _: spectrum()._replace(eigenvalues=None), bound)


def dense_matrix(product: Product, local: Local) -> tuple[Float[Array, "p p"], np.ndarray]:
    """The symmetric matrix of `product`, and which entries of a step it is for.

    Those are the parameters. If it is not yet known which are, the others get -1 on the diagonal.
    """
    free, origin = local.free, local.origin()
    places = control.places(free)

    def column(place: Scalar) -> Array:
        unit = (np.arange(len(origin)) == place).astype(origin.dtype)
        return (product(unit) - unit * ~free)[places]

    columns = control.each(column, places)
    return (columns + columns.T) / 2, places


def _all_eigenvalues(product: Product, local: Local, zero: Scalar) -> Spectrum:
    matrix, places = dense_matrix(product, local)
    xp = namespace(matrix)
    finite = xp.isfinite(matrix).all()
    values, vectors = linalg.eigh(xp.where(finite, matrix, 0))
    values = xp.where(finite, values, np.nan)
    # A mixture of the eigenvectors that share the top eigenvalue involves all their parameters.
    shares = np.random.default_rng(0).uniform(1, 2, len(places)).astype(values.dtype)
    mixture = vectors @ (shares * (values >= values[-1] - zero))
    direction = linalg.put(local.origin(), places, mixture / linalg.row_norms(mixture))
    zeros = (xp.abs(values) <= zero).sum(dtype=np.int32)
    return Spectrum(values[0], values[-1], direction, zeros, values)


class _Lanczos(NamedTuple):
    """An orthonormal basis in which the matrix is tridiagonal, one vector at a time.

    Lost orthogonality only repeats eigenvalues that have converged, so it is not repaired.
    """

    vector: Flat
    previous: Flat
    diagonal: Scalar  # the entry of `previous`
    coupling: Scalar  # between the two
    steps: Scalar

    @classmethod
    def start(cls, local: Local) -> "_Lanczos":
        origin = local.origin()
        vector = local.free * np.random.default_rng(0).standard_normal(len(origin), origin.dtype)
        zero = origin[0]
        return cls(vector / linalg.row_norms(vector), origin, zero, zero, steps=np.int32(0))

    def next(self, product: Product) -> "_Lanczos":
        rest = product(self.vector) - self.coupling * self.previous
        diagonal = (rest * self.vector).sum()
        rest = rest - diagonal * self.vector
        coupling = linalg.row_norms(rest)
        vector = rest / namespace(rest).where(coupling > 0, coupling, 1)
        return _Lanczos(vector, self.vector, diagonal, coupling, self.steps + 1)


class _Elimination(NamedTuple):
    basis: _Lanczos
    pivot: Scalar
    share: Scalar


def _is_below(product: Product, local: Local, bound: Scalar, most_steps: int) -> Scalar:
    """Whether it is all but certain that every eigenvalue is below `bound`.

    The pivots of bound - T are positive as long as those of the tridiagonal T are. The product of
    coupling / pivot then bounds the start's share in any eigenvector at or above `bound`, and a
    random start has a share of about size^-1/2.
    """
    xp, information = namespace(local.params), flatten(local.information)
    units = xp.where(information > 0, information, 1) ** -0.5  # in which the eigenvalues cluster
    units, enough = units.astype(local.origin().dtype), _RISK / np.sqrt(len(units))

    def is_undecided(last: _Elimination) -> Scalar:
        return (last.pivot > 0) & (last.share > enough) & (last.basis.steps < most_steps)

    def advance(last: _Elimination) -> _Elimination:
        basis = last.basis.next(lambda vector: units * product(units * vector))
        pivot = bound - basis.diagonal - last.basis.coupling**2 / last.pivot
        return _Elimination(basis, pivot, last.share * basis.coupling / pivot)

    one = units.dtype.type(1)
    end = control.repeat(is_undecided, advance, _Elimination(_Lanczos.start(local), one, one))
    return (end.pivot > 0) & (end.share <= enough)


class _Tridiagonal(NamedTuple):
    """The matrix in a Lanczos basis so far, and what was last found of its two ends."""

    basis: _Lanczos
    diagonals: Float[Array, " steps"]
    couplings: Float[Array, " steps"]
    ends: Float[Array, " 2"]  # the lowest eigenvalue, and the highest
    weights: Float[Array, " steps"]  # of the basis, in the eigenvector of the highest
    is_known: Scalar


def _both_ends(product: Product, local: Local, zero: Scalar) -> Spectrum:
    """To 1e-7 of the spectrum's width, and the upper end to a tenth of itself."""
    xp, start = namespace(local.params), _Lanczos.start(local)
    blank = np.zeros(_MOST_LANCZOS_STEPS, local.origin().dtype)

    def with_ends(matrix: _Tridiagonal) -> _Tridiagonal:
        basis = matrix.basis
        ends, vectors = linalg.tridiagonal_ends(matrix.diagonals, matrix.couplings, basis.steps)
        errors, highest = basis.coupling * xp.abs(vectors[basis.steps - 1]), ends[1]
        are_both_near = errors.max() <= 1e-7 * xp.abs(ends).max() + zero / 10
        has_its_sign = errors[1] <= xp.maximum(xp.abs(highest), zero) / 10
        is_known = (are_both_near & has_its_sign) | xp.isnan(highest)
        return matrix._replace(ends=ends, weights=vectors[:, 1], is_known=is_known)

    def advance(last: _Tridiagonal) -> _Tridiagonal:
        basis, place = last.basis.next(product), last.basis.steps
        matrix = last._replace(
            basis=basis,
            diagonals=linalg.put(last.diagonals, place, basis.diagonal),
            couplings=linalg.put(last.couplings, place, basis.coupling),
        )
        # With k distinct eigenvalues the k-th coupling is zero, and nothing after it is of use.
        is_due = (basis.steps % _CHECK_EVERY == 0) | ~(basis.coupling > WEAK)
        return control.when(is_due, with_ends, matrix)

    def is_unfinished(last: _Tridiagonal) -> Scalar:
        return ~last.is_known & (last.basis.steps < _MOST_LANCZOS_STEPS)

    empty = _Tridiagonal(start, blank.copy(), blank.copy(), blank[:2], blank, np.False_)
    matrix = control.repeat(is_unfinished, advance, empty)
    lowest, highest = matrix.ends
    # Only a direction that does not lead down is of any use.
    steps = xp.where(highest >= -zero, matrix.basis.steps, 0)
    direction = _combination(product, start, matrix.weights, steps)
    return Spectrum(lowest, highest, direction, (xp.abs(highest) <= zero).astype(np.int32))


def _combination(product: Product, start: _Lanczos, weights: Array, steps: Scalar) -> Flat:
    """Of so many vectors of the basis. They are computed again, as they would take much memory."""

    def goes_on(state: tuple[_Lanczos, Flat]) -> Scalar:
        basis, _ = state
        return basis.steps < steps

    def add(state: tuple[_Lanczos, Flat]) -> tuple[_Lanczos, Flat]:
        basis, total = state
        return basis.next(product), total + weights[basis.steps] * basis.vector

    _, total = control.repeat(goes_on, add, (start, start.previous))
    return total
