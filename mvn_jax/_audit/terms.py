"""Shrinkage and REML for the literal route, written again from their definitions.

Each has a `formula` for the independent run, which has complete rows and a free mean. Each also
sees the rows that `LiteralGradient` sees, and adds its term to those sums. There the gradient in
the covariance S = L L^T is held as 2 L^T (d/dS) L.
"""

import dataclasses
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial

from mvn_jax._runtime.types import Scalar
from mvn_jax.covariance import Structure
from mvn_jax.models._base import Bound
from mvn_jax.models._linear import Regression
from mvn_jax.models._means import Mean

Sums = dict[str, np.ndarray]
Formula = Callable[[Scalar, Structure], Scalar]  # from the log-likelihood to the objective


class LiteralTerm:
    """No term, for the plain likelihood."""

    def formula(self, rows: np.ndarray, weights: np.ndarray) -> Formula | None:
        return None

    def add(self, values: np.ndarray, weights: np.ndarray, places: slice) -> None:
        """`values` has NaN in its gaps, and any covariates as its first columns.

        `places` are those of these rows among all.
        """

    def sums(self) -> Sums:
        """What has to be added up over the processes of a cluster."""
        return {}

    def gradient(self, sums: Sums, root: np.ndarray) -> Sums:
        """Of the objective, from `sums`, which has that of the log-likelihood."""
        return sums


def literal_term(model: Bound) -> LiteralTerm:
    if model.shrinkage is not None:
        return _LiteralShrinkage(float(model.shrinkage), np.asarray(model.marginals.anchor))
    if model.reml:
        return _LiteralRestriction(model.mean, len(model.marginals.anchor))  # type: ignore[attr-defined]
    return LiteralTerm()


class _LiteralShrinkage(LiteralTerm):
    def __init__(self, strength: float, centre: np.ndarray) -> None:
        self.strength, self.centre = strength, centre
        self.n, self.powers = np.zeros(1), np.zeros((3, len(centre)))

    def formula(self, rows: np.ndarray, weights: np.ndarray) -> Formula:
        deviations = rows - np.average(rows, axis=0, weights=weights)
        target = np.average(deviations**2, axis=0, weights=weights).mean()
        return Partial(_shrunk, self.strength, target, weights.sum())

    def add(self, values: np.ndarray, weights: np.ndarray, places: slice) -> None:
        seen = ~np.isnan(values) & (weights > 0)[:, None]
        deviations = np.where(seen, values - self.centre, 0)
        self.n += weights @ seen.any(axis=1)
        self.powers += [weights @ seen, weights @ deviations, weights @ deviations**2]

    def sums(self) -> Sums:
        return {"n": self.n, "powers": self.powers}

    def gradient(self, sums: Sums, root: np.ndarray) -> Sums:
        """The term's gradient in S is -s n / 2 (S^-1 - t S^-2)."""
        count, first, second = sums["powers"]
        target, identity = (second / count - (first / count) ** 2).mean(), np.eye(len(root))
        inverse = scipy.linalg.solve_triangular(root, identity, lower=True, check_finite=False)
        own = self.strength * sums["n"] * (target * inverse @ inverse.T - identity)
        kept = 1 - self.strength
        return sums | {"mean": kept * sums["mean"], "cov": kept * sums["cov"] + own}


def _shrunk(
    strength: float, target: float, n: float, log_likelihood: Scalar, covariance: Structure
) -> Scalar:
    root = covariance.scale_tril()
    trace = (solve_triangular(root, jnp.eye(len(root)), lower=True) ** 2).sum()
    log_det = 2 * jnp.log(jnp.diag(root)).sum()
    return (1 - strength) * log_likelihood - strength * n / 2 * (log_det + target * trace)


