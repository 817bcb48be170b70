"""Maximum likelihood for the multivariate normal: the whole method, in one file.

We have n rows of d numbers, and want the mean m and the covariance S under which they are most
likely. This file gets there in five parts:

1. Write down the log-likelihood.
2. Set its gradient to zero, which gives the answer in closed form.
3. Describe every valid (m, S) by a vector of free numbers.
4. Climb the log-likelihood in those numbers with optax, as if there were no closed form.
5. Check the result: it equals the closed form, and the Hessian there is negative definite.

Parts 3 to 5 matter because they still work where part 2 does not: with missing entries, or with a
covariance that has a structure. The rest of mvn_jax is this file made fast and extended to those
cases, and is tested against it. The file needs only JAX, optax and NumPy. Copy it and run it, or
run `python -m mvn_jax.reference`.

Throughout, `rows` has the shape (n, d), `mean` (d,) and `cov` (d, d).
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpy.typing import ArrayLike

TOLERANCE = 1e-8  # for the largest entry of the gradient, per row, on standardized columns


@contextlib.contextmanager
def _as_on_paper() -> Iterator[None]:
    """Broadcast as NumPy does, and multiply with all digits, which a GPU by default does not."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


# 1. The log-likelihood
#
# A row is likely if it is near the mean, as measured by the quadratic form. A wide covariance puts
# every row near, and pays for that through its determinant. The maximum balances the two.


@_as_on_paper()
def logpdf(row: Array, mean: Array, cov: Array) -> Array:
    """-d/2 log(2 pi) - 1/2 log det S - 1/2 (x - m)^T S^-1 (x - m), for one row x."""
    quadratic_form = (row - mean) @ jnp.linalg.inv(cov) @ (row - mean)
    return -len(row) / 2 * jnp.log(2 * jnp.pi) - log_det(cov) / 2 - quadratic_form / 2


def log_det(matrix: Array) -> Array:
    """log |det A|. The determinant itself would soon overflow."""
    return jnp.linalg.slogdet(matrix).logabsdet


def log_likelihood(rows: Array, mean: Array, cov: Array, weights: Array | float = 1.0) -> Array:
    """The rows are independent, so their log-densities add up. Each counts `weights` times."""
    return (weights * jax.vmap(lambda row: logpdf(row, mean, cov))(rows)).sum()


# 2. The closed form
#
# Three identities give the gradient. In each, all entries of the matrix count as free.


@_as_on_paper()
def quadratic_form_gradient(vector: Array, matrix: Array) -> Array:
    """d(a^T B a)/da = (B + B^T) a."""
    return (matrix + matrix.T) @ vector


def log_det_gradient(matrix: Array) -> Array:
    """d(log det A)/dA = A^-T."""
    return jnp.linalg.inv(matrix).T


@_as_on_paper()
def inverse_quadratic_form_gradient(vector: Array, matrix: Array) -> Array:
    """d(a^T B^-1 a)/dB = -(B^-1 a a^T B^-1)^T."""
    inverse = jnp.linalg.inv(matrix)
    return -(inverse @ jnp.outer(vector, vector) @ inverse).T


@_as_on_paper()
def mean_gradient(rows: Array, mean: Array, cov: Array) -> Array:
    """S^-1 sum_i (x_i - m), by the first identity. It is zero only where m is the average row."""
    return jnp.linalg.inv(cov) @ (rows - mean).sum(axis=0)


@_as_on_paper()
def cov_gradient(rows: Array, mean: Array, cov: Array) -> Array:
    """-n/2 S^-1 + 1/2 S^-1 [sum_i (x_i - m)(x_i - m)^T] S^-1, by the other two.

    Multiply it by S on both sides: it is zero only where S is the sum in brackets, divided by n.
    """
    inverse = jnp.linalg.inv(cov)
    scatter = (rows - mean).T @ (rows - mean)
    return -len(rows) / 2 * inverse + inverse @ scatter @ inverse / 2


@_as_on_paper()
def closed_form(rows: Array) -> tuple[Array, Array]:
    """Where both gradients vanish: the sample mean, and the sample covariance with divisor n."""
    mean = rows.mean(axis=0)
    return mean, (rows - mean).T @ (rows - mean) / len(rows)


