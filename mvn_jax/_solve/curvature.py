"""The one check of curvature: eigenvalues of the Hessian, known only by its products."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mvn_jax._data.likelihood import Data
from mvn_jax._kernels import linalg
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import is_staging, is_traced, namespace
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
        """As `_is_below`, with room for their error. A trace would hold the gradient twice."""
        if is_staging() or is_traced(self.noise):
            return False
        length = math.sqrt(max(self.noise, _LEAST_NOISE) * math.sqrt(len(local.origin())))
        error = _DIFFERENCE_ERROR * length
        return error < _WORST_DIFFERENCE_ERROR and _is_below(
            lambda vector: self.change(length * vector) / -length, local, bound - error, most_steps
        )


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

    count = len(origin) if is_traced(local.information) else int(local.free.sum())
    work = 0 if data.is_reduced else count * data.values.size * data.values.shape[1]
    most = DENSE_PARAMETERS if enough is None else 2 * DENSE_PARAMETERS  # to count flat directions
    dense = count <= _ALWAYS_DENSE or (count <= most and work <= _DENSE_WORK)

    def spectrum() -> Spectrum:
        return (_all_eigenvalues if dense else _both_ends)(product, local, zero)

    if enough is None:
        return spectrum()
    bound, steps = Spectrum(-enough, -enough, origin, np.int32(0)), min(count, _MOST_LANCZOS_STEPS)
    if differences and differences.are_below(local, -enough, steps):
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
    places = np.arange(len(origin)) if is_traced(free) else np.flatnonzero(free)

    def column(place: Any) -> Array:
        unit = (np.arange(len(origin)) == place).astype(origin.dtype)
        return (product(unit) - unit * ~free)[places]

    columns = control.each(column, places)
    return (columns + columns.T) / 2, places


def _all_eigenvalues(product: Product, local: Local, zero: Scalar) -> Spectrum:
    matrix, places = dense_matrix(product, local)
    xp, finite = namespace(matrix), namespace(matrix).isfinite(matrix).all()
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
        return cls(vector / linalg.row_norms(vector), origin, origin[0], origin[0], np.int32(0))

    def next(self, product: Product) -> "_Lanczos":
        rest = product(self.vector) - self.coupling * self.previous
        diagonal = (rest * self.vector).sum()
        rest = rest - diagonal * self.vector
        coupling = linalg.row_norms(rest)
        vector = rest / namespace(rest).where(coupling > 0, coupling, 1)
        return _Lanczos(vector, self.vector, diagonal, coupling, self.steps + 1)


def _is_below(product: Product, local: Local, bound: Scalar, most_steps: int) -> Scalar:
    """Whether it is all but certain that every eigenvalue is below `bound`.

    The pivots of bound - T are positive as long as those of the tridiagonal T are. The product of
    coupling / pivot then bounds the start's share in any eigenvector at or above `bound`, and a
    random start has a share of about size^-1/2.
    """
    xp, information = namespace(local.params), flatten(local.information)
    units = xp.where(information > 0, information, 1) ** -0.5  # in which the eigenvalues cluster
    units, enough = units.astype(local.origin().dtype), _RISK / np.sqrt(len(units))

    def undecided(state: Any) -> Any:
        basis, pivot, share = state
        return (pivot > 0) & (share > enough) & (basis.steps < most_steps)

    def advance(state: Any) -> Any:
        last, pivot, share = state
        basis = last.next(lambda vector: units * product(units * vector))
        pivot = bound - basis.diagonal - last.coupling**2 / pivot
        return basis, pivot, share * basis.coupling / pivot

    one = units.dtype.type(1)
    _, pivot, share = control.repeat(undecided, advance, (_Lanczos.start(local), one, one))
    return (pivot > 0) & (share <= enough)


def _both_ends(product: Product, local: Local, zero: Scalar) -> Spectrum:
    """To 1e-7 of the spectrum's width, and the upper end to a tenth of itself."""
    xp, start = namespace(local.params), _Lanczos.start(local)
    blank = np.zeros(_MOST_LANCZOS_STEPS, local.origin().dtype)

    def ends(state: Any) -> Any:
        basis, diagonals, couplings, *_ = state
        values, vectors = linalg.tridiagonal_ends(diagonals, couplings, basis.steps)
        errors = basis.coupling * xp.abs(vectors[basis.steps - 1])
        allowed = 1e-7 * xp.abs(values).max() + zero / 10
        known = (errors.max() <= allowed) & (errors[1] <= xp.maximum(xp.abs(values[1]), zero) / 10)
        return basis, diagonals, couplings, values, vectors[:, 1], known | xp.isnan(values[1])

    def advance(state: Any) -> Any:
        last, diagonals, couplings, *found = state
        basis = last.next(product)
        diagonals = linalg.put(diagonals, last.steps, basis.diagonal)
        couplings = linalg.put(couplings, last.steps, basis.coupling)
        # With k distinct eigenvalues the k-th coupling is zero, and nothing after it is of use.
        due = (basis.steps % _CHECK_EVERY == 0) | ~(basis.coupling > WEAK)
        return control.when(due, ends, (basis, diagonals, couplings, *found))

    def unfinished(state: Any) -> Any:
        return ~state[-1] & (state[0].steps < _MOST_LANCZOS_STEPS)

    state = (start, blank.copy(), blank.copy(), blank[:2], blank, np.False_)
    end, _, _, (lowest, highest), weights, _ = control.repeat(unfinished, advance, state)

    # The basis is computed again rather than kept: it would be the largest array here.
    def add(state: Any) -> Any:
        basis, direction = state
        return basis.next(product), direction + weights[basis.steps] * basis.vector

    wanted = xp.where(highest >= -zero, end.steps, 0)
    _, direction = control.repeat(lambda s: s[0].steps < wanted, add, (start, local.origin()))
    return Spectrum(lowest, highest, direction, (xp.abs(highest) <= zero).astype(np.int32))
