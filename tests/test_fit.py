import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mvn_jax as mvn
from benchmarks.data import sample
from tests.support import COMPLETE, assert_close, dataset, local_distance, python

ROWS = sample(200, 4, 100)
BEST = mvn.closed_form(ROWS)
OPTIMIZERS = {
    "natural": mvn.natural_gradient,
    "half natural": lambda: optax.chain(mvn.natural_gradient(), optax.scale(0.5)),
    "lbfgs": optax.lbfgs,
    "adam": lambda: optax.adam(0.05),
    "sgd": lambda: optax.sgd(0.3),
    "schedule": lambda: optax.chain(
        optax.clip_by_global_norm(1),
        optax.sgd(optax.warmup_cosine_decay_schedule(0, 0.4, 10, 2000)),
    ),
}


@pytest.mark.parametrize("d", [1, 7, 64, 500])
def test_the_default_fit_matches_the_closed_form_in_a_few_steps(d):
    for condition in (1, 1e6, 1e12):
        rows = sample(3 * d + 10, d, condition) * np.geomspace(1e-6, 1e6, d)
        fit, best = mvn.fit(rows), mvn.closed_form(rows)
        assert 1 <= fit.steps <= 12
        assert local_distance(fit, best.mean, best.scale_tril) < 1e-9


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_converges_and_compiles_once(name, compilations):
    fit = mvn.fit(ROWS, optimizer=OPTIMIZERS[name]())
    assert fit.status == "converged"
    assert local_distance(fit, BEST.mean, BEST.scale_tril) < 1e-9
    compilations.clear()
    rescaled = mvn.fit(
        np.tile(ROWS, (3, 1)) * [1e-6, 1, 8, 1e6],
        optimizer=OPTIMIZERS[name](),
        max_steps=3000,
        tol=1e-10,
    )
    assert compilations == []
    assert abs(rescaled.steps - fit.steps) <= fit.steps // 10


def test_optimizers_with_other_settings_are_not_confused():
    steps = [mvn.fit(ROWS, optimizer=optax.sgd(rate)).steps for rate in (0.3, 0.1)]
    assert steps[1] > 2 * steps[0]


@pytest.mark.parametrize(("mean", "variance"), [(1e6, 1), (0, 1e-12), (0, 1e12), (-1e3, 1e-6)])
@pytest.mark.parametrize("name", ["natural", "lbfgs"])
def test_any_start(name, mean, variance):
    fit = mvn.fit(
        ROWS,
        optimizer=OPTIMIZERS[name](),
        init=mvn.Gaussian(np.full(4, mean), variance * np.eye(4)),
    )
    assert local_distance(fit, BEST.mean, BEST.scale_tril) < 1e-9


def test_lbfgs_at_condition_1e8():
    assert mvn.fit(sample(1000, 64, 1e8), optimizer=optax.lbfgs()).steps < 500


@pytest.mark.parametrize("name", COMPLETE)
def test_the_documented_adam_converges_on_real_data(name):
    fit, best = (
        mvn.fit(dataset(name), optimizer=optax.adam(0.05, eps=0.05)),
        mvn.closed_form(dataset(name)),
    )
    assert fit.steps > 50
    assert local_distance(fit, best.mean, best.scale_tril) < 1e-9


@pytest.mark.usefixtures("x64")
def test_float32_stays_float32_under_x64():
    fit = mvn.fit(jnp.asarray(ROWS, jnp.float32), optimizer=optax.lbfgs())
    assert isinstance(fit.cov, jax.Array)
    assert fit.cov.dtype == fit.log_likelihood.dtype == np.float32
    assert local_distance(fit, BEST.mean, BEST.scale_tril) < 1e-4


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"max_steps": 1}, "out of steps"),
        ({"optimizer": optax.sgd(1e-9), "max_steps": 100}, "out of steps"),
        ({"optimizer": optax.sgd(0.0)}, "stalled"),
        ({"optimizer": optax.sgd(1e6)}, "non-finite"),
    ],
)
def test_each_failure_has_its_status(options, status):
    fit = mvn.fit(ROWS, throw=False, **options)
    assert (fit.status, fit.converged) == (status, False)
    assert np.isfinite(fit.cov).all()
    with pytest.raises(mvn.ConvergenceError, match=status):
        mvn.fit(ROWS, **options)


def test_a_tolerance_below_rounding_stalls():
    rows = sample(200, 20, 100)  # with few columns the gradient may round to exactly zero
    with pytest.raises(mvn.ConvergenceError, match="stalled"):
        mvn.fit(rows, tol=1e-30)


