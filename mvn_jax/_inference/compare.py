"""`compare`: the likelihood-ratio test of two fits."""

import numpy as np

from mvn_jax._arrays import labels
from mvn_jax._results import Comparison, Fit
from mvn_jax._runtime.placement import to_host
from mvn_jax._status import Status
from mvn_jax.models._linear import Regression
from mvn_jax.models._means import Mean


def compare(restricted: Fit, full: Fit) -> Comparison:
    """The likelihood-ratio test of `restricted` against `full`, a model that contains it.

    Both must be fitted to the same data, though in any order of the rows and the columns. Fits by
    REML must also have the same mean, with its design in the same order.

    >>> import mvn_jax as mvn
    >>> rows = [[0, 1], [1, 0], [2, 4], [3, 3]]
    >>> compare(mvn.fit(rows, mvn.models.diagonal()), mvn.fit(rows)).df
    1
    """
    for name, result in [("restricted", restricted), ("full", full)]:
        result.check_single("compare")
        result.check_unshrunk("likelihood-ratio tests")
        if not result.converged:
            raise ValueError(f"the {name} fit did not converge: {Status(int(result.status))}")
    if not _same_data(restricted, full):
        raise ValueError(
            "the two fits are not of the same data: their rows, columns or gaps differ"
        )
    if restricted.reml != full.reml:
        raise ValueError("one fit is by REML and the other is not; give both the same reml=")
    if full.reml and not _same_mean(restricted._model.mean, full._model.mean):
        raise ValueError(
            "REML fits with different means are fits to different contrasts of the data, and "
            "cannot be compared. Use errors.test, or reml=False; or give both the same design"
        )
    df = int(full.n_parameters) - int(restricted.n_parameters)
    if df <= 0:
        raise ValueError(
            f"the restricted model must have fewer parameters than the full one, but they have "
            f"{restricted.n_parameters} and {full.n_parameters}"
        )
    gain = float(full.log_likelihood) - float(restricted.log_likelihood)
    eps = max(np.finfo(result.log_likelihood.dtype).eps for result in (restricted, full))
    if gain < -max(50 * eps * (abs(float(full.log_likelihood)) + float(full.n)), 5e-7):
        raise ValueError(
            "the restricted model fits better than the full one, so it is not contained in it, "
            "or the full fit is only a local maximum (try starts=)"
        )
    return Comparison.of(gain, df)


def _same_mean(one: Mean, other: Mean) -> bool:
    if not (isinstance(one, Regression) and isinstance(other, Regression)):
        return type(one) is type(other)
    if one.intercept != other.intercept:
        return False
    if one.design is None or other.design is None:  # the covariates are columns of the data
        return one.design is other.design and set(one.names or ()) == set(other.names or ())
    return np.array_equal(one.design, other.design, equal_nan=True)


def _same_data(one: Fit, other: Fit) -> bool:
    """Whether their fingerprints agree, to within the rounding of the stored values."""
    try:
        order = labels.column_order(one.columns, one.width, other.columns, other.width)
    except ValueError:
        return False
    prints = to_host([one._fingerprint[order or slice(None)], other._fingerprint])
    eps = max(
        *(each[:, 2].max() for each in prints),
        *(np.finfo(fit._fingerprint.dtype).eps for fit in (one, other)),
    )
    if one.columns is None or other.columns is None or set(one.columns) != set(other.columns):
        prints = [each[np.argsort(_sorting_key(each))] for each in prints]
    (mean, sd, _, *features), (other_mean, other_sd, _, *other_features) = (
        each.T for each in prints
    )
    slack = 1e-11 + 30 * eps * (1 + np.abs(mean) / np.where(sd > 0, sd, np.inf))
    pairs = [(mean, other_mean, slack * sd + 4 * eps * np.abs(mean)), (sd, other_sd, slack * sd)]
    pairs += [
        (features, other_features, 10 * slack.max()),
        (one.n, other.n, 30 * eps * one.n + 1e-12 * one.n),
    ]
    return all((np.abs(np.subtract(a, b)) <= limit).all() for a, b, limit in pairs)


def _sorting_key(fingerprint: np.ndarray) -> np.ndarray:
    mean, sd, _, *features = fingerprint.T
    sd = np.where(sd > 0, sd, 1)
    return np.sqrt(np.arange(2, len(features) + 4)) @ [np.arcsinh(mean / sd), np.log(sd), *features]
