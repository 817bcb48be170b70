"""What `fit` and `verify` return."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from jaxtyping import Float

from mvn_jax._arrays.labels import Index
from mvn_jax._display import tables
from mvn_jax._gaussian import Gaussian
from mvn_jax._runtime.modes import is_single, namespace, plain_rules, remembered
from mvn_jax._runtime.types import Array, Matrix, Names, PyTree, Scalar, Vector, pytree, static
from mvn_jax._runtime.values import Value
from mvn_jax._solve.progress import History
from mvn_jax._status import Status
from mvn_jax.covariance import Structure

Formed = TypeVar("Formed")


class Comparison(NamedTuple):
    """A chi-square test: by the likelihood ratio, or Wald's."""

    statistic: Scalar
    df: int
    p_value: Scalar

    @classmethod
    def of(cls, gain: float, df: int) -> "Comparison":
        from scipy.special import chdtrc

        statistic = max(2 * float(gain), 0.0)
        return cls(statistic, int(df), float(chdtrc(df, statistic)))

    def __str__(self) -> str:
        p = f"p = {tables.p_text(self.p_value)}".replace("= <", "< ")
        return f"chi-square {self.statistic:.3f} on {self.df} degrees of freedom, {p}"


class Maximum(NamedTuple):
    """One of the distinct maxima that several starts reached, and how many of them did."""

    log_likelihood: Scalar
    gaussian: Gaussian
    starts: int

    @property
    def mean(self) -> Array:
        return self.gaussian.mean

    @property
    def cov(self) -> Array:
        return self.gaussian.cov


def _on_demand(method: Callable[["Fit"], Formed]) -> Formed:
    """A read-only property that is formed once. To a type checker it is the attribute itself."""

    @functools.wraps(method)
    def get(fit: "Fit") -> Formed:
        return remembered(fit, method.__name__, lambda: plain_rules(method)(fit))

    return cast(Formed, property(get))


@pytree
class Fit(Value):
    """The estimates, and how the search for them ended. A pytree; `print` gives a table.

    The estimates are `mean`, `cov`, `sd`, `corr` and `scale_tril`; the distribution `gaussian`;
    and `params`, the model's own. `columns` are the names, or None. Dense matrices, and a mean for
    each row of a `Linear` model, are formed on demand.

    `log_likelihood`, `aic` and `bic` have all constants. `n_parameters` counts those that the data
    identify. `test` is the likelihood-ratio test against no structure, or None where that fit has
    no closed form. `zero_variances` names what ran to a boundary (a Heywood case).

    With `reml`, `log_likelihood` is the restricted one. `shrinkage` is the strength, or None. After
    it `log_likelihood` is the plain one at the estimates, and there is no `aic` or `bic`. Neither
    kind of fit has a `test`, and `history` and `maxima` hold the objective that it maximized.

    `n` is the total weight. `rows_used`, `empty_rows`, `missing_cells` and `patterns` are counts
    that ignore the weights; `patterns` is None for traced gaps.

    `converged`, `status`, `steps`, `gradient_norm` and `tolerance` tell how it ended. Under `jit`
    and `vmap`, `status` holds the codes of `Status`, and the estimates of a failed fit are NaN.
    `history` has the `log_likelihood` and the `gradient_norm` of each step, if it was asked for.
    After several starts of an eager call, `maxima` has the distinct ones, best first.
    """

    params: PyTree
    log_likelihood: Scalar
    n_parameters: Scalar
    status: Status | Array
    steps: Scalar
    gradient_norm: Scalar
    tolerance: Scalar
    history: History | None
    n: Scalar
    rows_used: Scalar
    empty_rows: Scalar
    missing_cells: Scalar
    patterns: Scalar | None
    maxima: tuple[Maximum, ...]

    _mean: Callable[[], Array]
    _covariance: Structure
    _slopes: Array | None  # on named covariates
    _boundary: Array
    _flat: Scalar  # in how many directions the data say nothing
    _saturated: tuple[Scalar, Scalar] | None  # the value and the size of the free fit
    _fingerprint: Array  # `compare` knows the data by it
    # For `verify` and `standard_errors`: the model as it was fitted, and its own parameters.
    _model: Any
    _point: PyTree

    model: str = static()
    columns: Names = static()
    index: Index | None = static()  # of the rows, if each has a mean of its own

    @_on_demand
    def gaussian(self) -> Gaussian:
        return Gaussian.of(self._mean(), self._covariance, self.columns, self.index)

    @property
    def mean(self) -> Float[Array, "*n d"]:
        return self.gaussian.mean

    @_on_demand
    def cov(self) -> Matrix:
        return self._centred().cov

    @_on_demand
    def scale_tril(self) -> Matrix:
        return self._centred().scale_tril

    @_on_demand
    def sd(self) -> Vector:
        return self._centred().sd

    @_on_demand
    def corr(self) -> Matrix:
        return self.cov / self.sd[..., :, None] / self.sd[..., None, :]

    @property
    def width(self) -> int:
        return self._fingerprint.shape[-2]

    @property
    def converged(self) -> Scalar:
        return self.status == Status.CONVERGED.value

    @property
    def shrinkage(self) -> Scalar | None:
        return self._model and self._model.shrinkage

    @property
    def reml(self) -> bool:
        return self._model is not None and self._model.reml

    @_on_demand
    def aic(self) -> Scalar:
        self.check_unshrunk("AIC and BIC")
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @_on_demand
    def bic(self) -> Scalar:
        self.check_unshrunk("AIC and BIC")
        return self.n_parameters * namespace(self.n).log(self.n * 1.0) - 2 * self.log_likelihood

    @property
    def test(self) -> Comparison | None:
        self.check_single("test")
        if self._saturated is None or not self.converged:
            return None
        value, count = self._saturated
        df = int(count) - int(self.n_parameters)
        if df <= 0 or not np.isfinite(value):
            return None
        return Comparison.of(value - self.log_likelihood, df)

    @property
    def zero_variances(self) -> tuple[str, ...]:
        if self._model is None:
            return ()
        naming = self._model.naming(self.params, self.columns)
        return naming.boundary_names(np.flatnonzero(self._boundary))

    def check_unshrunk(self, what: str) -> None:
        if self.shrinkage is not None:
            raise ValueError(
                f"{what} do not hold after shrinkage, which biases the estimates and leaves them "
                "fewer degrees of freedom than parameters. Use held-out rows, or shrinkage=0"
            )

    def check_single(self, what: str) -> None:
        if not is_single(self, self.status):
            raise TypeError(
                f"{what} is for single, eager fits. Under jit and vmap, the statistic is twice the "
                "difference of the log_likelihood of two fits"
            )

    def text(self, by_column: Mapping[str, Array] | None = None) -> str:
        """What `print` shows, with more values for each column if they are given."""
        return tables.fit_text(self, by_column or {})

    def __repr__(self) -> str:
        if not is_single(self, self.status):
            return f"Fit(model={self.model!r}, params={self.params!r}, status={self.status!r}, ...)"
        return self.text()

    def _centred(self) -> Gaussian:
        return Gaussian.of(np.zeros(self.width, np.float32), self._covariance)


