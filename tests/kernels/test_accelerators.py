"""What can be known about GPUs and TPUs without one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mvn_jax as mvn
from benchmarks.data import sample, scale_tril
from mvn_jax import reference
from mvn_jax._data import devices
from mvn_jax._kernels import accelerator, blocks, passes
from tests.support import assert_close


def with_gradient(function):
    def total(*arguments):
        return sum(leaf.sum() for leaf in jax.tree.leaves(function(*arguments)))

    return lambda *arguments: (
        function(*arguments),
        jax.grad(total, (0, 1, 2))(*arguments),
        jax.jvp(
            lambda *params: jax.grad(total, (1, 2))(arguments[0], *params),
            arguments[1:],
            arguments[1:],
        ),
    )


PROGRAMS = {
    "logpdf": with_gradient(mvn.logpdf),
    "precision": with_gradient(
        lambda x, mean, matrix: mvn.log_likelihood(x, mean, precision=matrix)
    ),
    "weights": with_gradient(
        lambda x, mean, matrix: mvn.log_likelihood(
            x, mean, scale_tril=mvn.to_scale_tril(matrix), weights=x[:, 0]
        )
    ),
    "mask": with_gradient(lambda x, mean, cov: mvn.log_likelihood(x, mean, cov, mask=x > 0)),
    "summary": with_gradient(
        lambda x, mean, cov: mvn.log_likelihood(
            mvn.summarize(x).merge(mvn.Summary.from_moments(5, mean, cov)), mean, cov
        )
    ),
    "closed_form": with_gradient(lambda x, mean, cov: mvn.closed_form(x, weights=x[:, 0])),
    "reference": with_gradient(reference.log_likelihood),
    "fit": lambda x, mean, cov: mvn.fit(x, init=mvn.Gaussian(mean, cov)).corr,
    "lbfgs": lambda x, mean, cov: mvn.fit(x, optimizer=optax.lbfgs()).cov,
    "model": lambda x, mean, cov: mvn.fit(x, mvn.models.factor(1)).cov,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(("platform", "d"), [("cuda", 4), ("cuda", 20), ("tpu", 40)])
def test_lowers_with_every_product_at_full_precision(name, platform, d):
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(1_000_003, d), (d,), (d, d)]]
    text = jax.export.export(jax.jit(PROGRAMS[name]), platforms=[platform])(*shapes).mlir_module()
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", text)
    assert products
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


@pytest.fixture
def accelerator_layout(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(passes, "Layout", accelerator.AcceleratorLayout)
    monkeypatch.setattr(blocks, "_ACCELERATOR_BYTES", 0)  # several blocks, as for gigabytes
    yield
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.usefixtures("x64", "accelerator_layout")
@pytest.mark.parametrize(
    ("n", "d", "condition"),
    [
        (150_011, 8, 10),
        (20_011, 3, 1e6),
        (101, 12, 10),
        (20_011, 9, 1e6),
        pytest.param(4_507, 521, 1e5, marks=pytest.mark.slow),
    ],
)
def test_the_accelerator_algorithm_gives_the_right_numbers(n, d, condition):
    rows, factor = sample(n, d, condition), 1.1 * scale_tril(d, condition)
    mean, cov = rows[0], factor @ factor.T
    for weighting in ({}, {"weights": 1.0 + np.arange(n) % 2}):
        found, wanted = (
            jax.jit(jax.value_and_grad(function, (1, 2)))(rows, mean, cov, **weighting)
            for function in (mvn.log_likelihood, reference.log_likelihood)
        )
        assert_close(found, wanted, 1e-11 * condition**0.5)
    assert_close(
        mvn.logpdf(rows, mean, cov),
        jax.scipy.stats.multivariate_normal.logpdf(rows, mean, cov),
        1e-12 * condition**0.5,
    )
    assert_close(jax.jit(mvn.closed_form)(rows).cov, np.cov(rows.T, bias=True), 1e-12)


@pytest.mark.usefixtures("x64", "accelerator_layout")
@pytest.mark.parametrize("d", [3, 9])
def test_the_accelerator_algorithm_has_second_derivatives_and_batches(d):
    rows, means = sample(5_003, d), sample(2, d)
    found, wanted = (
        jax.jit(jax.vmap(jax.hessian(function, 1), (None, 0, None)))(rows, means, np.eye(d) + 0.5)
        for function in (mvn.log_likelihood, reference.log_likelihood)
    )
    assert_close(found, wanted, 1e-11)


def test_an_eager_closed_form_does_its_small_algebra_on_the_host(monkeypatch, compilations):
    monkeypatch.setattr(devices, "is_in_host_memory", lambda array: False)
    rows = sample(307, 5).astype(np.float32)
    estimate = mvn.closed_form(jax.device_put(rows))
    assert compilations == ["jit(summarize_rows)"]
    assert isinstance(estimate.scale_tril, jax.Array) and estimate.mean.dtype == np.float32
    assert_close(estimate.cov, np.cov(rows.T, bias=True), 1e-5)
    with pytest.raises(mvn.NoMaximumError, match="columns 0, 4 are collinear"):
        mvn.closed_form(jax.device_put(rows[:, [0, 1, 2, 3, 0]]))
