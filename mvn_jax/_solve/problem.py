"""The boundary: users' data and a model, joined into what the solver climbs.

It is decided here, once, whether a call is eager or traced, and where and in which precision it
computes. An eager call on host data runs in float64 on the CPU, whether or not x64 is on.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax import models
from mvn_jax._arrays import labels
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import with_sums
from mvn_jax._data.needs import Needs, always
from mvn_jax._data.prepare import Tap, dataset_of, traced_dataset_of
from mvn_jax._data.sources import Source
from mvn_jax._gaussian import Gaussian
from mvn_jax._kernels import rounding
from mvn_jax._results import Fit
from mvn_jax._runtime import placement
from mvn_jax._runtime.modes import cast, is_staging, is_traced, namespace, plain_rules
from mvn_jax._runtime.types import Array, Names, PyTree, Scalar, Vector
from mvn_jax._status import NoMaximumError, Status
from mvn_jax.models._base import Bound
from mvn_jax.models._custom import Model
from mvn_jax.models._means import shifted
from mvn_jax.models._objectives import LIKELIHOOD, Objective

SAMPLE_VALUES = 200_000  # in the evenly spaced rows of the independent run, and of a plot


class Given(NamedTuple):
    """The arguments that say what the data are."""

    data: object
    weights: object
    mask: object

    def dataset(
        self,
        needs: Needs,
        traced: bool,
        columns: Names = None,
        sample: bool = False,
        tap: Tap = None,
    ) -> Dataset:
        if isinstance(self.data, Dataset):
            if self.weights is not None or self.mask is not None:
                raise ValueError(
                    "these data are prepared already; give weights and mask to prepare"
                )
            self.data.check_serves(needs)
            return self.data
        source = Source(self.data, self.weights, self.mask, needs.covariates, needs.design, columns)
        if traced:
            return traced_dataset_of(source, needs)
        with placement.host_float64():
            return dataset_of(source, needs, SAMPLE_VALUES if sample else 0, tap)


class Problem(NamedTuple):
    model: Bound
    data: Data
    dataset: Dataset
    point: PyTree  # where to start, or what to examine
    is_traced: bool
    device: jax.Device
    live_data: Data = None  # type: ignore[assignment]  # the same, for results to be differentiated

    @property
    def dtype(self) -> np.dtype:
        return self.data.values.dtype

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        if self.is_traced:
            yield
            return
        with placement.eagerly(self.device):
            yield

    def home(self, results: PyTree) -> PyTree:
        return results if self.is_traced else placement.send_home(results, self.dataset.home)


@plain_rules
def prepare(
    data: object, model: Model | None = None, *, weights: object = None, mask: object = None
) -> Dataset:
    """Read and reduce `data` once, for several calls of `fit`, `verify` and `standard_errors`.

    The result serves any model whose mean is like that of `model`.

    >>> import mvn_jax as mvn
    >>> data = prepare(iter([[[0.0], [1.0]], [[5.0], [6.0]]]))  # which can be read only once
    >>> str(mvn.verify(data, mvn.fit(data)).verdict)
    'global maximum'
    """
    if is_traced((data, weights, mask)):
        raise TypeError("prepare is for eager calls; under jit, vmap and grad pass the arrays")
    with placement.host_float64():
        needs = _checked(model).bound(None, np.float64).needs()
    return Given(data, weights, mask).dataset(needs, traced=False, sample=True)


def checked_objective(shrinkage: Scalar, reml: bool = False) -> Objective:
    """A traced strength cannot be refused, and becomes NaN if it is out of range."""
    if not isinstance(reml, bool | np.bool_):
        raise TypeError(f"reml must be True or False, not {reml!r}")
    is_number = isinstance(shrinkage, int | float | np.number | Array) and np.ndim(shrinkage) == 0
    if is_number and is_traced(shrinkage):
        is_valid = (shrinkage >= 0) & (shrinkage < 1)
        strength = shrinkage * jnp.where(is_valid, 1, np.nan)
    elif is_number and 0 <= float(shrinkage) < 1:
        strength = float(shrinkage) or None
    elif isinstance(shrinkage, str) and shrinkage == "oas":
        strength = shrinkage
    else:
        raise ValueError(f"shrinkage must be a number in [0, 1), or 'oas', not {shrinkage!r}")
    if reml and strength is not None:
        raise ValueError("shrinkage and reml cannot be combined; choose one")
    return Objective(strength, bool(reml))


def pose(
    given: Given,
    model: Model | None,
    init: PyTree,
    also: PyTree,
    sample: bool = False,
    objective: Objective = LIKELIHOOD,
) -> Problem:
    """The problem of a fit. `also` are further arguments, which may be traced."""
    model = _checked(model)
    traced = is_staging() or is_traced((given, init, also, objective))
    if not traced:  # but what the model closes over may still be
        with placement.host_float64():
            bound = model.bound(init, np.float64)
        traced = is_traced(bound)
    if traced:
        bound = model.bound(init, placement.float_type_of(given.data))
    objective.check_serves(bound)
    dataset = given.dataset(bound.needs(), traced, sample=sample)

    dtype, device, home = dataset.dtype(traced), dataset.place, dataset.home
    if not traced and home and dataset.data.is_reduced and bound.follows_dtype():
        dtype, device = home.dtype, home.device
    problem = Problem(bound, dataset.data, dataset, None, traced, device)
    with problem.scope():
        if not traced and dtype != np.float64:
            bound = model.bound(init, dtype)
        bound = objective.applied(bound.adapted(dataset), dataset, dtype)
        if not traced and isinstance(init, Fit | Gaussian):
            init = placement.to_host(init)
        point = bound.initial(init, dataset.columns)
        return _finished(problem._replace(model=bound, point=point), dtype)


def pose_at(
    given: Given, at: Fit | Gaussian, every_row: bool = False, sample: bool = False, tap: Tap = None
) -> Problem:
    """The problem of examining estimates. An eager call takes the highest precision there is."""
    if not isinstance(at, Fit | Gaussian):
        raise TypeError(f"after the data, expected a Fit or a Gaussian, not {type(at).__name__}")
    traced = is_staging() or is_traced((given, at))
    if isinstance(at, Gaussian):
        return _pose_at_gaussian(given, at, traced, sample, tap)
    if np.ndim(at.status):
        raise ValueError(
            "this is a batch of fits; use jax.vmap, or jax.tree.map(lambda a: a[i], fits)"
        )
    if at._model is None:
        raise NoMaximumError(f"the fit has no estimates to check; its status is '{at.status}'")
    model, point = (at._model, at._point) if traced else placement.to_host((at._model, at._point))
    needs = model.needs()._replace(own_rows=always) if every_row else model.needs()
    dataset = given.dataset(needs, traced, at.columns, sample, tap).finest()
    _check_match(dataset, at)
    problem = Problem(model, dataset.data, dataset, point, traced, dataset.place)
    with problem.scope():
        model.adapted(dataset)  # for its checks: the estimates are relative to the fit's own data
        ours, theirs = model.marginals.anchor, dataset.marginals.anchor
        is_moved = is_traced((ours, theirs)) or not np.array_equal(ours, theirs)
        model = dataclasses.replace(model, marginals=dataset.marginals._replace(anchor=ours))
        shift = ours - theirs if is_moved else None
        return _finished(problem._replace(model=model), dataset.dtype(traced), shift)


def obstacle(model: Bound, data: Data) -> Scalar:
    """The status that no fit can get past, where that is plain at once; else CONVERGED."""
    xp, marginals = namespace(model.marginals), model.marginals
    unfit = rounding.out_of_range(marginals.anchor, marginals.spread)
    return xp.where(unfit, Status.NON_FINITE.value, model.obstacle(data)).astype(np.int32)


def _pose_at_gaussian(given: Given, at: Gaussian, traced: bool, sample: bool, tap: Tap) -> Problem:
    if at.structure.batch_shape or at.mean.ndim > 2:
        raise ValueError("this is a batch of Gaussians; use jax.vmap, or pick one")
    at = at if traced else placement.to_host(at)
    known_mean = at.mean if at.mean.ndim == 2 else None
    model = models.unstructured(mean=known_mean).bound(None, np.float64)
    dataset = given.dataset(model.needs(), traced, at.columns, sample, tap).finest()
    _check_match(dataset, at)
    problem = Problem(model, dataset.data, dataset, None, traced, dataset.place)
    with problem.scope():
        model = model.adapted(dataset)
        point = model.start(dataset.data, model.initial(at, dataset.columns), may_climb=False)
        return _finished(problem._replace(model=model, point=point), dataset.dtype(traced))


def _finished(problem: Problem, dtype: np.dtype, shift: Vector | None = None) -> Problem:
    def prepared(data: Data) -> Data:
        data = with_sums(problem.model.prepared(data if shift is None else shifted(data, shift)))
        return cast(data.differentiable() if problem.is_traced else data, dtype)

    data, fuller = prepared(problem.data), problem.dataset.fuller_data
    return problem._replace(
        model=dataclasses.replace(problem.model, marginals=cast(problem.model.marginals, dtype)),
        data=data,
        live_data=data if fuller is None else prepared(fuller),
        point=cast(problem.point, dtype),
    )


def _check_match(dataset: Dataset, at: Fit | Gaussian) -> None:
    try:
        order = labels.column_order(dataset.columns, dataset.shape[1], at.columns, at.width)
    except ValueError as error:
        raise ValueError(f"the data do not match the estimates: {error}") from None
    if order is not None:
        raise ValueError(f"give the data with their columns in the order of the fit: {at.columns}")
    labels.check_same_rows(fit=at.index and at.index.labels, data=dataset.index)


def _checked(model: object) -> Model:
    if not isinstance(model, Model | None):
        raise TypeError(f"model must be a Model, such as mvn.models.diagonal(), not {model!r}")
    return model or models.unstructured()
