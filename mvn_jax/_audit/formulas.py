"""The textbook formulas of `reference.py`, checked against autodiff and against the fast path."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax import reference
from mvn_jax._density import log_likelihood
from mvn_jax._kernels import linalg, rounding
from mvn_jax._results import Check
from mvn_jax._runtime.programs import program
from mvn_jax._runtime.types import Array, Matrix, PyTree, Vector
from mvn_jax._solve.problem import Problem
from mvn_jax.models._built_in import BuiltIn

_EXACT = 1e-10  # relative, for formulas at well-conditioned points
_CLEARLY_DIFFERENT = 1e-3
_POINTS, _COLUMNS = 3, 5  # random ones, at which the formulas are checked
_TEXTBOOK_COLUMNS = 12
_WELL_CONDITIONED = 100  # as an amplification

_FORMULAS = (
    "d(a'Ba)/da = (B + B')a",
    "d(log det A)/dA = inv(A)'",
    "d(a' inv(B) a)/dB = -(inv(B) a a' inv(B))'",
    "autodiff equals the analytic gradient in the mean",
    "autodiff equals the analytic gradient in the covariance",
    "the form with S for inv(S) is not the gradient",
    "the fast likelihood has the literal value and gradients",
)


def formula_checks() -> Iterator[Check]:
    errors = [
        [_relative_error(*sides) for sides in _formula_sides(*point)] for point in _random_points()
    ]
    for claim, error in zip(_FORMULAS, np.transpose(errors), strict=True):
        if claim.endswith("is not the gradient"):
            differs = bool(error.min() > _CLEARLY_DIFFERENT)
            yield Check(claim, differs, f"differs by {error.min():.1e}")
        else:
            yield at_most(claim, error.max(), _EXACT)


def _random_points() -> Iterator[tuple[Array, Vector, Matrix, Matrix]]:
    """Rows, a mean, a covariance, and a matrix that is not symmetric."""
    normal, d = np.random.default_rng(0).standard_normal, _COLUMNS
    for _ in range(_POINTS):
        root = normal((d, 2 * d)) / np.sqrt(d)
        cov, matrix = root @ root.T + 2 * np.eye(d), normal((d, d)) / np.sqrt(d) + 4 * np.eye(d)
        yield normal((4 * d + 3, d)), normal(d), cov, matrix


def _relative_error(found: PyTree, wanted: PyTree) -> float:
    def flat(tree: PyTree) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])

    return np.abs(flat(found) - flat(wanted)).max() / np.abs(flat(wanted)).max()


@program
def _formula_sides(
    rows: PyTree, mean: PyTree, cov: PyTree, matrix: PyTree
) -> list[tuple[PyTree, PyTree]]:
    """Both sides of each of `_FORMULAS`."""
    literal = jax.value_and_grad(reference.log_likelihood, argnums=(1, 2))(rows, mean, cov)
    fast = jax.value_and_grad(log_likelihood, argnums=(1, 2))(rows, mean, cov)
    _, (in_mean, in_cov) = literal
    inverse_form = jax.grad(lambda b: mean @ jnp.linalg.inv(b) @ mean)(matrix)
    return [
        (jax.grad(lambda a: a @ matrix @ a)(mean), reference.quadratic_form_gradient(mean, matrix)),
        (jax.grad(reference.log_det)(matrix), reference.log_det_gradient(matrix)),
        (inverse_form, reference.inverse_quadratic_form_gradient(mean, matrix)),
        (in_mean, reference.mean_gradient(rows, mean, cov)),
        (in_cov, reference.cov_gradient(rows, mean, cov)),
        (cov @ (rows - mean).sum(axis=0), in_mean),
        (fast, literal),
    ]


def textbook_hessian(problem: Problem) -> Check:
    """For a problem that has a closed form."""
    assert isinstance(problem.model, BuiltIn)
    claim = "it is so in the mean and the entries of S too"
    mean, scale_tril = problem.point
    if len(mean) > _TEXTBOOK_COLUMNS:
        return Check(claim, None, f"only checked up to {_TEXTBOOK_COLUMNS} columns")
    # The eigenvalues keep their signs in other variables, in which rounding does not hide them.
    spread = linalg.row_norms(scale_tril)
    is_well_conditioned = rounding.amplification(scale_tril, spread) < _WELL_CONDITIONED
    frame = np.diag(spread) if is_well_conditioned else scale_tril
    # With a term, the objective is the likelihood of other moments, up to positive factors.
    root = problem.model.closed_root(problem.data.values[1:].T, problem.data.n)
    centre, reach = problem.data.values[0] - mean, np.sqrt(len(mean)) * root.T
    rows = linalg.whiten(frame, centre + np.concatenate([reach, -reach]))  # with the data's moments
    cov = linalg.times_transpose(linalg.solve_lower(frame, scale_tril))
    values = linalg.eigh(_hessian_in_entries(rows, cov))[0]
    return Check(
        claim,
        bool(values[-1] < 0),
        f"eigenvalues {values[0]:.3g} to {values[-1]:.3g}, standardized",
    )


@program
def _hessian_in_entries(rows: PyTree, cov: PyTree) -> Array:
    d = len(cov)
    lower = np.tril_indices(d)
    place = np.zeros((d, d), int)
    place[lower] = place.T[lower] = d + np.arange(len(lower[0]))

    def per_row(entries: jax.Array) -> jax.Array:
        return reference.log_likelihood(rows, entries[:d], entries[place]) / len(rows)

    return jax.hessian(per_row)(jnp.concatenate([jnp.zeros(d), cov[lower]]))


def at_most(claim: str, value: float, limit: float) -> Check:
    return Check(claim, bool(value <= limit), f"{value:.1e} (limit {limit:.0e})")
