"""The independent run: a climb of the literal formula, on the rows themselves.

It has no summary, no blocked kernel, no custom derivative and no natural gradient. It shares only
the loop with `fit`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from mvn_jax import reference
from mvn_jax._audit.terms import literal_term
from mvn_jax._data.chunks import Chunk
from mvn_jax._data.likelihood import Data
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.cholesky import separation
from mvn_jax._results import LiteralRun
from mvn_jax._runtime.types import Array, Matrix, pytree
from mvn_jax._solve.loop import climb
from mvn_jax._solve.optimizers import quasi_newton
from mvn_jax._solve.options import Options
from mvn_jax._solve.problem import Problem
from mvn_jax._solve.progress import History, begin
from mvn_jax._solve.step_rule import Optimizer
from mvn_jax._status import Status
from mvn_jax.covariance import Structure
from mvn_jax.models._built_in import BuiltIn, Step

_MOST_SHRUNK_COLUMNS = 200  # of a run on fewer rows than that, which only shrinkage allows


@pytree
class LiteralRows(Data):
    def row_by_row(self, mean: Array, covariance: Structure) -> Array:  # type: ignore[override]
        # The literal formula inverts the covariance, which loses all digits at a high condition
        # number. So change variables first, to a fixed frame in which the iterate is N(0, I).
        scale_tril = covariance.scale_tril()
        origin, frame = jax.lax.stop_gradient((mean[0], scale_tril))
        rows = solve_triangular(frame, (self.values - origin).T, lower=True).T
        mean = solve_triangular(frame, mean[0] - origin, lower=True)
        root = solve_triangular(frame, scale_tril, lower=True)
        in_frame = reference.log_likelihood(rows, mean, root @ root.T, jnp.asarray(self.weights))
        return in_frame - self.n * jnp.log(jnp.diag(frame)).sum()


def literal_run(problem: Problem, options: Options) -> LiteralRun | None:
    """Climb on the sample of a complete dataset; None without a sample that has a maximum."""
    sample = problem.dataset.sample
    if sample is None:
        return None
    rows, weights = sample.values - problem.model.marginals.anchor, sample.counts
    subsampled = len(rows) < problem.dataset.counts.rows_used
    if (target := _closed_form(problem, sample, subsampled)) is None:
        return None

    centre = np.average(rows, axis=0, weights=weights)
    start = Step(centre, np.diag(2 * linalg.row_norms(target[1])))
    # Padding to a quarter of a power of two lets a similar n share the compiled program.
    multiple = max(16, 2 ** len(rows).bit_length() // 4)
    spare = -len(rows) % multiple
    literal = LiteralRows(
        weights.sum(),
        np.pad(rows, [(0, spare), (0, 0)], "edge"),
        np.pad(weights, (0, spare)),
        term=literal_term(problem.model).formula(rows, weights),
    )
    local, method = problem.model.local(start, literal), options.method
    if method.optimizer is None:
        optimizer = Optimizer.ours(quasi_newton)
    else:
        optimizer = method.optimizer.settled(local, literal)
    progress, limits = (
        begin(start, optimizer, local, method.history_length),
        options.limits(np.float64),
    )
    end, _ = climb(local, literal, progress, limits, local.origin(), optimizer=optimizer)

    history = History(*(log[: end.steps + 1] for log in end.history))
    distance, _ = separation(end.params.mean, end.params.covariance, *target)
    return LiteralRun(
        Status(int(end.status)), int(end.steps), len(rows), subsampled, float(distance), history
    )


def _closed_form(problem: Problem, sample: Chunk, subsampled: bool) -> tuple[Array, Matrix] | None:
    """Where the run on `sample` should end; None if it has no maximum, or would take too long."""
    model, data = problem.model, problem.data
    assert isinstance(model, BuiltIn)  # no other has a closed form
    n, d = sample.values.shape
    if n <= d and d > _MOST_SHRUNK_COLUMNS:
        return None
    if not subsampled:
        return data.values[0], model.closed_root(data.values[1:].T, data.n)
    own = sample.summarized()
    if own is None or (model.reml and own.n <= 1):
        return None
    root = model.closed_root(own.root, own.n)
    freedom = d if model.shrinkage else own.rows - 1
    if rounding.rank_obstacle(own.mean, root, freedom, own.epsilon, linalg.row_norms(root)):
        return None
    return own.mean - model.marginals.anchor, root
