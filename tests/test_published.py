"""Fits that other programs have published, reproduced from the moments of their data.

A Gaussian likelihood depends on rows only through their moments, so these tests need no files.
Each tolerance is the rounding of the published figure. Covariances have the divisor n.
"""

import numpy as np
import pytest

import mvn_jax as mvn


def symmetric(triangle):
    lines = [line.split() for line in triangle.strip().splitlines()]
    matrix = np.zeros((len(lines), len(lines)))
    matrix[np.tril_indices(len(lines))] = [float(word) for line in lines for word in line]
    return matrix + np.tril(matrix, -1).T


def rows_with(n, mean, cov):
    """Some n rows that have exactly these moments."""
    noise = np.random.default_rng(0).normal(size=(n, len(cov)))
    white = np.sqrt(n) * np.linalg.qr(noise - noise.mean(axis=0))[0]
    return mean + white @ np.linalg.cholesky(cov).T


# Nine ability tests of 301 children (Holzinger and Swineford, 1939).
ABILITIES = symmetric("""
    1.358370
    0.407371 1.381784
    0.579899 0.451064 1.274865
    0.504835 0.208923 0.208170 1.350665
    0.440616 0.211091 0.112296 1.097753 1.659786
    0.454808 0.247545 0.244109 0.895516 1.014524 1.196358
    0.084765 -0.096751 0.088342 0.219743 0.143000 0.144078 1.183139
    0.263838 0.109659 0.212323 0.125593 0.180605 0.165431 0.535245 1.021983
    0.458339 0.244009 0.373853 0.243363 0.295241 0.235997 0.373297 0.457317 1.015004
    """)
# Five examinations of 88 students (Mardia, Kent and Bibby, 1979).
MARKS = symmetric("""
    302.29339
    125.77686 170.87810
    100.42510 84.18957 111.60318
    105.06508 93.59711 110.83936 217.87603
    116.07076 97.88688 120.48567 153.76808 294.37177
    """)
# A skull distance of 16 boys and 11 girls at four ages (Potthoff and Roy, 1964).
BOYS = [22.875, 23.8125, 25.71875, 27.46875]
GIRLS = [21.181818, 22.227273, 23.090909, 24.090909]
WITHIN_SEX = symmetric("""
    5.014310
    2.515572 3.874790
    3.620581 2.710332 5.977536
    2.509470 3.071444 3.824758 4.616425
    """)
# Cholesterol on three days after a heart attack (Ryan and Joiner, 1994); nine lack the last.
ALL_DAYS = (
    [259.47368, 230.84211, 221.47368],
    symmetric("""
    2178.0388
    1372.6537 1823.2909
    770.4598 1277.9169 1766.6704
    """),
)
TWO_DAYS = (
    [242.22222, 230.22222],
    symmetric("""
    2028.8395
    1620.3951 2768.3951
    """),
)


def test_lavaans_three_factors():
    data = mvn.Summary.from_moments(301, np.zeros(9), ABILITIES)
    pattern = np.eye(3, dtype=bool).repeat(3, axis=0)
    fit = mvn.fit(data, mvn.models.factor(pattern))
    assert fit.log_likelihood == pytest.approx(-3737.745, abs=1e-3)
    assert (fit.test.statistic, fit.test.df) == (pytest.approx(85.306, abs=1e-3), 24)
    baseline = mvn.fit(data, mvn.models.diagonal()).test
    assert (baseline.statistic, baseline.df) == (pytest.approx(918.852, abs=1e-3), 36)

    errors = mvn.standard_errors(data, fit, "expected")
    free = [1, 2, 4, 5, 7, 8]
    for params, loadings in [
        (fit.params, [0.554, 0.729, 1.113, 0.926, 1.180, 1.082]),
        (errors.params, [0.100, 0.109, 0.065, 0.055, 0.165, 0.151]),
    ]:
        assert params["loadings"][pattern][free] == pytest.approx(loadings, abs=5e-4)


def test_whittakers_butterfly():
    wings = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]])
    data = mvn.Summary.from_moments(88, np.zeros(5), MARKS)
    test = mvn.fit(data, mvn.models.graphical(wings.T @ wings > 0)).test
    assert (test.statistic, test.df) == (pytest.approx(0.895712, abs=1e-6), 4)


@pytest.mark.parametrize(
    ("family", "published"),
    [("unstructured", -209.7385), ("compound_symmetry", -214.3195), ("ar1", -220.3405)],
)
def test_nlmes_growth_curves(family, published):
    rows = np.vstack([rows_with(16, BOYS, WITHIN_SEX), rows_with(11, GIRLS, WITHIN_SEX)])
    line = np.array([[1, age] for age in (8, 10, 12, 14)])
    design = np.array([np.kron([boy, 1 - boy], line) for boy in [1] * 16 + [0] * 11])
    fit = mvn.fit(rows, getattr(mvn.models, family)(mean=mvn.Linear(design)))
    assert fit.log_likelihood == pytest.approx(published, abs=5e-5)


def test_norm2s_fit_with_gaps():
    incomplete = np.c_[rows_with(9, *TWO_DAYS), np.full(9, np.nan)]
    fit = mvn.fit(np.vstack([rows_with(19, *ALL_DAYS), incomplete]))
    assert -2 * fit.log_likelihood - 75 * np.log(2 * np.pi) == pytest.approx(615.9902, abs=1e-4)
    assert fit.mean == pytest.approx([253.9286, 230.6429, 222.2371], abs=1e-4)


def test_nists_series_with_a_large_mean():
    """NumAcc4, whose values in float64 leave eight digits of the standard deviation."""
    fit = mvn.fit(np.array([10000000.2] + [10000000.1, 10000000.3] * 500))
    assert fit.mean[0] == pytest.approx(10000000.2, rel=1e-15)
    assert fit.sd[0] * np.sqrt(1001 / 1000) == pytest.approx(0.1, rel=1e-8)