# 3. Free parameters
#
# An optimizer may step anywhere, but S has to stay symmetric and positive definite. Every such
# matrix is L L^T for exactly one lower-triangular L with a positive diagonal, its Cholesky factor.
# So we keep the entries of L, and for the diagonal their logarithms. With the mean, that makes
# d + d (d + 1) / 2 numbers, and any values of them give a valid Gaussian.


def pack(mean: Array, cov: Array) -> Array:
    """The log-Cholesky parameters: the mean, and then the lower triangle, row by row."""
    factor = jnp.linalg.cholesky(cov)
    triangle = jnp.tril(factor, -1) + jnp.diag(jnp.log(jnp.diag(factor)))
    return jnp.concatenate([mean, triangle[np.tril_indices(len(mean))]])


def unpack(params: Array, d: int) -> tuple[Array, Array]:
    """The mean and the Cholesky factor L that the parameters stand for."""
    triangle = jnp.zeros((d, d), params.dtype).at[np.tril_indices(d)].set(params[d:])
    factor = jnp.tril(triangle, -1) + jnp.diag(jnp.exp(jnp.diag(triangle)))
    return params[:d], factor


@_as_on_paper()
def log_likelihood_of_params(params: Array, rows: Array) -> Array:
    """`log_likelihood` again. The factor makes it cheaper and more exact, with nothing to invert.

    The whitened row z = L^-1 (x - m) has the quadratic form as its squared length. A triangular
    matrix has the product of its diagonal as its determinant, and det S is the square of that.
    """
    n, d = rows.shape
    mean, factor = unpack(params, d)
    whitened = solve_triangular(factor, (rows - mean).T, lower=True)
    log_det_cov = 2 * jnp.log(jnp.diag(factor)).sum()
    return -n * d / 2 * jnp.log(2 * jnp.pi) - n / 2 * log_det_cov - (whitened**2).sum() / 2


# 4. The climb


class Run(NamedTuple):
    """Where a climb ended. The estimates are a maximum only if it `converged`."""

    mean: np.ndarray
    cov: np.ndarray
    steps: int
    converged: bool


class _Point(NamedTuple):
    params: Array
    loss: Array
    gradient: Array
    optimizer_state: optax.OptState
    steps: Array


@jax.enable_x64(True)  # float32 has too few digits to show a gradient of 1e-8
@_as_on_paper()
def fit(
    rows: ArrayLike, optimizer: optax.GradientTransformation | None = None, max_steps: int = 10_000
) -> Run:
    """Maximize the log-likelihood with any optax optimizer, by default L-BFGS.

    If n <= d, or if some column is a linear function of others, there is no maximum: the covariance
    can collapse onto the rows, and the likelihood rises without end. The run then never converges.
    """
    table = _checked(rows)
    d = table.shape[1]

    # A gradient has units. With every column scaled to a spread of 1, one learning rate and one
    # tolerance serve all data, whether they were measured in metres or in miles.
    centre, spread = table.mean(axis=0), table.std(axis=0)
    standardized = (table - centre) / spread

    # Start off the centre and twice too wide, so that the climb has to find every number itself.
    start = pack(jnp.full(d, 0.5), 4 * jnp.eye(d))
    rule = optax.with_extra_args_support(optax.lbfgs() if optimizer is None else optimizer)
    climb = jax.jit(lambda start, rows: _climb(start, rows, rule, max_steps))
    end = climb(start, standardized)

    # Back to the units of the data: x = centre + spread * z.
    mean, factor = unpack(end.params, d)
    mean, factor = centre + spread * mean, spread[:, None] * factor
    converged = jnp.abs(end.gradient).max() <= TOLERANCE
    return Run(np.array(mean), np.array(factor @ factor.T), int(end.steps), bool(converged))


