"""`fit`: the eager float64 one is confirmed by the plain gradient, and every route is held to it.

The route gets the same data in other units, and with rows and columns in another order.
"""

import contextlib
import dataclasses

import numpy as np

import mvn_jax as mvn
from mvn_jax._solve.search import DEFAULT_MAX_STEPS
from tests.differential import objectives, oracle, samples
from tests.differential.families import FAMILIES
from tests.differential.oracle import Undecidable, assert_within
from tests.differential.routes import Route

FLOAT32_ACCURACY = 2e-3  # the loosest default tolerance, in local coordinates
SURVEYED_STARTS = 100
MANY_STEPS = 10 * DEFAULT_MAX_STEPS
# Below this amplification, a fit has to succeed.
WELL_CONDITIONED = {np.float32: 30, np.float64: 1e4}


@dataclasses.dataclass(frozen=True)
class Job:
    sample: samples.Sample
    design: np.ndarray  # its first column is the intercept
    objective: str = ""

    def term(self, root):
        design = self.design[self.sample.weights > 0]
        return objectives.term(self.objective, *self.sample.counted(), design, root)

    def arrays(self):
        sample = self.sample
        return {
            "rows": sample.rows,
            "weights": sample.weights,
            "mask": sample.mask,
            "design": self.design,
        }

    def amplification(self, mixed_units):
        """Of the complete rows and their covariates. If it is finite, the likelihood is bounded."""
        rows, weights = self.sample.counted()
        if self.objective == "shrinkage":
            return objectives.shrunk_amplification(rows, weights)
        if self.objective == "reml" and (weights @ ~np.isnan(rows)).min() <= self.design.shape[1]:
            return np.inf
        table = np.hstack([self.design[self.sample.weights > 0, 1:], rows])
        complete = ~np.isnan(table).any(axis=1)
        if complete.sum() <= table.shape[1]:
            return np.inf
        root = oracle.moments(table[complete], weights[complete])[1]
        sizes = np.sqrt(np.nanmean(table**2, axis=0))
        if not mixed_units:  # the model may stretch any column to the size of the largest
            sizes[-rows.shape[1] :] = sizes[-rows.shape[1] :].max()
        return oracle.amplification(root, sizes)


def draw_job(random, setting):
    sample = samples.draw_sample(
        random, setting.n, setting.d, setting.route.dtype, setting.weighted, setting.gaps, False
    )
    covariates = random.normal(size=(setting.n, 2 if setting.mean == "linear" else 0))
    design = np.hstack([np.ones((setting.n, 1)), covariates.astype(np.float32)])
    return Job(sample, design, setting.objective)


def changed(random, family, job):
    """The same job in other units and orders, and the function that takes its answer back."""
    sample, (n, d) = job.sample, job.sample.rows.shape
    rows = samples.choose(random, [np.arange(n), random.permutation(n)])
    other_order = random.permutation(d) if family.exchangeable else np.arange(d)[::-1]
    columns = samples.choose(random, [np.arange(d), other_order])
    mixed_units = family.mixed_units and job.objective != "shrinkage"
    units, cells = samples.units(random, d, mixed_units), np.ix_(rows, columns)
    with np.errstate(over="ignore"):  # junk may become infinite
        values = (sample.rows[cells] * units).astype(sample.rows.dtype)
    moved = samples.Sample(sample.kind, values, sample.weights[rows], sample.mask[cells])
    observed = np.nan_to_num(moved.counted()[0])
    oracle.require_range(np.mean(observed**2, axis=0), sample.rows.dtype)

    def back(answer):
        undo = np.argsort(columns)
        mean = np.broadcast_to(answer["mean"] / units, (n, d))[np.ix_(np.argsort(rows), undo)]
        cov = (answer["cov"] / np.outer(units, units))[np.ix_(undo, undo)]
        spent = job.design.shape[1] if job.objective == "reml" else 0
        jacobian = (moved.weights @ moved.mask - spent) @ np.log(units)
        return answer | {"mean": mean, "cov": cov, "value": answer["value"] + jacobian}

    return Job(moved, job.design[rows], job.objective), back


def fitter(setting, route, **options):
    def call(rows, weights, mask, design):
        means = {"free": None, "known": np.zeros(setting.d)}
        mean = mvn.Linear(design) if setting.mean == "linear" else means[setting.mean]
        return mvn.fit(
            rows,
            FAMILIES[setting.subject].model(setting.d, mean),
            weights=weights if setting.weighted else None,
            mask=mask if setting.gaps else None,
            throw=False,
            **options,
            **objectives.OPTIONS[setting.objective],
        )

    def read(fit):
        status = fit.status.value if route.is_eager else fit.status
        estimates = {"mean": fit.mean, "cov": fit.cov, "params": fit.params}
        ending = {"status": status, "value": fit.log_likelihood, "steps": fit.steps}
        maxima = np.array([(peak.log_likelihood, peak.starts) for peak in fit.maxima])
        return estimates | ending | {"maxima": maxima}

    return route.runner(call, read)


def status_of(answer):
    return mvn.Status(int(answer["status"]))


def converges_with_more_steps(setting, job):
    """Which is what the error of `out of steps` advises."""
    patient = fitter(setting, Route("host", np.float64), starts=1, max_steps=MANY_STEPS)
    answer = patient(**job.arrays())
    return status_of(answer) == "converged" and answer["steps"] > DEFAULT_MAX_STEPS


