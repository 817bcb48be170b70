"""Calls that take a Gaussian: densities, their gradients, divergences and conditionals.

Each function takes a `Setting`, and gives the function that draws one case and checks it.
"""

import dataclasses
import math

import jax
import numpy as np

import mvn_jax as mvn
from tests.differential import oracle, samples
from tests.differential.oracle import allowance, assert_within
from tests.differential.structures import STRUCTURES


@dataclasses.dataclass
class Drawn:
    """A Gaussian, rounded to the route's precision."""

    mean: np.ndarray
    arrays: dict
    root: np.ndarray

    @property
    def sd(self):
        return oracle.spread(self.root)

    @property
    def amplification(self):
        return oracle.amplification(self.root)


def rounded(setting, mean, arrays):
    dtype = setting.route.dtype
    arrays = {name: array.astype(dtype).astype(float) for name, array in arrays.items()}
    root = STRUCTURES[setting.subject].root(**arrays)
    oracle.require_range(oracle.spread(root) ** 2, dtype)
    oracle.require_range((oracle.spread(root) / oracle.amplification(root)) ** 2, dtype)
    return Drawn(mean.astype(dtype).astype(float), arrays, root)


def draw_gaussian(random, setting):
    arrays = STRUCTURES[setting.subject].draw(random, setting.d)
    sd = rounded(setting, np.zeros(setting.d), arrays).sd
    offset = samples.choose(random, [0, 1, 1, 100])
    return rounded(setting, offset * sd * random.normal(size=setting.d), arrays)


def draw_rows(random, setting, gaussian, weighted=False, gaps=False):
    """Rows from the Gaussian itself, or of some awkward kind in its units."""
    n, d = setting.n, setting.d
    residuals = random.normal(size=(n, gaussian.root.shape[1])) @ gaussian.root.T
    if random.random() < 0.4:
        residuals = gaussian.sd * samples.choose(random, samples.KINDS)(random, n, d)
    rows = gaussian.mean + residuals
    return samples.spoiled(random, "", rows, setting.route.dtype, weighted, gaps)


def relative_error(setting, gaussian):
    """With gaps, a covariance or its inverse may be formed."""
    power = 2 if setting.gaps else STRUCTURES[setting.subject].power
    return allowance(setting.route.dtype, gaussian.amplification**power)


def density_limits(setting, gaussian, distances):
    logarithms = np.abs(np.log(gaussian.sd)).sum() + setting.d
    relative = relative_error(setting, gaussian)
    oracle.require_range(1 + distances, setting.route.dtype)
    return relative * (1 + distances) + allowance(setting.route.dtype) * logarithms


def logpdf(setting):
    structure = STRUCTURES[setting.subject]

    def call(rows, mask, mean, **arrays):
        mask = mask if setting.gaps else None
        return mvn.logpdf(rows, mean, **structure.keywords(**arrays), mask=mask)

    run = setting.route.runner(call)

    def check(random):
        gaussian = draw_gaussian(random, setting)
        sample = draw_rows(random, setting, gaussian, gaps=setting.gaps)
        wanted, distances = oracle.logpdf(sample.counted()[0] - gaussian.mean, gaussian.root)
        limits = density_limits(setting, gaussian, distances)
        found = run(rows=sample.rows, mask=sample.mask, mean=gaussian.mean, **gaussian.arrays)
        assert_within("logpdf", found, wanted, limits)

    return check


def gradient(setting):
    structure, dtype = STRUCTURES[setting.subject], setting.route.dtype

    def call(rows, weights, mask, mean, **arrays):
        given = {
            "weights": weights if setting.weighted else None,
            "mask": mask if setting.gaps else None,
        }

        def total(mean, arrays):
            return mvn.log_likelihood(rows, mean, **structure.keywords(**arrays), **given)

        return jax.block_until_ready(jax.value_and_grad(total, (0, 1))(mean, arrays))

    run = setting.route.runner(call)

    def check(random):
        gaussian = draw_gaussian(random, setting)
        sample = draw_rows(random, setting, gaussian, setting.weighted, setting.gaps)
        rows, weights = sample.counted()
        densities, distances = oracle.logpdf(rows - gaussian.mean, gaussian.root)
        in_means, in_cov = oracle.scores(rows - gaussian.mean, weights, gaussian.root)

        # The size of the terms that the gradient adds up, in each column's units.
        d, relative = setting.d, relative_error(setting, gaussian)
        reach = np.linalg.norm(oracle.whiten(oracle.triangular(gaussian.root), np.eye(d)), axis=0)
        in_mean_terms = reach * (weights @ np.sqrt(1 + distances))
        in_cov_terms = np.outer(reach, reach) * (weights @ (1 + distances))
        oracle.require_range(in_cov_terms, dtype)
        sizes = {name: np.abs(array) for name, array in gaussian.arrays.items()}
        if setting.subject == "precision":
            terms = {"precision": np.outer(gaussian.sd, gaussian.sd) * (weights @ (1 + distances))}
        else:
            terms = structure.pull_back(in_cov_terms, **sizes)

        value, (in_mean, in_arrays) = run(
            rows=sample.rows,
            weights=sample.weights,
            mask=sample.mask,
            mean=gaussian.mean,
            **gaussian.arrays,
        )
        limit = weights @ density_limits(setting, gaussian, distances)
        assert_within("the value", value, weights @ densities, limit)
        exact_sums = [math.fsum(column) for column in in_means.T]  # NumPy's drift down a column
        assert_within("the gradient in mean", in_mean, exact_sums, relative * in_mean_terms)
        for name, wanted in structure.pull_back(in_cov, **gaussian.arrays).items():
            limit = relative * terms[name]
            assert_within(f"the gradient in {name}", in_arrays[name], wanted, limit)

    return check


