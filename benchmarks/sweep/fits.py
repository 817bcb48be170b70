"""`fit`, with each model. A peer counts if it comes near our likelihood, and must not pass it."""

from typing import Any

import jax.numpy as jnp
import numpy as np

import mvn_jax as mvn
from benchmarks import data, fitters, models
from benchmarks.fitters import timing
from benchmarks.sweep.draws import Draw, Job, described
from benchmarks.sweep.estimates import in_container, moment_peers

_NEAR = 1e-3  # relative; scikit-learn's factor analysis stops about this early


def free_job(draw: Draw) -> Job:
    has_gaps, condition = draw.chance(0.6), draw.size(1, 1e4)
    d = draw.columns(2, 40) if has_gaps else draw.columns(1, 700)
    n = draw.rows(20 * d, 30 * d) if has_gaps else draw.rows(2 * d + 10, d)
    rows, share = data.sample(n, d, condition), has_gaps * draw.random.uniform(0.02, 0.3)
    rows = data.with_gaps(rows, share)
    rows = rows[~np.isnan(rows).all(axis=1)]
    container, given = in_container(draw, rows)
    if has_gaps:
        peers = fitters.expectation_maximization(rows) | fitters.norm(rows)
    else:
        score = fitters.scored(rows)
        peers = {
            name: timing(
                call,
                lambda pair: score((np.asarray(pair[0]), np.reshape(np.asarray(pair[1]), (d, d)))),
            )
            for name, call in moment_peers(given, None).items()
        }
    parts = [container, has_gaps and f"{share:.0%} missing", f"condition {condition:.0e}"]
    return _job("fit", described(n, d, parts), lambda: mvn.fit(given), peers)


def model_job(draw: Draw) -> Job:
    kind = draw.one("factor", "diagonal", "graphical", "regression", "serial", "kronecker", "own")
    if kind in ("serial", "kronecker"):
        return _against_a_plain_loop(draw, kind)
    if kind == "factor":
        d = draw.columns(6, 4000)
        job = models.factor_job(draw.rows(100, 4 * d), d, draw.size(1, min(d / 4, 10)))
    elif kind == "diagonal":
        d = draw.columns(1, 4000)
        job = models.diagonal_job(draw.rows(10, d), d)
    elif kind == "graphical":
        d = draw.columns(6, 200)
        job = models.graphical_job(draw.rows(3 * d, 10 * d), d, draw.size(d, 2 * d))
    elif kind == "regression":
        d, p = draw.columns(1, 64), draw.columns(1, 64)
        job = models.regression_job(draw.rows(2 * (d + p) + 10, d + p), d, p)
    else:
        d = draw.columns(3, 16)
        job = models.growth_job(draw.rows(100, 20 * d), d)
    name, _, details = job.name.partition(", ")
    return _job(f"fit, {name}", details, job.ours, job.peers)


def _against_a_plain_loop(draw: Draw, kind: str) -> Job:
    share = draw.one(0, draw.random.uniform(0.02, 0.3))
    d = draw.columns(3, 24 if share else 200)
    if kind == "kronecker":
        p = draw.size(2, d**0.5)
        q = max(d // p, 2)
        d, model = p * q, mvn.models.kronecker(p, q)
        init: Any = np.zeros((p, p)), np.zeros((q, q))

        def cov(raw: Any) -> Any:
            return jnp.kron(*(root @ root.T for root in map(mvn.to_scale_tril, raw)))
    else:
        kind = draw.one("ar1", "compound_symmetry", "toeplitz")
        model, lags = getattr(mvn.models, kind)(), np.abs(np.subtract.outer(range(d), range(d)))
        init = np.r_[0.0, np.full(d - 1 if kind == "toeplitz" else 1, 1e-3)]

        def cov(raw: Any) -> Any:
            rho = jnp.concatenate([jnp.ones(1), jnp.tanh(raw[1:])])
            corr = rho[1] ** lags if kind == "ar1" else rho[np.minimum(lags, len(rho) - 1)]
            return jnp.exp(raw[0]) * corr

    n = draw.rows(10 * d, 100 * d * (d if share else 1))
    rows = data.with_gaps(data.autoregressive(n, d, 0.5), share)
    peers = fitters.lbfgs(rows, lambda params: (params[0], cov(params[1])), (np.zeros(d), init))
    if not share:
        peers |= fitters.lbfgs_on_moments(rows, cov, init)
    details = described(n, d, [share and f"{share:.0%} missing"])
    return _job(f"fit, {kind}", details, lambda: mvn.fit(rows, model), peers)


def _job(call: str, details: str, ours: Any, peers: dict[str, fitters.Fitter]) -> Job:
    def counts(theirs: float, own: float) -> bool:
        if theirs > own + 1e-8 * abs(own):
            raise AssertionError(f"{call}, {details}: a peer is higher by {theirs - own}")
        return theirs > own - _NEAR * abs(own)

    return Job(call, details, timing(ours, lambda fit: float(fit.log_likelihood)), peers, counts)