def assert_status_is_true(setting, job, status, dtype):
    growth = job.amplification(FAMILIES[setting.subject].mixed_units)
    if status != "converged" and not growth > WELL_CONDITIONED[dtype]:
        # Parameters may have to follow a narrow, curved valley, which takes many steps.
        may_be_slow = status == "out of steps" and growth > WELL_CONDITIONED[np.float32]
        assert may_be_slow and (
            setting.subject == "own" or converges_with_more_steps(setting, job)
        ), f"{status}, at an amplification of {growth:.1e}"
    if status == "no maximum":
        stored = np.finfo(setting.route.dtype).eps
        assert growth * stored > 1e-3, f"no maximum, at an amplification of {growth:.1e}"
    if setting.subject == "unstructured" and not setting.gaps and setting.mean != "known":
        assert growth < 1e15 or status == "no maximum", f"{status}, for singular data"


def assert_is_stationary(setting, job, answer):
    """The estimates are of the model, and the plain gradient is zero in every direction of it."""
    rows, weights = job.sample.counted()
    kept, n = job.sample.weights > 0, weights.sum()
    root = oracle.cholesky(answer["cov"])
    sd, growth = oracle.spread(root), oracle.amplification(root)
    size = np.abs(answer["mean"] / sd).max()
    limit = oracle.allowance(np.float64, growth * (growth + size)) + 1e-7

    cov, directions = FAMILIES[setting.subject].plain(answer["params"], setting.d)
    assert_within("the covariance of the parameters", cov, answer["cov"], limit * np.outer(sd, sd))
    residuals = rows - np.broadcast_to(answer["mean"], job.sample.rows.shape)[kept]
    value = weights @ oracle.logpdf(residuals, root)[0]
    term = job.term(root)
    assert_within("the log-likelihood", answer["value"], value + term.reported, n * limit)

    in_means, in_cov = oracle.scores(residuals, weights, root)
    in_cov = term.share * in_cov + term.gradient
    if setting.mean != "known":
        in_coefficients = job.design[kept].T @ in_means @ root
        assert np.abs(in_coefficients).max() < n * limit, "the mean is not stationary"
    for direction in directions:
        length = np.linalg.norm(oracle.whiten(root, oracle.whiten(root, direction).T))
        slope = abs((in_cov * direction).sum())
        assert slope <= n * length * limit, f"the gradient per row is {slope / n / length:.1e}"


def is_lottery(setting, job, wanted, loss, limit):
    """Whether it is chance which of two maxima a few starts find, as most miss the higher one.

    One is `wanted`, and the other is lower by `loss` per row. Neither may lie below all maxima.
    """
    if not len(wanted["maxima"]):  # it took only one start
        return False
    survey = fitter(setting, Route("host", np.float64), starts=SURVEYED_STARTS)(**job.arrays())
    n, (heights, starts) = job.sample.weights.sum(), survey["maxima"].T
    lower, higher = sorted(wanted["maxima"][0, 0] - n * np.array([0, loss]))
    missing_higher = starts[heights < higher - n * limit].sum()
    return missing_higher > SURVEYED_STARTS / 2 and lower > heights.min() - n * limit


def assert_same_maximum(setting, job, found, wanted):
    """Judged by the plain likelihood of the estimates, since a maximum may be flat."""
    rows, weights = job.sample.counted()
    kept, n, dtype = job.sample.weights > 0, weights.sum(), setting.precision
    root = oracle.cholesky(wanted["cov"])
    growth = oracle.amplification(root)
    size = np.abs(wanted["mean"] / oracle.spread(root)).max()
    rounding = oracle.allowance(dtype, growth * (growth + size))
    accuracy = rounding + (FLOAT32_ACCURACY if dtype == np.float32 else 1e-5)

    residuals = rows - found["mean"][kept]
    found_root = oracle.cholesky(found["cov"])
    plain = weights @ oracle.logpdf(residuals, found_root)[0]
    term, best = job.term(found_root), job.term(root)
    highest = best.share * (wanted["value"] - best.reported) + best.value
    loss, value = (highest - term.share * plain - term.value) / n, plain + term.reported
    limit = setting.d * accuracy**2 + oracle.allowance(np.float64, growth * (growth + size))
    if not abs(loss) < limit and is_lottery(setting, job, wanted, loss, limit):
        raise Undecidable
    assert abs(loss) < limit, f"a maximum that is {loss:.1e} lower per row"
    logarithms = oracle.allowance(dtype) * 30 * setting.d  # of units up to 1e12
    assert_within("its log-likelihood", found["value"], value, n * (rounding + limit + logarithms))


def fit(setting):
    eager, on_route = fitter(setting, Route("host", np.float64)), fitter(setting, setting.route)

    def check(random):
        job = draw_job(random, setting)
        other, back = changed(random, FAMILIES[setting.subject], job)
        try:
            found = on_route(**other.arrays())
            if setting.route.dtype == np.float64 and status_of(found) == "converged":
                with contextlib.suppress(Undecidable):
                    assert_is_stationary(setting, other, found)
            compare(job, eager(**job.arrays()), back(found))
        except AssertionError as error:
            raise AssertionError(f"{job.sample.kind}: {error}") from error

    def compare(job, wanted, found):
        first, second = status_of(wanted), status_of(found)
        assert_status_is_true(setting, job, first, np.float64)
        assert_status_is_true(setting, job, second, setting.precision)
        if first == "converged":
            assert_is_stationary(setting, job, wanted)
        if first == second == "converged":
            assert_same_maximum(setting, job, found, wanted)
        elif first != second:
            if "precision limit" in (first, second) or setting.route.dtype == np.float32:
                assert (first, second) != ("no maximum", "converged"), "converged, with no maximum"
                raise Undecidable
            raise AssertionError(f"{first}, but on this route {second}")

    return check