def test_precision_limit():
    rows = jnp.asarray(ROWS + np.array([2e4, 0, 0, 0]))
    assert (
        mvn.fit(rows, throw=False).status
        == jax.jit(mvn.fit)(rows).status
        == mvn.Status.PRECISION_LIMIT
    )
    with pytest.raises(mvn.ConvergenceError, match="use float64"):
        mvn.fit(rows)


def test_under_jit_and_vmap_the_status_carries_the_cause():
    batch = jnp.asarray(np.stack([ROWS, ROWS * [1, 0, 1, 1], np.where(ROWS > 2, np.nan, ROWS)]))
    fits = jax.jit(jax.vmap(mvn.fit))(batch)
    assert fits.status.tolist() == [
        mvn.Status.CONVERGED,
        mvn.Status.NO_MAXIMUM,
        mvn.Status.NON_FINITE,
    ]
    assert fits.converged.tolist() == [True, False, False]
    assert np.isnan(fits.cov[1:]).all()
    first = jax.tree.map(lambda leaf: leaf[0], fits)
    assert_close(first.cov, BEST.cov, 1e-5)
    assert mvn.verify(batch[0], first).verdict == "global maximum"
    assert "converged" in str(first)


def test_host_data_and_constants_inside_jit():
    x = jnp.asarray(ROWS)
    assert_close(jax.jit(lambda: mvn.fit(x).cov)(), BEST.cov, 1e-5)
    assert_close(jax.jit(lambda: mvn.fit(ROWS).cov)(), BEST.cov, 1e-5)
    starts = jax.vmap(lambda mean: mvn.fit(ROWS, init=mvn.Gaussian(mean, jnp.eye(4))).cov)(x[:2])
    assert_close(starts[1], BEST.cov, 1e-5)


def test_history_and_its_plot(tmp_path):
    fit = mvn.fit(ROWS, optimizer=optax.sgd(0.3), history=True)
    assert len(fit.history.log_likelihood) == fit.steps + 1
    assert (
        fit.history.log_likelihood[-1] == fit.log_likelihood > fit.history.log_likelihood[0] + 100
    )
    assert fit.history.gradient_norm[-1] <= 1e-10 < fit.history.gradient_norm[-2]
    figure = mvn.plot_convergence({r"$\broken{": fit, "_natural": mvn.fit(ROWS, history=True)})
    figure.savefig(tmp_path / "plot.png")
    assert [len(axes.lines) for axes in figure.axes] == [2, 2]
    assert len(figure.axes[1].get_legend().get_texts()) == 2
    with pytest.raises(ValueError, match="history=True"):
        mvn.plot_convergence({"plain": mvn.fit(ROWS)})


@pytest.mark.usefixtures("x64")
@given(seed=st.integers(0, 999))
def test_fits_follow_row_order_units_and_affine_maps(seed):
    random = np.random.default_rng(seed)
    matrix = (random.standard_normal((4, 4)) + 3 * np.eye(4)) * 10.0 ** random.integers(
        -6, 7, (4, 1)
    )
    shift = matrix @ random.standard_normal(4)
    fit = mvn.fit(random.permutation(ROWS) @ matrix.T + shift)
    factor = np.linalg.qr((matrix @ BEST.scale_tril).T, mode="r").T
    assert local_distance(fit, matrix @ BEST.mean + shift, factor * np.sign(np.diag(factor))) < 1e-9
    jacobian = len(ROWS) * np.linalg.slogdet(matrix)[1]
    assert fit.log_likelihood + jacobian == pytest.approx(mvn.fit(ROWS).log_likelihood, abs=1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "diagonal"}, "must be a Model"),
        ({"optimizer": optax.adam}, "optax transformation"),
        ({"init": mvn.Gaussian([0], [[1]])}, "4 columns"),
        ({"init": (np.zeros(4), np.eye(4))}, "Gaussian"),
        ({"tol": -1}, "tol"),
        ({"max_steps": 2.5}, "max_steps"),
        ({"starts": 0}, "starts"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mvn.fit(ROWS, **options)


def test_using_the_package_changes_no_setting_and_loads_no_extra():
    code = """
import sys, jax
before = dict(jax.config.values)
import mvn_jax as mvn
[getattr(mvn, name) for name in mvn.__all__]
mvn.fit([0.0, 1.0])
assert before.items() <= dict(jax.config.values).items()
print(sorted({"matplotlib", "pyarrow", "pandas", "sklearn", "tqdm"} & set(sys.modules)))
"""
    assert python("-c", code) == "[]\n"
