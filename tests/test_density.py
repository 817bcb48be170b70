import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import multivariate_normal as jax_normal
from scipy.stats import multivariate_normal

import mvn_jax as mvn
from benchmarks.data import sample, scale_tril, with_gaps
from mvn_jax import reference
from tests.support import assert_close, observed_gradients, observed_logpdf

pytestmark = pytest.mark.usefixtures("x64")

TO_COV = {
    "cov": lambda matrix: (matrix + matrix.T) / 2,
    "scale_tril": lambda matrix: jnp.tril(matrix) @ jnp.tril(matrix).T,
    "precision": lambda matrix: jnp.linalg.inv((matrix + matrix.T) / 2),
}


def problem(n, d, kind="cov"):
    factor = scale_tril(d, 20, seed=1)
    matrices = {"cov": factor @ factor.T, "scale_tril": factor + np.triu(np.ones((d, d)), 1)}
    matrices["precision"] = np.linalg.inv(matrices["cov"])
    return sample(n, d), np.linspace(0, 1, d), matrices[kind]


def derivatives(function, *arguments):
    """The value, and first and second derivatives in both modes, for all and for some arguments."""
    random = np.random.default_rng(0)
    directions = tuple(random.standard_normal(np.shape(argument)) for argument in arguments)

    def of(function, point, direction):
        every = tuple(range(len(point)))

        def slope(*point):
            return jax.jvp(function, point, direction)[1]

        def projected(*point):
            return sum(map(jnp.vdot, jax.grad(function, every)(*point), direction))

        return (
            function(*point),
            jax.jvp(jax.grad(function, every), point, direction),
            jax.jvp(slope, point, direction),
            jax.grad(projected, every)(*point),
        )

    def both(rows, mean, matrix, *rest):
        in_params = of(
            lambda mean, matrix: function(rows, mean, matrix, *rest),
            (mean, matrix),
            directions[1:3],
        )
        return in_params, of(function, (rows, mean, matrix, *rest), directions)

    return jax.jit(both)(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "n", "d"),
    [("cov", 2, 3), ("precision", 41, 5), ("scale_tril", 90_001, 3), ("cov", 20_011, 53)],
)
def test_derivatives_agree_with_the_literal_formula(kind, n, d):
    arguments = problem(n, d, kind)
    fast = derivatives(
        lambda x, mean, matrix: mvn.log_likelihood(x, mean, **{kind: matrix}), *arguments
    )
    literal = derivatives(
        lambda x, mean, matrix: reference.log_likelihood(x, mean, TO_COV[kind](matrix)), *arguments
    )
    assert_close(fast, literal, 1e-10)


def test_derivatives_in_the_weights_hold_at_zero_too():
    arguments = (*problem(30_011, 9), np.arange(30_011) % 3 / 2)
    fast = derivatives(
        lambda x, mean, cov, w: mvn.log_likelihood(x, mean, cov, weights=w), *arguments
    )
    literal = derivatives(
        lambda x, mean, cov, w: reference.log_likelihood(x, mean, TO_COV["cov"](cov), w), *arguments
    )
    assert_close(fast, literal, 1e-10)


def test_logpdf_has_the_derivatives_of_jax_scipy():
    def curved(density):
        return lambda *arguments: jnp.sin(density(*arguments)).sum()

    arguments = problem(30_011, 9)
    assert_close(
        derivatives(curved(mvn.logpdf), *arguments),
        derivatives(curved(jax_normal.logpdf), *arguments),
        1e-10,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "d"),
    [(1, 1), (300_007, 1), (40_001, 2), (33_001, 8), (20_011, 17), (2_203, 130), (1_801, 610)],
)
def test_values_agree_with_scipy(n, d):
    rows, mean, cov = problem(n, d)
    wanted = np.atleast_1d(multivariate_normal.logpdf(rows, mean, cov))
    assert_close(mvn.logpdf(rows, mean, cov), wanted, 1e-12)
    value, gradients = jax.value_and_grad(mvn.log_likelihood, (1, 2))(rows, mean, cov)
    assert_close((value, mvn.log_likelihood(rows, mean, cov)), 2 * (wanted.sum(),), 1e-12)
    assert_close(
        gradients,
        (reference.mean_gradient(rows, mean, cov), reference.cov_gradient(rows, mean, cov)),
        1e-10,
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ((), (), ()),
        ((5,), (), ()),
        ((5, 2), (), ()),
        ((3,), (3,), ()),
        ((4, 3), (3,), ()),
        ((3,), (3,), (3, 3)),
        ((3,), (7, 3), (3, 3)),
        ((2, 9, 3), (9, 3), (3, 3)),
        ((0, 3), (3,), (3, 3)),
        ((6, 3), (3,), (6, 3, 3)),
        ((6, 9), (9,), (6, 9, 9)),
        ((40, 1, 9), (2, 9), (2, 9, 9)),
        ((40, 1, 2), (4, 2), (4, 2, 2)),
    ],
)
def test_logpdf_broadcasts_like_jax_scipy(shapes):
    x, mean, root = map(np.random.default_rng(0).standard_normal, shapes)
    cov = root @ root.mT + np.eye(root.shape[-1]) if root.ndim else 1 + root**2
    np.testing.assert_allclose(
        mvn.logpdf(x, mean, cov), jax_normal.logpdf(x, mean, cov), rtol=1e-11, strict=True
    )


