"""The claims that `mvn-jax verify` tests, each against something that shares no code with it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mvn_jax as mvn
from mvn_jax import reference
from mvn_jax._core.incomplete import Rows
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.patterns import arrange, stand_in_rows
from mvn_jax._data.sources import Chunk, weights_of
from mvn_jax._display import tables
from mvn_jax._kernels import rounding
from mvn_jax._kernels.linalg import row_norms, solve_lower
from mvn_jax._results import Fit, Report

_EXACT = 1e-10  # relative, for formulas at well-conditioned points
_POINTS = 3
_MOST_COLUMNS = 32  # of the random points
_TEXTBOOK_COLUMNS = 12
_INCOMPLETE_ROWS = 200


class Check(NamedTuple):
    claim: str
    passed: bool | None  # None where it does not apply
    evidence: str


def all_checks(dataset: Dataset, fit: Fit, report: Report) -> list[Check]:
    """Needs x64."""
    return [*_formula_checks(min(dataset.width, _MOST_COLUMNS)), *_fit_checks(dataset, fit, report)]


def _formula_checks(d: int) -> Iterator[Check]:
    random = np.random.default_rng(0)
    roots = random.standard_normal((_POINTS, d, 2 * d)) / np.sqrt(d)
    rows, means = (
        random.standard_normal((_POINTS, 4 * d + 3, d)),
        random.standard_normal((_POINTS, d)),
    )
    covs = roots @ roots.mT + 2 * np.eye(d)
    matrices = random.standard_normal((_POINTS, d, d)) / np.sqrt(d) + 4 * np.eye(d)  # not symmetric
    points = zip(rows, means, covs, matrices, strict=True)
    errors = np.array([_formula_errors(*point) for point in points]).T
    for claim, error in zip(_FORMULAS, errors, strict=True):
        if claim.endswith("is not the gradient"):
            yield Check(claim, bool(error.min() > 1e-3), f"differs by {error.min():.1e}")
        else:
            yield _at_most(claim, error.max(), _EXACT)


_FORMULAS = (
    "d(a'Ba)/da = (B + B')a",
    "d(log det A)/dA = inv(A)'",
    "d(a' inv(B) a)/dB = -(inv(B) a a' inv(B))'",
    "autodiff equals the analytic gradient in the mean",
    "autodiff equals the analytic gradient in the covariance",
    "the form with S for inv(S) is not the gradient",
    "the fast likelihood has the literal value and gradients",
)


@jax.jit
def _formula_errors(
    rows: jax.Array, mean: jax.Array, cov: jax.Array, matrix: jax.Array
) -> list[jax.Array]:
    """Relative differences, in the order of `_FORMULAS`."""

    def with_gradients(log_likelihood: Callable[..., jax.Array]) -> Any:
        return jax.value_and_grad(log_likelihood, argnums=(1, 2))(rows, mean, cov)

    def differ(found: jax.Array, expected: jax.Array) -> jax.Array:
        return jnp.abs(found - expected).max() / jnp.abs(expected).max()

    literal, fast = with_gradients(reference.log_likelihood), with_gradients(mvn.log_likelihood)
    in_mean, in_cov = literal[1]
    inverse_form = jax.grad(lambda b: mean @ jnp.linalg.inv(b) @ mean)(matrix)
    return [
        differ(
            jax.grad(lambda a: a @ matrix @ a)(mean),
            reference.quadratic_form_gradient(mean, matrix),
        ),
        differ(jax.grad(reference.log_det)(matrix), reference.log_det_gradient(matrix)),
        differ(inverse_form, reference.inverse_quadratic_form_gradient(mean, matrix)),
        differ(in_mean, reference.mean_gradient(rows, mean, cov)),
        differ(in_cov, reference.cov_gradient(rows, mean, cov)),
        differ(cov @ (rows - mean).sum(axis=0), in_mean),
        jnp.array(jax.tree.leaves(jax.tree.map(differ, fast, literal))).max(),
    ]


def _fit_checks(dataset: Dataset, fit: Fit, report: Report) -> Iterator[Check]:
    tolerance, complete = report.tolerance, report.gap is not None
    yield Check(
        "the optimizer converges", bool(fit.converged), f"{fit.status} after {fit.steps} steps"
    )
    if report.closed_form_distance is not None:
        yield _at_most("it lands on the closed form", report.closed_form_distance, 2 * tolerance)
    if complete:
        claim, run = "so does an independent run on the literal formula", report.literal
        if run is None:
            singular = "in the evenly spaced rows that it takes, a column is constant or collinear"
            yield Check(claim, None, singular if dataset.sample else "a summary has no rows")
        else:
            landed = run.status == mvn.Status.CONVERGED and run.distance <= 4 * tolerance
            yield Check(claim, landed, tables.literal_text(run))
    elif dataset.sample is not None:
        yield _observed_likelihood(dataset.sample, fit)
    yield _at_most("the gradient vanishes there", report.gradient_norm, tolerance)
    yield Check(
        "the Hessian is negative definite",
        report.hessian_max < 0 and report.verdict != mvn.Verdict.FLAT,
        f"eigenvalues {report.hessian_min:.6g} to {report.hessian_max:.6g}",
    )
    if report.gap is not None:
        yield _textbook_hessian(dataset, fit)
        limit = float(fit.n) * fit.n_parameters * tolerance**2
        yield _at_most("the gap to the global maximum, n KL, is zero", report.gap, limit)


def _textbook_hessian(dataset: Dataset, fit: Fit) -> Check:
    claim, d, sample = (
        "it is so in the mean and the entries of S too",
        dataset.width,
        dataset.sample,
    )
    if d > _TEXTBOOK_COLUMNS:
        return Check(claim, None, f"only checked up to {_TEXTBOOK_COLUMNS} columns")
    # The signs of the eigenvalues survive a change of variables, which keeps rounding from
    # hiding them.
    spread = row_norms(fit.scale_tril)
    frame = (
        np.diag(spread) if rounding.amplification(fit.scale_tril, spread) < 100 else fit.scale_tril
    )
    root = solve_lower(frame, fit.scale_tril)
    if sample is None or len(sample.values) < dataset.used_rows:
        assert dataset.summary is not None
        sample = stand_in_rows(dataset.summary, np.ones(d, bool))
    rows, weights = solve_lower(frame, (sample.values - fit.mean).T).T, weights_of(sample)
    lower = np.tril_indices(d)

    def per_row(params: jax.Array, rows: jax.Array, weights: jax.Array) -> jax.Array:
        half = jnp.zeros((d, d)).at[lower].set(params[d:])
        return reference.log_likelihood(rows, params[:d], half + jnp.tril(half, -1).T, weights)

    params = np.concatenate([np.zeros(d), (root @ root.T)[lower]])
    values = np.linalg.eigvalsh(
        jax.jit(jax.hessian(per_row))(params, rows, weights / weights.sum())
    )
    return Check(
        claim,
        bool(values[-1] < 0),
        f"eigenvalues {values[0]:.3g} to {values[-1]:.3g}, standardized",
    )


def _observed_likelihood(sample: Chunk, fit: Fit) -> Check:
    """Compare the fit's own route with a literal density for each row, in NumPy."""
    rows = sample.values[:: 1 + len(sample.values) // _INCOMPLETE_ROWS]
    spread = row_norms(fit.scale_tril)
    literal = 0.0
    for row in (rows - fit.mean) / spread:
        seen = ~np.isnan(row)
        corr = fit.corr[np.ix_(seen, seen)]
        quadratic_form = row[seen] @ np.linalg.solve(corr, row[seen])
        literal -= (np.linalg.slogdet(2 * np.pi * corr)[1] + quadratic_form) / 2 + np.log(
            spread[seen]
        ).sum()
    fast = float(
        jax.jit(Rows.log_likelihood)(
            arrange(Chunk(rows, None, None), None, False), fit.mean, fit.scale_tril
        )
    )
    limit = _EXACT + 1e-14 * rounding.amplification(fit.scale_tril, spread) ** 2
    claim = f"the fast likelihood of {len(rows)} of the rows is the literal one"
    return _at_most(claim, abs(fast - literal) / len(rows), limit)


def _at_most(claim: str, value: float, limit: float) -> Check:
    return Check(claim, bool(value <= limit), f"{value:.1e} (limit {limit:.0e})")
