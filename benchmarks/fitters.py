"""Other ways to fit each model. A fitter gives its best time and the log-likelihood it reached."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
import scipy.optimize

import mvn_jax as mvn
from benchmarks import data
from benchmarks.external import run_r
from benchmarks.harness import best_seconds, optional, timed

_LONG_CALL = 20  # seconds, of which compiling is so small a part that once is enough
_MOST_PROFILED_COLUMNS = 1000  # beyond which scikit-learn's randomized method is far quicker


class Fitted(NamedTuple):
    seconds: float
    result: Any  # of a fit, its log-likelihood
    first_call: float


Fitter = Callable[[float], Fitted | None]  # of a time budget; None if it is not installed


def timing(call: Callable[[], Any], score: Callable[[Any], Any] = lambda result: result) -> Fitter:
    """`score` turns the result into its log-likelihood, and is not timed."""

    def run(budget: float) -> Fitted:
        time.sleep(0.12 if budget else 0)  # the other side's idle BLAS threads spin for 0.1 s
        first, result = timed(call)
        warm = first if first > _LONG_CALL else best_seconds(call, budget)
        return Fitted(warm, score(result), first)

    return run


def scored(rows: np.ndarray) -> Callable[[Any], Any]:
    """From a pair (mean, cov) to the log-likelihood of the observed cells."""
    mask = ~np.isnan(rows) if np.isnan(rows).any() else None
    return lambda pair: mvn.Gaussian(*pair).logpdf(rows, mask).sum().item()


def factor_analysis(rows: np.ndarray, k: int) -> dict[str, Fitter]:
    sklearn = optional("sklearn.decomposition")

    def score(found: Any) -> Any:
        return scored(rows)((found.mean_, mvn.LowRank(found.components_.T, found.noise_variance_)))

    methods = ["randomized"] + ["lapack"] * (rows.shape[1] <= 1000)
    return {
        f"scikit-learn, {method}": timing(
            lambda m=method: sklearn.FactorAnalysis(k, svd_method=m).fit(rows), score
        )
        for method in (methods if sklearn else [])
    }


def variances(rows: np.ndarray) -> dict[str, Fitter]:
    mean, var = (np.nanmean, np.nanvar) if np.isnan(rows).any() else (np.mean, np.var)
    return {
        "NumPy": timing(
            lambda: (mean(rows, 0), var(rows, 0)),
            lambda found: scored(rows)((found[0], mvn.Diagonal(found[1]))),
        )
    }


def expectation_maximization(rows: np.ndarray) -> dict[str, Fitter]:
    """Plain EM on the moments of each pattern, with all patterns in one batch, to 1e-10."""

    def fit() -> Any:
        (n, d), missing = rows.shape, np.isnan(rows)
        groups, centre = data.rows_by_pattern(missing), np.nanmean(rows, axis=0)
        ones_first = np.column_stack([np.ones(n), np.nan_to_num(rows - centre)])
        sums = np.stack([ones_first[members].T @ ones_first[members] for members in groups])
        seen = np.pad(
            ~missing[[members[0] for members in groups]], [(0, 0), (1, 0)], constant_values=True
        )
        both, second = seen[:, :, None] & seen[:, None], np.diag(np.diag(sums.sum(axis=0)) / n)
        for _ in range(10_000):
            slopes = np.linalg.solve(
                np.where(both, second, np.eye(d + 1)), seen[:, :, None] * second
            )
            left = sums[:, :1, :1] * (second - second @ slopes)
            before, second = second, (slopes.mT @ sums @ slopes + left).sum(axis=0) / n
            if np.abs(second - before).max() < 1e-10:
                break
        return centre + second[0, 1:], second[1:, 1:] - np.outer(second[0, 1:], second[0, 1:])

    return {"EM in NumPy": timing(fit, scored(rows))}


def least_squares(rows: np.ndarray, design: np.ndarray) -> dict[str, Fitter]:
    def score(found: Any) -> Any:
        residuals = rows - design @ found[0]
        return scored(residuals)((0 * rows[0], residuals.T @ residuals / len(rows)))

    return {"numpy.linalg.lstsq": timing(lambda: np.linalg.lstsq(design, rows), score)}


def neighbourhood_regressions(rows: np.ndarray, adjacency: np.ndarray) -> dict[str, Fitter]:
    """Algorithm 17.1 of Hastie, Tibshirani and Friedman (2009)."""

    def fit() -> Any:
        sample = np.cov(rows.T, bias=True)
        cov, neighbours = sample.copy(), [np.flatnonzero(row) for row in adjacency]
        for _ in range(10_000):
            before = cov.copy()
            for j, near in enumerate(neighbours):
                slopes = np.linalg.solve(cov[np.ix_(near, near)], sample[near, j])
                cov[j] = cov[:, j] = cov[:, near] @ slopes
                cov[j, j] = sample[j, j]
            if np.abs(cov - before).max() < 1e-10:
                break
        return rows.mean(axis=0), cov

    return {"regressions in NumPy": timing(fit, scored(rows))}


def gaussian_process(row: np.ndarray, places: np.ndarray) -> dict[str, Fitter]:
    if not (sklearn := optional("sklearn.gaussian_process")):
        return {}
    kernel = (
        sklearn.kernels.ConstantKernel() * sklearn.kernels.RBF() + sklearn.kernels.WhiteKernel()
    )

    def fit() -> Any:
        return sklearn.GaussianProcessRegressor(kernel, alpha=0).fit(places[:, None], row)

    return {"scikit-learn": timing(fit, lambda found: found.log_marginal_likelihood_value_)}


def _minimized(loss: Callable[[Any], Any], init: Any) -> Any:
    """The least value that optax's L-BFGS finds, to a gradient of 1e-7."""
    optimizer = optax.lbfgs()

    def step(carry: Any) -> Any:
        params, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    def unfinished(carry: Any) -> Any:
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 2000) & (optax.tree.norm(grad, ord="inf") > 1e-7))

    _, state = jax.lax.while_loop(unfinished, step, (init, optimizer.init(init)))
    return optax.tree.get(state, "value")