@dataclasses.dataclass
class _LiteralRestriction(LiteralTerm):
    """With Z the whitened design of a row and A the sum of Z^T Z, it adds up Z A^-1 Z^T."""

    mean: Mean
    d: int
    # For each pattern of gaps: the designs of its cells, or the moments of a shared design.
    patterns: dict[bytes, list[np.ndarray]] = dataclasses.field(default_factory=dict)

    def formula(self, rows: np.ndarray, weights: np.ndarray) -> Formula:
        return Partial(_restricted, weights.sum())

    def add(self, values: np.ndarray, weights: np.ndarray, places: slice) -> None:
        design = self._design(values, places)
        seen = ~np.isnan(values[:, -self.d :]) & (weights > 0)[:, None]
        masks, pattern, sizes = np.unique(seen, axis=0, return_inverse=True, return_counts=True)
        groups = np.split(np.argsort(pattern.ravel()), np.cumsum(sizes)[:-1])
        for mask, rows in zip(masks, groups, strict=True):
            if mask.any():
                own = (np.sqrt(weights[rows]) * design[rows].T).T
                kept = own[:, mask] if own.ndim == 3 else own.T @ own
                self.patterns.setdefault(mask.tobytes(), []).append(kept)

    def gradient(self, sums: Sums, root: np.ndarray) -> Sums:
        of_design = self._of_shared if self.mean.is_same_for_all_columns else self._of_cells
        return sums | {"cov": sums["cov"] + of_design(root)}

    def _design(self, values: np.ndarray, places: slice) -> np.ndarray:
        """Any basis of it gives the same gradient, so take one that is well conditioned."""
        ones, mean = np.ones((len(values), 1)), self.mean
        if not isinstance(mean, Regression):
            return ones
        design = values[:, : len(mean.root)] if mean.design is None else mean.design[places]
        design = np.nan_to_num(
            design - mean.centre if mean.intercept else design, posinf=0, neginf=0
        )
        design = design @ np.linalg.inv(mean.root).T
        return np.hstack([ones, design]) if mean.intercept else design

    def _factored(
        self, root: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, list[np.ndarray]]]:
        """For each pattern, Q and R with Q R = L_o^T for its observed rows o of L."""
        for key, parts in self.patterns.items():
            axes, upper = np.linalg.qr(root[np.frombuffer(key, bool)].T)
            yield axes, upper, parts

    def _of_cells(self, root: np.ndarray) -> np.ndarray:
        whitened = np.concatenate(
            [
                axes @ np.linalg.inv(upper).T @ np.concatenate(parts)
                for axes, upper, parts in self._factored(root)
            ]
        )
        # With the rows of all Z made orthonormal, A is the identity.
        basis = np.linalg.qr(whitened.reshape(-1, whitened.shape[-1]))[0].reshape(whitened.shape)
        return np.tensordot(basis, basis, axes=([0, 2], [0, 2]))

    def _of_shared(self, root: np.ndarray) -> np.ndarray:
        """Here Z is the Kronecker product of a row's covariates and the projection Q Q^T."""
        d, q = self.d, len(next(iter(self.patterns.values()))[0])
        if list(self.patterns) == [np.ones(d, bool).tobytes()]:
            return q * np.eye(d)
        information = sum(
            np.kron(sum(parts), axes @ axes.T) for axes, _, parts in self._factored(root)
        )
        inverse, total = np.linalg.inv(information).reshape(q, d, q, d), np.zeros((d, d))
        for axes, _, parts in self._factored(root):
            projection = axes @ axes.T
            total += projection @ np.einsum("jk,jakb->ab", sum(parts), inverse) @ projection
        return total


def _restricted(n: float, log_likelihood: Scalar, covariance: Structure) -> Scalar:
    """For a free mean and complete rows, X^T V^-1 X is n S^-1."""
    root = covariance.scale_tril()
    log_det = len(root) * jnp.log(n) - 2 * jnp.log(jnp.diag(root)).sum()
    return log_likelihood - log_det / 2 + len(root) / 2 * jnp.log(2 * jnp.pi)