def test_vmap_over_every_argument():
    arguments = [np.stack([a, 2 * a]) for a in problem(30_011, 9)]
    for axes in [(0, 0, 0), (None, 0, 0), (0, None, None)]:
        given = [a if axis == 0 else a[0] for a, axis in zip(arguments, axes, strict=True)]
        fast, literal = (
            jax.jit(jax.vmap(jax.value_and_grad(function, (1, 2)), axes))(*given)
            for function in (mvn.log_likelihood, reference.log_likelihood)
        )
        assert_close(fast, literal, 1e-10)


def test_a_row_a_column_a_mean_per_row_and_a_summary():
    rows, mean, cov = problem(20, 3)
    assert_close(
        mvn.log_likelihood(rows[0], mean, cov),
        multivariate_normal.logpdf(rows[0], mean, cov),
        1e-13,
    )
    column = multivariate_normal.logpdf(rows[:, 0], 0.5, 2.0).sum()
    assert_close(mvn.log_likelihood(rows[:, 0], [0.5], [[2.0]]), column, 1e-13)
    assert_close(mvn.log_likelihood(rows[:, 0], np.full(20, 0.5), 2.0), column, 1e-13)
    assert_close(
        mvn.log_likelihood(rows, rows[::-1], cov),
        observed_logpdf(rows, rows[::-1], cov).sum(),
        1e-13,
    )
    hessian = jax.hessian(mvn.log_likelihood, (1, 2))
    assert_close(hessian(mvn.summarize(rows), mean, cov), hessian(rows, mean, cov), 1e-11)


@pytest.mark.parametrize("d", [3, 12])
def test_invalid_values_give_nan_and_stay_in_their_row(d):
    rows, mean, cov = problem(50, d)
    for kind in ("cov", "precision"):
        assert np.isnan(mvn.log_likelihood(rows, mean, **{kind: -cov}))
    assert np.isnan(mvn.logpdf(rows, mean, -cov, mask=np.zeros((50, d), bool))).all()
    rows[7, 1] = np.nan
    assert np.flatnonzero(np.isnan(mvn.logpdf(rows, mean, cov))).tolist() == [7]


def test_dtypes_follow_jax():
    rows, mean, cov = (a.astype(np.float32) for a in problem(50, 3))
    assert mvn.log_likelihood(rows, mean, cov, weights=np.ones(50)).dtype == np.float32
    assert mvn.logpdf(rows, mean, cov, mask=rows > 0).dtype == np.float32
    assert mvn.logpdf(rows, mean, 2.0).dtype == np.float32
    assert mvn.logpdf(rows, mean.astype(float), cov).dtype == np.float64
    assert mvn.logpdf([1, 2], [0, 0], [[1, 0], [0, 1]]).dtype == np.float64


@pytest.mark.parametrize("n", [9, 40_001])
def test_weights_count_rows(n):
    rows, mean, cov = problem(n, 3)
    counts = np.arange(n) % 3
    wanted = jax.value_and_grad(mvn.log_likelihood, (1, 2))(rows.repeat(counts, 0), mean, cov)
    rows[0], rows[3], rows[6] = np.nan, np.inf, 1e300
    weighted = jax.value_and_grad(
        lambda *args: mvn.log_likelihood(rows, *args, weights=counts), (0, 1)
    )
    assert_close(weighted(mean, cov), wanted, 1e-11)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_invalid_weights_raise_or_give_nan_under_jit(bad):
    arguments, weights = problem(20, 3), np.where(np.arange(20) == 4, bad, 1)
    with pytest.raises(ValueError, match="row index 4"):
        mvn.log_likelihood(*arguments, weights=weights)
    assert np.isnan(jax.jit(mvn.log_likelihood)(*arguments, weights=weights))


@given(seed=st.integers(0, 999), share=st.floats(0, 0.95), condition=st.sampled_from([1, 1e4, 1e8]))
def test_masks_marginalize(seed, share, condition):
    rows, factor = (
        with_gaps(sample(30, 5, condition, seed), share, seed),
        scale_tril(5, condition, seed),
    )
    mean, cov, mask = np.ones(5), factor @ factor.T, ~np.isnan(rows)
    tolerance = 1e-13 + 1e-15 * condition
    assert_close(
        mvn.logpdf(rows, mean, cov, mask=mask), observed_logpdf(rows, mean, cov), 10 * tolerance
    )
    gradients = jax.grad(lambda *args: mvn.log_likelihood(rows, *args, mask=mask), (0, 1))(
        mean, cov
    )
    assert_close(gradients, observed_gradients(rows, mean, cov), 10 * tolerance)


