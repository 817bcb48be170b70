"""Calls that reduce complete rows: `summarize`, `merge` and `closed_form`."""

import numpy as np

import mvn_jax as mvn
from tests.differential import objectives, oracle, samples
from tests.differential.oracle import allowance, assert_within


def draw(random, setting):
    dtype = setting.route.dtype
    sample = samples.draw_sample(random, setting.n, setting.d, dtype, setting.weighted)
    mean, root = oracle.moments(*sample.counted())
    oracle.require_range(oracle.spread(root) ** 2, dtype)
    return sample, mean, root


def assert_moments(setting, found_mean, found_cov, mean, root):
    """Right for rows that differ from the given ones by a few roundings."""
    relative, sd = allowance(setting.precision, np.sqrt(setting.d)), oracle.spread(root)
    moved = relative * (sd + np.abs(mean))
    limit = np.outer(moved, sd + moved)
    # A matrix product adds up runs of 256 terms. Where values repeat, every rounding of a run can
    # go the same way.
    limits = np.finfo(setting.precision)
    limit += limit.T + min(setting.n, 256) * limits.eps / 2 * np.outer(sd, sd) + limits.tiny
    assert_within("the mean", found_mean, mean, moved)
    assert_within("the covariance", found_cov, root @ root.T, limit)


def reduction(setting, call):
    run = setting.route.runner(call, lambda summary: (summary.n, summary.mean, summary.cov))

    def check(random):
        sample, mean, root = draw(random, setting)
        n, found_mean, found_cov = run(rows=sample.rows, weights=sample.weights)
        assert_within("n", n, sample.weights.sum(), allowance(setting.precision) * n)
        assert_moments(setting, found_mean, found_cov, mean, root)

    return check


def summarize(setting):
    def call(rows, weights):
        return mvn.summarize(rows, weights=weights if setting.weighted else None)

    return reduction(setting, call)


def merge(setting):
    def call(rows, weights):
        cut = 1 + len(rows) // 3
        return mvn.summarize(rows[:cut]).merge(mvn.summarize(rows[cut:]))

    return reduction(setting, call)


def stream(setting):
    def chunks(rows):
        buffer = np.empty_like(rows[: 1 + len(rows) // 7])
        for start in range(0, len(rows), len(buffer)):
            part = rows[start : start + len(buffer)]
            buffer[: len(part)] = part
            yield buffer[: len(part)]

    return reduction(setting, lambda rows, weights: mvn.summarize(chunks(rows)))


def closed_form(setting):
    def call(rows, weights):
        options = objectives.OPTIONS[setting.objective]
        return mvn.closed_form(rows, weights=weights if setting.weighted else None, **options)

    run = setting.route.runner(call, lambda found: (found.mean, found.cov, found.scale_tril))

    def check(random):
        sample, mean, root = draw(random, setting)
        if setting.objective:
            made_up = np.sqrt(objectives.STRENGTH * (root**2).sum() / setting.d) * np.eye(setting.d)
            root = np.hstack([np.sqrt(1 - objectives.STRENGTH) * root, made_up])
        growth = oracle.amplification(root, oracle.spread(root) + np.abs(mean))
        try:
            found_mean, found_cov, factor = run(rows=sample.rows, weights=sample.weights)
            refused = np.isnan(found_cov).all()
        except (mvn.NoMaximumError, mvn.ConvergenceError):
            refused = True
        if refused:
            near_rounding = growth * np.finfo(setting.route.dtype).eps > 1e-3
            assert near_rounding, f"no estimate, at an amplification of only {growth:.1e}"
            return
        assert growth < 1e15, "an estimate for singular data"
        assert_moments(setting, found_mean, found_cov, mean, root)
        stretch = oracle.whiten(oracle.triangular(root), factor.astype(float))
        limit = allowance(setting.precision, growth)
        assert_within("the whitened factor", stretch, np.eye(setting.d), limit)

    return check
