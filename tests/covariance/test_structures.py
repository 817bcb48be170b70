"""Each structure against its own dense matrix, by SciPy and by the literal formula."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from mvn_jax import covariance, reference
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import pytree
from tests.support import assert_close, observed_logpdf

pytestmark = pytest.mark.usefixtures("x64")
D = 6


class RankOne(NamedTuple):
    """I + u u^T, as a user would write it."""

    u: jax.Array

    def distances(self, residuals):
        along = (residuals * self.u).sum(axis=-1)
        return (residuals**2).sum(axis=-1) - along**2 / (1 + (self.u**2).sum(axis=-1))

    def log_det(self):
        return jnp.log1p((self.u**2).sum(axis=-1))

    def dense(self):
        return jnp.eye(self.u.shape[-1]) + self.u[..., :, None] * self.u[..., None, :]


@pytree
class Minimal(covariance.Structure):
    """I + u u^T again, with the least that a built-in structure has to supply."""

    u: jax.Array

    ranks = (1,)

    def dense(self):
        return np.eye(self.width) + self.u[..., :, None] * self.u[..., None, :]

    def terms(self, residuals):
        strength, along = 1 + (self.u**2).sum(axis=-1), (residuals * self.u).sum(axis=-1)
        return namespace(self).log(strength), (residuals**2).sum(axis=-1) - along**2 / strength


def make(name, batch=()):
    random = np.random.default_rng(0)

    def positive(*shape):
        return random.uniform(0.5, 2, (*batch, *shape))

    def matrix(size):
        root = random.standard_normal((*batch, size, 2 * size))
        return root @ root.mT / size

    factor = random.standard_normal((*batch, D, 2))
    return {
        "diagonal": lambda: mvn.Diagonal(positive(D)),
        "low rank": lambda: mvn.LowRank(factor, positive(D)),
        "low rank, no noise": lambda: mvn.LowRank(factor, positive(D) * [1, 0, 1, 1, 1e-30, 1]),
        "kronecker": lambda: mvn.Kronecker(matrix(2), matrix(3)),
        "autoregressive": lambda: covariance.Autoregressive(positive(D), -0.4 * positive()),
        "equicorrelated": lambda: covariance.Equicorrelated(positive(D), 0.4 * positive()),
        "dense": lambda: covariance.Dense(matrix(D)),
        "precision": lambda: covariance.Precision(matrix(D)),
        "own": lambda: RankOne(factor[..., 0]),
    }[name]()


NAMES = [
    "diagonal", "low rank", "low rank, no noise", "kronecker", "autoregressive", "equicorrelated",
    "dense", "precision", "own",
]  # fmt: skip


def symmetric(structure):
    return (structure.dense() + structure.dense().mT) / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("share", [0, 0.4])
def test_values_and_derivatives(name, share):
    structure = jax.tree.map(jnp.asarray, make(name))
    rows, mean, weights = with_gaps(sample(40, D), share), np.ones(D), np.arange(40.0) % 3
    mask = ~np.isnan(rows) if share else None
    seen, rows = ~np.isnan(rows), np.nan_to_num(rows)
    if name in ("kronecker", "dense", "precision"):  # the literal formula takes halves as free

        def tidy(structure):
            return jax.tree.map(lambda matrix: (matrix + matrix.T) / 2, structure)
    else:

        def tidy(structure):
            return structure

    def literal(rows, mean, structure, weights):
        covs = jnp.where(seen[:, :, None] & seen[:, None], tidy(structure).dense(), np.eye(D))
        padded = jax.lax.map(
            lambda row: reference.logpdf(row[0], 0, row[1]), (seen * (rows - mean), covs)
        )
        return weights @ (padded + (~seen).sum(axis=1) * np.log(2 * np.pi) / 2)

    def fast(rows, mean, structure, weights):
        return mvn.log_likelihood(rows, mean, structure, weights=weights, mask=mask)

    def derivatives(function):
        point = (rows, mean, structure, weights)
        direction = jax.tree.map(jnp.cos, point)
        direction = (*direction[:2], tidy(direction[2]), direction[3])
        gradient = jax.value_and_grad(function, (0, 1, 2, 3))
        return jax.jit(lambda: jax.jvp(gradient, point, direction))()

    assert_close(derivatives(fast), derivatives(literal), 1e-10)
    assert_close(
        mvn.logpdf(rows, mean, structure, mask=mask),
        observed_logpdf(np.where(seen, rows, np.nan), mean, np.asarray(structure.dense())),
        1e-11,
    )


@pytest.mark.parametrize("name", NAMES)
def test_batch_axes_broadcast(name):
    structure, rows = make(name, (3,)), with_gaps(sample(12, D), 0.3)
    dense, mask = np.asarray(structure.dense()), ~np.isnan(rows)
    wanted = np.stack([observed_logpdf(rows, np.zeros(D), cov) for cov in dense], axis=1)
    found = mvn.logpdf(rows[:, None], np.zeros(D), structure, mask=mask[:, None])
    assert_close(found, wanted, 1e-11)
    rows = sample(12, D)
    wanted = np.stack([observed_logpdf(rows, np.zeros(D), cov) for cov in dense], axis=1)
    assert_close(mvn.logpdf(rows[:, None], np.zeros(D), structure), wanted, 1e-11)
    assert_close(mvn.log_likelihood(rows[:3], np.zeros(D), structure), np.trace(wanted), 1e-11)


@pytest.mark.parametrize("name", NAMES[:-1])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_algebra_in_numpy(name, batch):
    structure = make(name, batch)
    dense, rows = structure.dense(), sample(D, D)[(slice(None), *(None,) * len(batch))]
    inverse = np.linalg.inv(dense)
    assert type(dense) is np.ndarray
    assert_close(structure.log_det(), np.linalg.slogdet(dense)[1], 1e-11)
    assert_close(structure.solve(rows), np.einsum("...i,...ij->...j", rows, inverse), 1e-10)
    assert_close(structure.times(rows), np.einsum("...i,...ij->...j", rows, dense), 1e-12)
    assert_close(structure.distances(rows), (structure.solve(rows) * rows).sum(axis=-1), 1e-10)
    assert_close(structure.diagonal(), dense.diagonal(0, -2, -1), 1e-12)
    assert_close(structure.inverse_diagonal(), inverse.diagonal(0, -2, -1), 1e-10)
    root = np.moveaxis(structure.root()(np.eye(D).reshape(rows.shape)), 0, -1)
    assert_close(root @ root.mT, dense, 1e-7)


@pytest.mark.parametrize(
    "make_structure",
    [
        lambda d: 2.0,
        lambda d: mvn.Diagonal(jnp.ones(d)),
        lambda d: mvn.LowRank(jnp.ones((d, 3)), jnp.ones(d)),
        lambda d: covariance.Autoregressive(jnp.ones(d), jnp.asarray(0.5)),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_wide_structures_never_form_the_matrix(make_structure, masked):
    d = 40_000

    def total(rows, mean, structure):
        return mvn.log_likelihood(rows, mean, structure, mask=rows > 0 if masked else None)

    arguments = jax.ShapeDtypeStruct((50, d), float), jnp.zeros(d), make_structure(d)
    text = jax.jit(jax.value_and_grad(total, (1, 2))).lower(*arguments).as_text()
    assert f"x{d}x" in text and f"{d}x{d}x" not in text


@pytest.mark.parametrize(
    ("cov", "message"),
    [
        (mvn.Diagonal(np.ones(4)), "shapes"),
        (mvn.Diagonal(2.0), "shape"),
        (mvn.LowRank(np.ones(3), np.ones(3)), r"\(\.\.\., d, k\)"),
        (mvn.LowRank(np.ones((3, 1)), np.ones(2)), r"not \(3, 1\) and \(2,\)"),
        (mvn.Kronecker(np.ones((1, 3)), np.eye(1)), "square"),
        (np.ones(3), "use mvn.Diagonal"),
    ],
)
def test_bad_structures_are_named(cov, message):
    with pytest.raises(ValueError, match=message):
        mvn.logpdf(np.ones((5, 3)), np.zeros(3), cov)


def test_dense_and_terms_are_all_that_a_structure_needs():
    structure, rows = Minimal(np.linspace(-1, 2, D)), sample(9, D)
    gaps = with_gaps(rows, 0.3)

    def answers(cov):
        gaussian = mvn.Gaussian(np.zeros(D), cov)
        given = gaussian.condition([1, 4], rows[:, [1, 4]])
        densities = gaussian.logpdf(rows), gaussian.logpdf(gaps, gaps == gaps)
        total = mvn.log_likelihood(rows, np.zeros(D), cov)
        draws = gaussian.sample(jax.random.key(0), 3)
        divergence = gaussian.kl(mvn.Gaussian(np.ones(D), 2.0))
        return densities, total, given.mean, given.sd, mvn.impute(gaps, gaussian), draws, divergence

    assert_close(answers(structure), answers(structure.dense()), 1e-11)


@pytest.mark.parametrize("k", [0, 1, D + 2])
def test_any_number_of_factors(k):
    structure = mvn.LowRank(np.random.default_rng(0).standard_normal((D, k)), np.full(D, 2.0))
    rows, gaussian = sample(5, D), mvn.Gaussian(np.zeros(D), structure)
    wanted = observed_logpdf(rows, np.zeros(D), structure.dense())
    assert_close(gaussian.logpdf(rows), wanted, 1e-12)
    assert_close(mvn.logpdf(rows, np.zeros(D), structure), wanted, 1e-12)
    dense, other = mvn.Gaussian(np.zeros(D), structure.dense()), mvn.Gaussian(np.ones(D), 3.0)
    assert gaussian.kl(other) == pytest.approx(dense.kl(other), rel=1e-12)


def test_jit_cannot_take_one_structure_for_another():
    shapes = [jax.tree.structure(make(name)) for name in NAMES if name != "low rank, no noise"]
    assert all(shapes.count(shape) == 1 for shape in shapes)
