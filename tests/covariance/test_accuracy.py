"""float32 in awkward units, with tiny variances, and between Gaussians that nearly agree."""

import dataclasses

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from mvn_jax import covariance
from tests.covariance.test_structures import NAMES, D, make
from tests.support import assert_close, observed_logpdf

LEFT_UNITS, RIGHT_UNITS = np.array([1e-6, 1e6]), np.array([1e-6, 1, 1e6])
UNITS = np.kron(LEFT_UNITS, RIGHT_UNITS)
BUILT_IN = NAMES[:-1]


def float32(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), tree)


def float64(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def in_units(structure):
    factors = {
        "variances": UNITS**2,
        "factor": UNITS[:, None],
        "spread": UNITS,
        "left": np.outer(LEFT_UNITS, LEFT_UNITS),
        "right": np.outer(RIGHT_UNITS, RIGHT_UNITS),
        "matrix": np.outer(UNITS, UNITS),
        "inverse": 1 / np.outer(UNITS, UNITS),
    }
    changes = {
        name: vars(structure)[name] * factors[name] for name in vars(structure).keys() & factors
    }
    return dataclasses.replace(structure, **changes)


def exact_divergence(ours, theirs):
    """Of the matrices that the stored numbers stand for."""

    def matrix(structure):
        exact = jax.tree.map(lambda leaf: np.vectorize(mpmath.mpf, "O")(float64(leaf)), structure)
        if isinstance(structure, mvn.LowRank):
            return mpmath.matrix(exact.factor @ exact.factor.T + np.diag(exact.variances))
        return mpmath.matrix(float64(structure).dense())

    with mpmath.workdps(50):
        ratio = matrix(theirs) ** -1 * matrix(ours)
        trace = sum(ratio[j, j] - 1 for j in range(ratio.rows))
        return float(trace - mpmath.log(mpmath.det(ratio))) / 2


def divergence(ours, theirs):
    mean = jnp.zeros(ours.width, jnp.float32)
    return float(mvn.Gaussian(mean, ours).kl(mvn.Gaussian(mean, theirs)))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_small_divergence_keeps_its_digits_in_any_units(name):
    theirs = float32(in_units(make(name)))
    for step in (0, 1e-3, 0.3):
        ours = jax.tree.map(lambda leaf, step=step: leaf * np.float32(1 - step), theirs)
        wanted = exact_divergence(*(float64(each) for each in map(out_of_units, (ours, theirs))))
        assert divergence(ours, theirs) == pytest.approx(wanted, rel=5e-3, abs=1e-12)


def out_of_units(structure):
    ones = jax.tree.map(np.ones_like, float64(structure))
    return jax.tree.map(np.divide, float64(structure), in_units(ones))


@pytest.mark.slow
def test_a_posterior_that_has_all_but_collapsed_to_its_prior():
    d, random = 256, np.random.default_rng(0)
    variances = float32(1 + 1e-4 * random.standard_normal(d))
    factor = float32(1e-3 * random.standard_normal((d, 2)))
    prior = mvn.Diagonal(np.ones(d, np.float32))
    for ours, theirs in [
        (mvn.Diagonal(variances), prior),
        (mvn.LowRank(factor, variances), prior),
        (prior, mvn.LowRank(factor, variances)),
        (mvn.Diagonal(variances), covariance.Dense(prior.dense())),
    ]:
        ratios = np.linalg.eigvals(np.linalg.solve(*(float64(s).dense() for s in (theirs, ours))))
        wanted = (ratios.real - 1 - np.log(ratios.real)).sum() / 2
        assert divergence(ours, theirs) == pytest.approx(wanted, rel=5e-3)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("first", "second"),
    [("diagonal",) * 2, ("kronecker",) * 2, ("low rank",) * 2, ("diagonal", "dense"),
     ("low rank, no noise", "dense")],
)  # fmt: skip
def test_the_slopes_of_a_divergence(first, second):
    def literal(ours, theirs):
        ratio = jnp.linalg.solve(theirs.dense(), ours.dense())
        return (jnp.trace(ratio) - D - jnp.linalg.slogdet(ratio)[1]) / 2

    def fast(ours, theirs):
        return mvn.Gaussian(np.zeros(D), ours).kl(mvn.Gaussian(np.zeros(D), theirs))

    pair = make(first), jax.tree.map(lambda leaf: leaf[1], make(second, (2,)))
    found, wanted = (jax.jit(jax.value_and_grad(f, (0, 1)))(*pair) for f in (fast, literal))
    assert_close(found, wanted, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("share", [0, 0.3])
def test_second_derivatives_do_not_depend_on_the_units(name, share):
    rows = with_gaps(sample(20, D), share)
    mask = ~np.isnan(rows) if share else None

    @jax.jit
    def derivatives(rows, structure):
        def total(stretches):
            stretched = jax.tree.map(jnp.multiply, structure, stretches)
            return mvn.log_likelihood(rows, jnp.zeros(D), stretched, mask=mask)

        ones = jax.tree.map(jnp.ones_like, structure)
        return jax.jvp(jax.grad(total), (ones,), (ones,))

    structure = jax.tree.map(lambda leaf: np.where(abs(leaf) < 1e-20, 0, leaf), make(name))
    wanted = derivatives(*float32((rows, structure)))
    assert_close(derivatives(*float32((rows * UNITS, in_units(structure)))), wanted, 1e-3)


@pytest.mark.parametrize("small", [slice(None), slice(4), slice(5)])
def test_more_tiny_variances_than_factors(small):
    random, (d, k) = np.random.default_rng(0), (12, 3)
    factor, variances = random.standard_normal((d, k)), np.ones(d)
    variances[small] = 1e-8
    structure = float32(mvn.LowRank(factor, variances))
    noise = variances**0.5 * random.standard_normal((50, d))
    rows = float32(random.standard_normal((50, k)) @ factor.T + noise)
    wanted = observed_logpdf(float64(rows), np.zeros(d), float64(structure).dense())
    assert abs(mvn.logpdf(rows, np.zeros(d, np.float32), structure) - wanted).max() < 0.02

    gaussian = mvn.Gaussian(jnp.zeros(d), structure)
    root = np.linalg.cholesky(float64(structure).dense())
    np.testing.assert_allclose(np.diag(gaussian.scale_tril), np.diag(root), rtol=0.01)


def test_one_factor_matrix_with_a_batch_of_variances():
    structure = mvn.LowRank(make("low rank").factor, make("diagonal", (3,)).variances)
    found, wanted = (
        mvn.Gaussian(np.zeros(D), cov).condition([0, 4, 5], [1.0, 2, 3])
        for cov in (structure, structure.dense())
    )
    assert_close((found.mean, found.cov), (wanted.mean, wanted.cov), 1e-12)


@pytest.mark.parametrize("d", [48, 49])
def test_the_number_of_columns_does_not_decide_whether_a_factor_model_converges(d):
    random = np.random.default_rng(0)
    common = random.standard_normal((400, 2)) @ random.standard_normal((2, d))
    noise = random.standard_normal((400, d))
    for size in (1e-5, 2e-6):
        fit = mvn.fit(common + size * noise, mvn.models.factor(2), max_steps=50)
        assert np.mean(fit.params["unique_variances"]) == pytest.approx(size**2, rel=0.1, abs=0)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "share"),
    [(mvn.models.factor(2), 0), (mvn.models.ar1(heterogeneous=True), 0), (None, 0.15)],
)
def test_a_traced_fit_in_mixed_units(model, share):
    random, loadings = np.random.default_rng(3), np.kron(np.eye(2), np.ones((3, 1))) * 0.8 + 0.15
    rows = random.standard_normal((240, 2)) @ loadings.T + 0.6 * random.standard_normal((240, D))
    mask = random.random(rows.shape) > share if share else None
    wanted = mvn.fit(rows, model, mask=mask)
    found = jax.jit(lambda rows, mask: mvn.fit(rows, model, mask=mask))(float32(rows * UNITS), mask)
    assert_close(float64(found.cov) / np.outer(UNITS, UNITS), wanted.cov, 1e-4)
    assert found.n_parameters == wanted.n_parameters


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_slopes_of_solving_do_not_depend_on_the_units(name):
    @jax.jit
    def slopes(rows, structure):
        return jax.jvp(lambda moved: (moved.solve(rows) * rows).sum(), (structure,), (structure,))

    rows, structure = sample(3, D), jax.tree.map(lambda a: a * (abs(a) > 1e-20), make(name))
    wanted = slopes(*float32((rows, structure)))
    assert_close(slopes(*float32((rows * UNITS, in_units(structure)))), wanted, 1e-4)


