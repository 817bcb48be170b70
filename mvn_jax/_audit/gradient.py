"""The textbook gradient over all rows, in NumPy. It shares no code with the fast path."""

import dataclasses
from typing import Self

import jax
import numpy as np
import scipy.linalg
from jax.scipy.linalg import solve_triangular

from mvn_jax._audit.terms import LiteralTerm, Sums, literal_term
from mvn_jax._data import hosts
from mvn_jax._data.chunks import Chunk, Piece
from mvn_jax._data.patterns import pattern_keys
from mvn_jax._gaussian import Gaussian
from mvn_jax._kernels import linalg
from mvn_jax._results import Fit
from mvn_jax._runtime.placement import host_float64, to_host
from mvn_jax._runtime.programs import program
from mvn_jax._runtime.types import Array, Matrix
from mvn_jax._solve.local import Flat, Local
from mvn_jax._solve.problem import Problem
from mvn_jax.models._base import Bound

_VALUES_AT_A_TIME = 2**18  # in the matrices of rows with gaps
_MOST_COLUMNS = 1000  # above which a structure is not written out, unless it is dense anyway


@dataclasses.dataclass
class LiteralGradient:
    """The textbook gradient at an estimate, added up in NumPy over chunks of rows.

    With r the residual of a row's observed entries, and S their covariance, it is S^-1 r in the
    mean and (S^-1 r r^T S^-1 - S^-1) / 2 in S. The sums are kept whitened by the estimate.
    """

    mean: np.ndarray  # (d,), or (n, d)
    scale_tril: np.ndarray
    slopes: np.ndarray  # (p, d) on named covariates, about their `centre`
    centre: np.ndarray
    term: LiteralTerm
    rows: int = 0  # seen so far
    is_whole: bool = True  # False once it has been given something that it cannot use

    @classmethod
    def at(cls, estimate: Fit | Gaussian) -> Self | None:
        """Ready to see the rows; None unless there is one covariance, of a size to write out."""
        covariance = estimate.structure if isinstance(estimate, Gaussian) else estimate._covariance
        is_dense = jax.tree.leaves(covariance)[0].size >= estimate.width**2
        if covariance.batch_shape or (estimate.width > _MOST_COLUMNS and not is_dense):
            return None
        slopes, centre, term = np.zeros((0, estimate.width)), np.zeros(0), LiteralTerm()
        if isinstance(estimate, Gaussian):
            gaussian = to_host(estimate)
        elif estimate._model is None:
            return None
        else:
            with host_float64():  # what a fit shows may have been rounded to float32
                model = to_host(estimate._model)
                exact = model.estimates(to_host(estimate._point))
                gaussian = Gaussian.of(np.asarray(exact.mean()), exact.covariance)
            if exact.slopes is not None:
                slopes, centre = exact.slopes, model.mean.centre
            term = literal_term(model)
        return cls(gaussian.mean, gaussian.scale_tril, slopes, centre, term)

    def __post_init__(self) -> None:
        self.in_mean, self.in_slopes = np.zeros(self.mean.shape), np.zeros(self.slopes.shape)
        self.in_cov = np.zeros(self.scale_tril.shape)

    def add(self, piece: Piece) -> None:
        if self.is_whole and isinstance(piece, Chunk) and self._fits(piece):
            for chunk in piece.split():
                self._add_rows(chunk)
        else:
            self.is_whole = False

    def _fits(self, chunk: Chunk) -> bool:
        count, width = chunk.values.shape
        has_means = self.mean.ndim == 1 or self.rows + count <= len(self.mean)
        return has_means and width >= len(self.scale_tril)

    def _add_rows(self, chunk: Chunk) -> None:
        places = slice(self.rows, self.rows + len(chunk.values))
        self.rows = places.stop
        self.term.add(chunk.values, chunk.counts, places)

        covariates = chunk.values[:, : len(self.slopes)] - self.centre
        covariates = np.nan_to_num(covariates, posinf=0, neginf=0)
        mean = self.mean[places] if self.mean.ndim == 2 else self.mean
        residuals = chunk.values[:, -len(self.scale_tril) :] - mean - covariates @ self.slopes
        residuals[chunk.counts == 0] = np.nan
        scores = chunk.counts[:, None] * self._whitened(residuals, chunk.counts)
        if self.mean.ndim == 2:
            self.in_mean[places] += scores
        else:
            self.in_mean += scores.sum(axis=0)
        self.in_slopes += covariates.T @ scores

    def norm(self, problem: Problem, local: Local) -> float | None:
        """Its largest entry per row in local coordinates; None if some rows could not be read."""
        pieces = problem.dataset.pieces
        if pieces is not None and not self.rows:  # they were read before this call
            for piece in pieces():
                self.add(piece)
        seen = self.is_whole and (self.rows > 0 or pieces is not None)
        sums: Sums = {"mean": self.in_mean, "slopes": self.in_slopes, "cov": self.in_cov}
        sums |= self.term.sums()
        if problem.dataset.is_shared:
            shares = hosts.exchange(seen, **sums)
            seen = all(whole for whole, _ in shares) and self.mean.ndim == 1
            sums = {name: np.sum([arrays[name] for _, arrays in shares], axis=0) for name in sums}
        if not seen:
            return None
        sums = self.term.gradient(sums, self.scale_tril)
        gradient = _in_local_coordinates(problem.model, local, self.scale_tril, sums)
        return float(np.abs(gradient).max() / problem.dataset.n)

    def _whitened(self, residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """L^T S^-1 r for each row. The gradient in S goes to its sum."""
        n, d = residuals.shape
        root, missing = self.scale_tril, np.isnan(residuals)
        complete = ~missing.any(axis=1)
        z = np.zeros((n, d))
        z[complete] = scipy.linalg.solve_triangular(
            root, residuals[complete].T, lower=True, check_finite=False
        ).T
        self.in_cov -= weights[complete].sum() * np.eye(d)

        # Rows with gaps take the inverse of their own submatrix, once for each pattern.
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
def _in_local_coordinates(model: Bound, local: Local, frame: Matrix, sums: Sums) -> Flat:
    """The chain rule, from the mean and the covariance that the user is given to a step."""

    def whitened(rows: Array) -> Array:
        return solve_triangular(frame, rows.T, lower=True).T

    def linear(step: Flat) -> Array:
        _, mean, covariance, slopes = model.estimates(local.moved(step).params)
        root = whitened(covariance.scale_tril().T)
        total = (whitened(mean()) * sums["mean"]).sum() + (root.T @ root * sums["cov"]).sum() / 2
        return total if slopes is None else total + (whitened(slopes) * sums["slopes"]).sum()

    return jax.grad(linear)(local.here())