class LiteralRun(NamedTuple):
    """The independent climb of the literal formula, and how far from the closed form it ended."""

    status: Status
    steps: int
    rows: int
    subsampled: bool
    distance: float
    history: History


class Check(NamedTuple):
    name: str
    passed: bool | None  # None where it could not be made
    detail: str


@pytree
class Report(Value):
    """The evidence on whether a point is a maximum. A pytree; `print` gives a table.

    `verdict` is a `Verdict`, or under `jit` and `vmap` an array of their codes. `gradient_norm` is
    the largest entry per row in local coordinates, and `tolerance` the most that counts as zero.
    `hessian_min` and `hessian_max` are the ends of the spectrum in the same coordinates, and
    `hessian_eigenvalues` all of it, or None where that is too large.

    Where there is a closed form, `closed_form_distance` is its largest local coordinate and `gap`
    is n KL in nats. Otherwise they are None.

    An eager call also gives `checks`, with each one's `name`, whether it `passed`, and a `detail`;
    `literal`, the independent run; and the names of the `flat_parameters`, of the
    `unused_parameters`, which move no observed cell, and of the `zero_variances`.
    """

    verdict: Any
    gradient_norm: Scalar
    tolerance: Scalar
    hessian_min: Scalar
    hessian_max: Scalar
    hessian_eigenvalues: Array | None
    closed_form_distance: Scalar | None
    gap: Scalar | None
    literal: LiteralRun | None = None
    checks: tuple[Check, ...] = static(default=())
    flat_parameters: tuple[str, ...] = static(default=())
    unused_parameters: tuple[str, ...] = static(default=())
    zero_variances: tuple[str, ...] = static(default=())

    def text(self, checks: bool = False) -> str:
        """What `print` shows or, with `checks`, a line for each of those."""
        return tables.checks_text(self) if checks else tables.report_text(self)

    def __repr__(self) -> str:
        if not is_single(self, self.gradient_norm):
            return f"Report(verdict={self.verdict!r}, gradient_norm={self.gradient_norm!r}, ...)"
        return self.text()