def test_masked_cells_cannot_reach_any_derivative():
    rows, _, cov = problem(3_001, 10)  # more rows than are taken at once
    mask = ~np.isnan(with_gaps(rows, 0.4))
    results = [
        derivatives(
            lambda *args: mvn.log_likelihood(*args, mask=mask),
            np.where(mask, rows, junk),
            np.where(mask, rows[::-1], junk),
            cov,
        )
        for junk in (0.0, np.array([np.nan, np.inf] * 5))
    ]
    assert_close(*results, 0)
    assert_close(
        results[0][0][0],
        observed_logpdf(np.where(mask, rows, np.nan), rows[::-1], cov).sum(),
        1e-12,
    )


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.ones((5, 2)), np.ones(2)), {}, "exactly one"),
        ((np.ones((5, 2)), np.ones(2), np.eye(2)), {"precision": np.eye(2)}, "exactly one"),
        ((np.ones((5, 3)), np.ones(2), np.eye(2)), {}, "shape"),
        ((np.ones((5, 2)), np.ones(2), np.ones(2)), {}, "shape"),
        ((np.ones((5, 2)) * 1j, np.ones(2), np.eye(2)), {}, "complex"),
        ((np.ones((5, 2)), np.ones(2), np.eye(2)), {"mask": np.ones((4, 2), bool)}, "mask"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    for function in (mvn.logpdf, mvn.log_likelihood):
        with pytest.raises(ValueError, match=message):
            function(*arguments, **options)


def test_scale_tril_round_trip():
    raw = np.random.default_rng(0).standard_normal((4, 3, 3))
    assert_close(mvn.from_scale_tril(mvn.to_scale_tril(raw)), np.tril(raw), 1e-15)
    gradient = jax.grad(lambda raw: mvn.to_scale_tril(raw).sum())(
        raw + np.triu(np.full((3, 3), np.inf), 1)
    )
    assert_close(gradient, np.tri(3, k=-1) + np.eye(3) * np.exp(raw), 1e-15)


def test_the_gradient_needs_no_memory_per_row():
    shapes = [
        jax.ShapeDtypeStruct(shape, float) for shape in [(10**7 + 19, 256), (256,), (256, 256)]
    ]
    program = jax.jit(jax.value_and_grad(mvn.log_likelihood, (1, 2))).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 64e6
    assert (
        jax.jit(mvn.summarize).lower(shapes[0]).compile().memory_analysis().temp_size_in_bytes
        < 64e6
    )


def test_log_likelihood_sums_over_any_batch_axes():
    rows, mean, cov = problem(24, 3)
    weights, shape = np.arange(24.0), (2, 3, 4)
    wanted = weights @ multivariate_normal.logpdf(rows, mean, cov)
    for matrix in (cov, np.broadcast_to(cov, (3, 1, 3, 3))):
        found = mvn.log_likelihood(
            rows.reshape(*shape, 3), mean, matrix, weights=weights.reshape(shape)
        )
        assert_close(found, wanted, 1e-13)


@pytest.mark.parametrize("junk", [0.0, np.nan, -1.0])
def test_a_row_of_weight_zero_may_hold_any_covariance(junk):
    rows, mean, cov = problem(4, 3)
    weights, covs = np.array([1.0, 2, 0, 0]), np.stack([cov, cov, cov, junk * cov])

    def total(mean, covs, weights):
        return mvn.log_likelihood(rows, mean, covs, weights=weights)

    value, (in_mean, in_covs, in_weights) = jax.value_and_grad(total, (0, 1, 2))(
        mean, covs, weights
    )
    densities = multivariate_normal.logpdf(rows, mean, cov)
    assert_close((value, in_weights[:3]), (weights @ densities, densities[:3]), 1e-13)
    assert_close(in_mean, np.linalg.solve(cov, weights @ (rows - mean)), 1e-12)
    assert np.isfinite(in_covs).all() and not in_covs[2:].any()


@pytest.mark.parametrize(("d", "share"), [(3, 0.3), (20, 0.05), (20, 0.9), (70, 0.1), (70, 0.55)])
def test_masks_of_any_density(d, share):
    rows, mean, cov = problem(300, d)
    rows = with_gaps(rows, share)
    rows[5] = np.nan
    total = jax.value_and_grad(
        lambda *args: mvn.log_likelihood(rows, *args, mask=rows == rows), (0, 1)
    )
    wanted = observed_logpdf(rows, mean, cov).sum(), observed_gradients(rows, mean, cov)
    assert_close(total(mean, cov), wanted, 1e-11)


def test_a_mask_costs_an_ill_conditioned_factor_no_digits():
    factor = np.array([[1, 0, 0], [1.8, 1e-9, 0], [0.8, 0.1, 0.6]])
    rows = np.random.default_rng(0).standard_normal((2, 3)) @ factor.T
    mask = np.array([[False, False, True], [True, True, True]])
    wanted = [
        multivariate_normal.logpdf(rows[0, 2], 0, 1.01),
        mvn.logpdf(rows[1], np.zeros(3), scale_tril=factor),
    ]
    assert_close(
        mvn.logpdf(rows, np.zeros(3), scale_tril=factor, mask=mask), np.array(wanted), 1e-7
    )
