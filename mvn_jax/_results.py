"""What `fit` and `verify` return."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import numpy as np

from mvn_jax._core.gaussian import correlation
from mvn_jax._core.loop import History
from mvn_jax._display import tables
from mvn_jax._kernels.modes import is_traced, namespace
from mvn_jax._status import Status
from mvn_jax._types import Array, PyTree


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


class Maximum(NamedTuple):
    """One of the distinct maxima that several starts reached."""

    log_likelihood: Array
    mean: Array
    cov: Array
    starts: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The estimates, and how the search for them ended. A pytree; docs/api.md lists its fields."""

    mean: Array
    cov: Array
    scale_tril: Array
    params: PyTree
    log_likelihood: Array
    n: Array
    steps: Array
    status: Any  # a Status, or an array of their codes under jit and vmap
    gradient_norm: Array
    tolerance: Array
    history: History | None
    # Where the fit is in the model's own coordinates, for `verify` and `standard_errors`.
    chart: PyTree
    point: PyTree
    column_means: Array  # of the observed cells: `compare` recognizes the data by them
    rows_used: Array
    empty_rows: Array = 0
    missing_cells: Array = 0
    patterns: Array = 1
    maxima: tuple[Maximum, ...] = ()
    n_parameters: int = _static(0)
    model: str = _static("unstructured")
    columns: tuple[Any, ...] | None = _static(None)
    zero_variances: tuple[str, ...] = _static(())

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED.value

    @property
    def corr(self) -> Array:
        return correlation(self.scale_tril)

    @property
    def aic(self) -> Array:
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> Array:
        return self.n_parameters * namespace(self.n).log(self.n) - 2 * self.log_likelihood

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.status):
            return f"Fit(model={self.model!r}, mean={self.mean!r}, status={self.status!r}, ...)"
        return tables.fit_text(self)


class Verdict(enum.StrEnum):
    GLOBAL_MAXIMUM = "global maximum"
    LOCAL_MAXIMUM = "local maximum"
    SADDLE = "saddle"
    FLAT = "flat"
    NOT_STATIONARY = "not stationary"

    @property
    def is_maximum(self) -> bool:
        return self in (Verdict.GLOBAL_MAXIMUM, Verdict.LOCAL_MAXIMUM)


class LiteralRun(NamedTuple):
    """The independent climb of the literal formula, and how far from the closed form it ended."""

    status: Status
    steps: int
    rows: int
    subsampled: bool
    distance: float
    history: History


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The evidence on whether a point is a maximum; docs/api.md lists its fields."""

    verdict: Verdict
    gradient_norm: float
    tolerance: float
    hessian_min: float
    hessian_max: float
    hessian_eigenvalues: np.ndarray | None
    closed_form_distance: float | None
    gap: float | None
    literal: LiteralRun | None = None
    flat_parameters: tuple[str, ...] = ()
    zero_variances: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return tables.report_text(self)