def _timed_loss(call: Callable[[], Any], n: int) -> Fitter:
    """`call` gives a loss per row."""
    in_float64 = jax.enable_x64(True)(lambda: np.asarray(call()))
    return timing(in_float64, lambda value: np.nan_to_num(-value * n, nan=-np.inf))


def lbfgs(rows: np.ndarray, build: Any, init: Any) -> dict[str, Fitter]:
    """The same `build` under jax.scipy and optax, jitted whole."""
    mask = ~np.isnan(rows)
    is_complete = mask.all()

    def loss(params: Any, rows: Any) -> Any:
        mean, cov = build(params)
        if is_complete:
            return -jax.scipy.stats.multivariate_normal.logpdf(rows, mean, cov).mean()
        covs = jnp.where(mask[:, :, None] & mask[:, None], cov, jnp.eye(len(cov)) / (2 * np.pi))
        residuals = jnp.where(mask, rows - mean, 0)
        one = lambda pair: jax.scipy.stats.multivariate_normal.logpdf(pair[0], 0 * pair[0], pair[1])  # noqa: E731
        return -jax.lax.map(one, (residuals, covs), batch_size=32).mean()

    fit = jax.jit(lambda init, rows: _minimized(functools.partial(loss, rows=rows), init))
    filled = np.nan_to_num(rows)
    return {"jax.scipy and L-BFGS": _timed_loss(lambda: fit(init, filled), len(rows))}