def test_conditioning_on_columns_with_almost_no_noise_keeps_the_spread_that_is_left():
    random = np.random.default_rng(0)
    for _ in range(20):
        factor, variances = float32((random.normal(size=(8, 3)), random.uniform(1e-8, 2e-7, 8)))
        dense = mvn.LowRank(*float64((factor, variances))).dense()
        wanted = np.sqrt(np.diag(np.linalg.inv(np.linalg.inv(dense)[4:, 4:])))
        gaussian = mvn.Gaussian(jnp.zeros(8), mvn.LowRank(jnp.array(factor), jnp.array(variances)))
        found = gaussian.condition([0, 1, 2, 3], jnp.zeros(4)).sd
        np.testing.assert_allclose(found, wanted, rtol=5e-3)


def test_a_small_divergence_survives_a_product_that_is_fused_into_it():
    def divergence(stretch, factor, variances):
        before, after = (mvn.LowRank(s * factor, s * variances) for s in (1, stretch))
        return mvn.Gaussian(0 * variances, before).kl(mvn.Gaussian(0 * variances, after))

    random, fused = np.random.default_rng(0), jax.jit(divergence)
    for _ in range(10):
        arrays = float32((1 + 2**-12, random.normal(size=(3, 2)), random.uniform(0.5, 1, 3)))
        assert fused(*arrays) == pytest.approx(divergence(*float64(arrays)), rel=3e-3)


