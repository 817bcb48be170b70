"""The literal formula on the rows themselves, to check the fast path against.

It has no summary, no blocked kernel, no custom derivative and no natural gradient. The independent
run shares only the loop with `fit`, and the literal gradient not even that.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.scipy.linalg import solve_triangular

from mvn_jax import reference
from mvn_jax._audit.terms import LiteralTerm, literal_term
from mvn_jax._data import hosts
from mvn_jax._data.chunks import Chunk, Piece
from mvn_jax._data.likelihood import Data
from mvn_jax._data.patterns import pattern_keys
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.cholesky import separation
from mvn_jax._results import LiteralRun
from mvn_jax._runtime.programs import program
from mvn_jax._runtime.reuse import Optimizer
from mvn_jax._runtime.types import Array, Matrix, pytree
from mvn_jax._solve.local import Flat, Local
from mvn_jax._solve.loop import History, begin, climb
from mvn_jax._solve.optimizers import quasi_newton
from mvn_jax._solve.options import Options
from mvn_jax._solve.problem import Problem
from mvn_jax._status import Status
from mvn_jax.models._base import Bound
from mvn_jax.models._built_in import Step

_VALUES_AT_A_TIME = 2**18  # in the matrices of rows with gaps
_MOST_SHRUNK_COLUMNS = 200  # of a run on fewer rows than that, which only shrinkage allows


@pytree
class LiteralRows(Data):
    def row_by_row(self, mean: Array, covariance: Any) -> Array:
        # The literal formula inverts the covariance, which loses all digits at a high condition
        # number. So change variables first, to a fixed frame in which the iterate is N(0, I).
        scale_tril = covariance.scale_tril()
        origin, frame = jax.lax.stop_gradient((mean[0], scale_tril))
        rows, mean, root = (
            solve_triangular(frame, part, lower=True)
            for part in ((self.values - origin).T, mean[0] - origin, scale_tril)
        )
        in_frame = reference.log_likelihood(rows.T, mean, root @ root.T, jnp.asarray(self.weights))
        return in_frame - self.n * jnp.log(jnp.diag(frame)).sum()


def literal_run(problem: Problem, options: Options) -> LiteralRun | None:
    """Climb on the sample of a complete dataset; None without a sample that has a maximum."""
    sample = problem.dataset.sample
    if sample is None:
        return None
    rows, weights = sample.values - problem.model.marginals.anchor, sample.counts
    subsampled = len(rows) < problem.dataset.counts.rows_used
    if (target := _closed_form(problem, sample, subsampled)) is None:
        return None

    centre = np.average(rows, axis=0, weights=weights)
    start = Step(centre, np.diag(2 * linalg.row_norms(target[1])))
    # Padding lets a similar n share the compiled program.
    spare = -len(rows) % max(16, 1 << len(rows).bit_length() >> 2)
    literal = LiteralRows(
        weights.sum(),
        np.pad(rows, [(0, spare), (0, 0)], "edge"),
        np.pad(weights, (0, spare)),
        term=literal_term(problem.model).formula(rows, weights),
    )
    local, method = problem.model.local(start, literal), options.method
    optimizer = (
        method.optimizer.settled(local, literal)
        if method.optimizer
        else Optimizer.ours(quasi_newton)
    )
    progress = begin(start, optimizer, local, method.history_length)
    end = climb(
        local, literal, progress, options.limits(np.float64), local.origin(), optimizer=optimizer
    )[0]
    history = History(*(log[: end.steps + 1] for log in end.history))
    distance = float(separation(end.params.mean, end.params.covariance, *target)[0])
    return LiteralRun(
        Status(int(end.status)), int(end.steps), len(rows), subsampled, distance, history
    )


def _closed_form(problem: Problem, sample: Chunk, subsampled: bool) -> tuple[Array, Matrix] | None:
    """Where the run on `sample` should end; None if it has no maximum, or would take too long."""
    model, data, (n, d) = problem.model, problem.data, sample.values.shape
    if n <= d and d > _MOST_SHRUNK_COLUMNS:
        return None
    if not subsampled:
        return data.values[0], model.closed_root(data.values[1:].T, data.n)
    own = sample.summarized()
    if own is None or (model.reml and own.n <= 1):
        return None
    root = model.closed_root(own.root, own.n)
    freedom = d if model.shrinkage else own.rows - 1
    if rounding.rank_obstacle(own.mean, root, freedom, own.epsilon, linalg.row_norms(root)):
        return None
    return own.mean - model.marginals.anchor, root


@dataclasses.dataclass
class LiteralGradient:
    """The textbook gradient at an estimate, added up in NumPy over chunks of rows.

    With r the residual of a row's observed entries, and S their covariance, it is S^-1 r in the
    mean and (S^-1 r r^T S^-1 - S^-1) / 2 in S. The sums are kept whitened by the estimate.
    """

    mean: Any  # (d,), or (n, d)
    scale_tril: Any
    slopes: Any  # (p, d) on named covariates, about their `centre`
    centre: Any
    term: LiteralTerm
    rows: int = 0
    is_whole: bool = True

    def __post_init__(self) -> None:
        self.in_mean, self.in_slopes = np.zeros(self.mean.shape), np.zeros(self.slopes.shape)
        self.in_cov = np.zeros(self.scale_tril.shape)

    def add(self, piece: Piece) -> None:
        d, end = len(self.scale_tril), self.rows + len(getattr(piece, "values", ()))
        fits = self.mean.ndim == 1 or end <= len(self.mean)
        self.is_whole &= isinstance(piece, Chunk) and piece.values.shape[1] >= d and fits
        for chunk in piece.split() if self.is_whole and isinstance(piece, Chunk) else ():
            own = slice(self.rows, self.rows + len(chunk.values)) if self.mean.ndim == 2 else ...
            self.term.add(
                chunk.values, chunk.counts, slice(self.rows, self.rows + len(chunk.values))
            )
            self.rows += len(chunk.values)
            covariates = np.nan_to_num(
                chunk.values[:, : len(self.slopes)] - self.centre, posinf=0, neginf=0
            )
            residuals = chunk.values[:, -d:] - self.mean[own] - covariates @ self.slopes
            residuals[chunk.counts == 0] = np.nan
            scores = chunk.counts[:, None] * self._whitened(residuals, chunk.counts)
            self.in_mean[own] += scores if self.mean.ndim == 2 else scores.sum(axis=0)
            self.in_slopes += covariates.T @ scores

    def norm(self, problem: Problem, local: Local) -> float | None:
        """Its largest entry per row in local coordinates; None if some rows could not be read."""
        pieces = problem.dataset.pieces
        for piece in pieces() if pieces and not self.rows else ():
            self.add(piece)
        seen = self.is_whole and (self.rows > 0 or pieces is not None)
        sums: dict[str, Any] = {"mean": self.in_mean, "slopes": self.in_slopes, "cov": self.in_cov}
        sums |= self.term.sums()
        if problem.dataset.is_shared:
            shares = hosts.exchange(seen, **sums)
            seen = all(whole for whole, _ in shares) and self.mean.ndim == 1
            sums = {name: sum(arrays[name] for _, arrays in shares) for name in sums}
        if not seen:
            return None
        sums = self.term.gradient(sums, self.scale_tril)
        gradient = _in_local_coordinates(problem.model, local, self.scale_tril, sums)
        return float(np.abs(gradient).max() / problem.dataset.n)

    def _whitened(self, residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """L^T S^-1 r for each row. The gradient in S goes to its sum."""
        (n, d), root, missing = residuals.shape, self.scale_tril, np.isnan(residuals)
        complete = ~missing.any(axis=1)
        z = np.zeros((n, d))
        z[complete] = scipy.linalg.solve_triangular(
            root, residuals[complete].T, lower=True, check_finite=False
        ).T
        self.in_cov -= weights[complete].sum() * np.eye(d)

        spread = linalg.row_norms(root)
        root, others = root / spread[:, None], np.flatnonzero(~complete)
        others = others[np.argsort(pattern_keys(missing[others]))]
        for rows in np.array_split(others, 1 + len(others) * d * d // _VALUES_AT_A_TIME):
            _, first, pattern = np.unique(
                pattern_keys(missing[rows]), return_index=True, return_inverse=True
            )
            seen = ~missing[rows[first]]
            both = seen[:, :, None] & seen[:, None, :]
            inverses = both * np.linalg.inv(np.where(both, root @ root.T, np.eye(d)))
            standardized = np.nan_to_num(residuals[rows]) / spread
            z[rows] = np.einsum("nij,nj->ni", inverses[pattern], standardized) @ root
            totals = np.bincount(pattern, weights[rows], len(first))
            self.in_cov -= root.T @ np.tensordot(totals, inverses, 1) @ root
        self.in_cov += z.T @ (weights[:, None] * z)
        return z


@program
def _in_local_coordinates(
    model: Bound, local: Local, frame: Matrix, sums: dict[str, Array]
) -> Flat:
    """The chain rule, from the mean and the covariance that the user is given to a step."""

    def whitened(rows: Array) -> Array:
        return solve_triangular(frame, rows.T, lower=True).T

    def linear(step: Flat) -> Array:
        _, mean, covariance, slopes = model.estimates(local.moved(step).params)
        root = whitened(covariance.scale_tril().T)
        total = (whitened(mean()) * sums["mean"]).sum() + (root.T @ root * sums["cov"]).sum() / 2
        return total if slopes is None else total + (whitened(slopes) * sums["slopes"]).sum()

    return jax.grad(linear)(local.here())