def _climb(
    start: Array, rows: Array, optimizer: optax.GradientTransformationExtraArgs, max_steps: int
) -> _Point:
    """Step until the gradient vanishes. `jit` compiles the whole loop into one program."""

    def loss(params: Array) -> Array:
        # optax minimizes, hence the sign. Per row, the gradient does not grow with n.
        return -log_likelihood_of_params(params, rows) / len(rows)

    def evaluate(params: Array, state: optax.OptState, steps: Array) -> _Point:
        value, gradient = jax.value_and_grad(loss)(params)
        return _Point(params, value, gradient, state, steps)

    def should_go_on(point: _Point) -> Array:
        # A gradient of NaN is not above the tolerance either, so an overflow ends the loop.
        return (jnp.abs(point.gradient).max() > TOLERANCE) & (point.steps < max_steps)

    def step(point: _Point) -> _Point:
        # A line search, as in L-BFGS, tries several lengths of step, and needs the loss for that.
        line_search = {"value": point.loss, "grad": point.gradient, "value_fn": loss}
        updates, state = optimizer.update(
            point.gradient, point.optimizer_state, point.params, **line_search
        )
        return evaluate(point.params + updates, state, point.steps + 1)

    first = evaluate(start, optimizer.init(start), jnp.array(0))
    return jax.lax.while_loop(should_go_on, step, first)


def _checked(rows: ArrayLike) -> np.ndarray:
    table = np.asarray(rows, dtype=np.float64)
    if table.ndim != 2 or table.size == 0:
        raise ValueError(f"rows must have the shape (n, d), but have the shape {table.shape}")
    for index, column in enumerate(table.T):
        if not np.isfinite(column).all():
            raise ValueError(f"column {index} has a value that is missing or infinite")
        if column.min() == column.max():
            raise ValueError(f"column {index} is constant, so the likelihood has no maximum")
    return table


# 5. The checks
#
# A gradient also vanishes at a minimum, and at a saddle. The Hessian, the matrix of second
# derivatives, tells them apart: if all its eigenvalues are negative, every direction leads down.


@jax.enable_x64(True)
@_as_on_paper()
def hessian(rows: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> np.ndarray:
    """The Hessian of the log-likelihood at (mean, cov), in the parameters of `pack`."""
    table, centre, matrix = (jnp.array(np.asarray(each, np.float64)) for each in (rows, mean, cov))
    second_derivatives = jax.jit(jax.hessian(log_likelihood_of_params))
    return np.array(second_derivatives(pack(centre, matrix), table))


@jax.enable_x64(True)
def distance_to_closed_form(rows: ArrayLike, mean: np.ndarray, cov: np.ndarray) -> float:
    """The largest difference from the closed form, in standard deviations or their products."""
    best_mean, best_cov = closed_form(jnp.array(np.asarray(rows, np.float64)))
    sd = jnp.sqrt(jnp.diag(best_cov))
    in_mean = jnp.abs(mean - best_mean) / sd
    in_cov = jnp.abs(cov - best_cov) / jnp.outer(sd, sd)
    return float(jnp.maximum(in_mean.max(), in_cov.max()))


@jax.enable_x64(True)
def main() -> None:
    """Draw a sample, climb its likelihood, and show both checks."""
    true_cov = [[2.0, 0.8, -0.3], [0.8, 1.0, 0.2], [-0.3, 0.2, 0.5]]
    rows = np.random.default_rng(0).multivariate_normal([1.0, -2.0, 0.5], true_cov, size=1000)

    run = fit(rows)
    print(f"L-BFGS {'converged' if run.converged else 'gave up'} after {run.steps} steps.\n")

    best_mean, best_cov = closed_form(jnp.array(rows))
    print(f"{'':12}{'optax':>14}{'closed form':>14}")
    for i in range(len(run.mean)):
        print(f"{f'mean[{i}]':12}{run.mean[i]:14.9f}{best_mean[i]:14.9f}")
    for j, k in zip(*np.tril_indices(len(run.mean)), strict=True):
        print(f"{f'cov[{j}, {k}]':12}{run.cov[j, k]:14.9f}{best_cov[j, k]:14.9f}")
    print(f"The largest difference is {distance_to_closed_form(rows, run.mean, run.cov):.1e}.\n")

    eigenvalues = np.linalg.eigvalsh(hessian(rows, run.mean, run.cov))
    print("The eigenvalues of the Hessian:", eigenvalues.round(1), sep="\n")
    print("All are negative: a maximum." if eigenvalues.max() < 0 else "This is no maximum.")


if __name__ == "__main__":
    main()