@pytest.mark.parametrize("noise", [1e-5, 1e-9])
def test_low_rank_with_gaps_resolves_two_columns_that_differ_by_little_noise(noise):
    random = np.random.default_rng(0)
    factor = float32(random.standard_normal((8, 3))[[0, 0, 2, 3, 4, 5, 6, 7]])
    cov = mvn.LowRank(factor, float32(np.array([noise] * 2 + [1] * 6)))
    rows = float32(mvn.Gaussian(np.zeros(8), cov).sample(jax.random.key(0), (20,)))
    mask = random.random(rows.shape) > 0.2
    found = mvn.logpdf(jnp.asarray(rows), jnp.zeros(8), cov, mask=mask)

    dense = float64(cov).dense()
    for row, seen, value in zip(float64(rows), mask, found, strict=True):
        with jax.enable_x64(True):
            wanted = mvn.reference.logpdf(row[seen], 0 * row[seen], dense[seen][:, seen])
        # Rounding a row moves it by about 1e-7, against noise of the spread noise**0.5.
        assert abs(float(value) - float(wanted)) < 2e-6 / noise**0.5


@pytest.mark.parametrize("d", [2, 8])
def test_equal_roundings_do_not_pile_up_in_a_sum_under_few_factors(d):
    rows, cov = np.full((100_000, d), 0.37, np.float32), mvn.LowRank(np.ones((d, 1)), np.ones(d))
    found = jax.value_and_grad(mvn.log_likelihood, 1)(rows, jnp.zeros(d), cov)
    row, dense = rows[0].astype(float), cov.dense()
    value = observed_logpdf(row[None], 0 * row, dense)[0]
    assert_close(found, (len(rows) * value, len(rows) * np.linalg.solve(dense, row)), 3e-5)


@pytest.mark.parametrize("unit", [1e-13, 1e13])
@pytest.mark.parametrize("low_rank", [False, True])
def test_a_sum_of_squares_may_overflow_where_its_distance_does_not(low_rank, unit):
    rows, variances = unit * jnp.array([[1e8, -1e8], [1.0, 2.0]]), jnp.full(2, unit**2)
    cov = mvn.LowRank(jnp.full((2, 1), unit), variances) if low_rank else mvn.Diagonal(variances)
    assert mvn.log_likelihood(rows, np.zeros(2), cov) == pytest.approx(-1e16, rel=1e-5)
    assert mvn.logpdf(rows, np.zeros(2), cov)[0] == pytest.approx(-1e16, rel=1e-5)
    if unit > 1:  # or the gradient itself is out of range
        slopes = jax.grad(mvn.log_likelihood, 2)(rows, np.zeros(2), cov).variances
        np.testing.assert_allclose(slopes, 5e15 / unit**2, rtol=1e-5)


def test_junk_whose_square_is_only_just_finite_leaves_the_hessian_alone():
    rows, weights = jnp.asarray(sample(7, 4)), jnp.arange(7.0)

    @jax.jit
    @jax.hessian
    def hessian(variances, rows):
        cov = mvn.LowRank(jnp.ones((4, 1)), variances)
        return mvn.log_likelihood(rows, np.zeros(4), cov, weights=weights)

    variances = jnp.array([0.1, 0.5, 1, 2])
    for junk in np.geomspace(1e17, 1e20, 13):
        assert_close(hessian(variances, rows.at[0].set(junk)), hessian(variances, rows), 1e-5)