def lbfgs_on_moments(rows: np.ndarray, build_cov: Any, init: Any) -> dict[str, Fitter]:
    """With complete rows and a free mean, a structure needs only the sample covariance."""

    def loss(params: Any, sample: Any) -> Any:
        root = jnp.linalg.cholesky(build_cov(params))
        trace = jnp.trace(jax.scipy.linalg.cho_solve((root, True), sample))
        return jnp.log(jnp.diag(root)).sum() + (trace + len(root) * np.log(2 * np.pi)) / 2

    fit = jax.jit(lambda init, sample: _minimized(functools.partial(loss, sample=sample), init))
    timer = _timed_loss(lambda: fit(init, np.cov(rows.T, bias=True)), len(rows))
    return {"numpy.cov and L-BFGS": timer}


def profiled_factors(rows: np.ndarray, k: int) -> dict[str, Fitter]:
    """Factors from the sample covariance: SciPy finds the unique variances, `eigh` the rest."""
    n, d = rows.shape

    def fit() -> float:
        sample = np.cov(rows.T, bias=True)

        def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
            scaled = sample * np.exp(-np.add.outer(logs, logs) / 2)
            values, vectors = scipy.linalg.eigh(scaled, subset_by_index=[d - k, d - 1])
            strengths = np.maximum(values - 1, 0)
            value = logs.sum() + np.trace(scaled) + (np.log1p(strengths) - strengths).sum()
            return value, 1 - np.diag(scaled) + vectors**2 @ strengths

        start = np.log(np.diag(sample) / 2)
        found = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", tol=1e-10)
        return -n / 2 * (found.fun + d * np.log(2 * np.pi))

    return {"numpy.cov and SciPy": timing(fit)} if d <= _MOST_PROFILED_COLUMNS else {}


def _in_r(package: str, code: str, table: np.ndarray, before: str = "") -> dict[str, Fitter]:
    def run(budget: float) -> Fitted | None:
        found = run_r(package, code, table, before)
        return found and Fitted(found.seconds, found.numbers[0], found.process_seconds)

    return {package: run}


def lavaan(rows: np.ndarray) -> dict[str, Fitter]:
    """Three factors of equally many columns, without standard errors or tests."""
    code = f"""
        frame <- as.data.frame(x)
        columns <- split(names(frame), rep(1:3, each = ncol(x) / 3))
        sums <- sapply(columns, paste, collapse = " + ")
        model <- paste0("f", 1:3, " =~ ", sums, collapse = "\\n")
        cfa(model, frame, missing = "{"ml" if np.isnan(rows).any() else "listwise"}", se = "none",
            test = "none", h1 = FALSE, baseline = FALSE)@loglik$loglik
    """
    return _in_r("lavaan", code, rows)


def mmrm(rows: np.ndarray, arm: np.ndarray, baseline: np.ndarray) -> dict[str, Fitter]:
    subject, visit = np.nonzero(~np.isnan(rows))
    table = np.column_stack([rows[subject, visit], subject, visit, arm[subject], baseline[subject]])
    before = """long <- data.frame(
        y = x[, 1], id = factor(x[, 2]), visit = factor(x[, 3]), arm = x[, 4], base = x[, 5])"""
    return _in_r(
        "mmrm",
        "logLik(mmrm(y ~ base + arm * visit + us(visit | id), long, reml = FALSE))",
        table,
        before,
    )


def norm(rows: np.ndarray) -> dict[str, Fitter]:
    """R's norm, to 1e-10. It states a limit of 30 columns."""
    code = """
        prepared <- prelim.norm(x)
        theta <- em.norm(prepared, showits = FALSE, criterion = 1e-10, maxits = 100000)
        unlist(getparam.norm(prepared, theta))
    """
    d = rows.shape[1]

    def run(budget: float) -> Fitted | None:
        found = run_r("norm", code, rows) if d <= 30 else None
        pair = found and (found.numbers[:d], found.numbers[d:].reshape(d, d))
        return found and Fitted(found.seconds, scored(rows)(pair), found.process_seconds)

    return {"norm": run}