def kl(setting):
    structure, d = STRUCTURES[setting.subject], setting.d

    def call(mean, other_mean, stretch, **arrays):
        other = {name: stretch * array for name, array in arrays.items()}
        return (
            mvn.Gaussian(mean, **structure.keywords(**arrays)),
            mvn.Gaussian(other_mean, **structure.keywords(**other)),
        )

    run = setting.route.runner(call, lambda pair: pair[0].kl(pair[1]))

    def check(random):
        first, dtype = draw_gaussian(random, setting), setting.route.dtype
        step = samples.choose(random, [0, 2**-12, 2**-6, 1])
        shift = step * first.root @ random.normal(size=first.root.shape[1])
        stretched = {name: (1 + step) * array for name, array in first.arrays.items()}
        second = rounded(setting, first.mean + shift, stretched)
        wanted = oracle.divergence(first.mean - second.mean, first.root, second.root)
        # A divergence is a sum of squares, so a small one has a small error.
        relative = allowance(dtype, first.amplification**structure.power)
        limit = relative * (wanted + np.sqrt(d * wanted)) + d * relative**2
        found = run(
            mean=first.mean, other_mean=second.mean, stretch=np.array(1.0 + step), **first.arrays
        )
        assert found >= 0, f"kl is {found}"
        assert_within("kl", found, wanted, limit)

    return check


def condition(setting):
    structure, given = STRUCTURES[setting.subject], np.arange(1, setting.d, 2)

    def call(values, mean, **arrays):
        return mvn.Gaussian(mean, **structure.keywords(**arrays)).condition(given.tolist(), values)

    run = setting.route.runner(call, lambda gaussian: (gaussian.mean, gaussian.sd))

    def check(random):
        gaussian, dtype = draw_gaussian(random, setting), setting.route.dtype
        values = draw_rows(random, setting, gaussian).rows[:, given]
        residuals = values - gaussian.mean[given]
        shifts, factor = oracle.conditional(gaussian.root, given, residuals)
        reach = 1 + np.sqrt(oracle.logpdf(residuals, gaussian.root[given])[1])[:, None]
        relative = allowance(dtype, gaussian.amplification**structure.power)
        limit = relative * reach * gaussian.sd[::2] + allowance(dtype) * np.abs(gaussian.mean[::2])
        mean, sd = run(values=values, mean=gaussian.mean, **gaussian.arrays)
        assert_within("the conditional mean", mean, gaussian.mean[::2] + shifts, limit)
        wanted = np.broadcast_to(oracle.spread(factor), sd.shape)
        assert_within("the conditional sd", sd, wanted, relative * wanted)

    return check


def impute(setting):
    structure = STRUCTURES[setting.subject]

    def call(rows, mean, **arrays):
        gaussian = mvn.Gaussian(mean, **structure.keywords(**arrays))
        return mvn.impute(rows, gaussian, return_sd=True)

    run = setting.route.runner(call)

    def check(random):
        gaussian, dtype = draw_gaussian(random, setting), setting.route.dtype
        rows = draw_rows(random, setting, gaussian, gaps=True).counted()[0]
        wanted = np.where(np.isnan(rows), gaussian.mean, rows)
        wanted_sd = np.isnan(rows) * gaussian.sd
        for members, seen in oracle.patterns(rows):
            residuals = (rows - gaussian.mean)[np.ix_(members, seen)]
            shifts, factor = oracle.conditional(gaussian.root, seen, residuals)
            cells = np.ix_(members, np.setdiff1d(np.arange(setting.d), seen))
            wanted[cells] += shifts
            wanted_sd[cells] = oracle.spread(factor)
        reach = 1 + np.sqrt(oracle.logpdf(rows - gaussian.mean, gaussian.root)[1])[:, None]
        relative = allowance(dtype, gaussian.amplification**2)
        limit = relative * reach * gaussian.sd + allowance(dtype) * np.abs(gaussian.mean)
        filled, sd = run(rows=rows, mean=gaussian.mean, **gaussian.arrays)
        assert_within("the filled rows", filled, wanted, np.isnan(rows) * limit)
        assert_within("their sd", sd, wanted_sd, relative * wanted_sd)

    return check
