"""Seeded data of every ordinary awkward kind."""

import dataclasses

import numpy as np

JUNK = [999_999_999, -9999, 1e30, np.inf, -np.inf, np.nan]


def choose(random, options):
    options = list(options)
    return options[random.integers(len(options))]


def units(random, d, mixed=True):
    """Powers of two from 1e-12 to 1e12, by which stored numbers scale without rounding."""
    kind = choose(random, ["none", "none", "common", "mixed" if mixed else "common"])
    powers = {"none": 0, "common": random.integers(-40, 41), "mixed": random.integers(-40, 41, d)}
    return np.broadcast_to(2.0 ** powers[kind], d)


def correlated(random, n, d):
    mixing = np.eye(d) + random.normal(size=(d, d)) / np.sqrt(2 * d)
    return random.normal(size=(n, d)) @ mixing + random.normal(size=(n, 1)) + random.normal(size=d)


def counts(random, n, d):
    return random.poisson(choose(random, [0.2, 1, 3]), (n, d)).astype(float)


def one_hot(random, n, d):
    levels = d + random.integers(2)  # with d levels the columns add up to one
    return np.eye(levels)[random.integers(levels, size=n), :d]


def rectified(random, n, d):
    return np.maximum(random.normal(size=(n, d)) - 1, 0)


def repeated_rows(random, n, d):
    distinct = correlated(random, choose(random, [2, d, 3 * d]), d)
    return distinct[random.integers(len(distinct), size=n)]


def repeated_column(random, n, d):
    rows = correlated(random, n, d)
    rows[:, random.integers(d)] = rows[:, random.integers(d)]
    return rows


def constant_column(random, n, d):
    rows = correlated(random, n, d)
    rows[:, random.integers(d)] = choose(random, [0, 0.1, 7, 1e6])
    return rows


def sorted_rows(random, n, d):
    rows = correlated(random, n, d)
    rows[:, 0] = np.exp(rows[:, 0])
    return rows[np.argsort(choose(random, [1, -1]) * rows[:, 0])]


def outlier(random, n, d):
    rows = correlated(random, n, d)
    cells = choose(random, [slice(None), random.integers(d)])
    rows[choose(random, [0, random.integers(n)]), cells] = choose(random, [999, 1e5, 99_999_999])
    return rows


def nearly_collinear(random, n, d):
    rows = correlated(random, n, d)
    rows[:, -1] = rows[:, 0] + 10.0 ** -random.integers(1, 7) * rows[:, -1]
    return rows


def far_from_zero(random, n, d):
    return correlated(random, n, d) + 10.0 ** random.integers(0, 5, d)


KINDS = [
    correlated, correlated, correlated, counts, one_hot, rectified, repeated_rows, repeated_column,
    constant_column, sorted_rows, outlier, nearly_collinear, far_from_zero,
]  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Sample:
    """What a call is given. `rows` may hold anything in a gap, or in a row of weight zero."""

    kind: str
    rows: np.ndarray
    weights: np.ndarray
    mask: np.ndarray

    def counted(self):
        """The rows that count, in float64 with NaN in the gaps, and their weights."""
        kept = self.weights > 0
        return np.where(self.mask, self.rows, np.nan)[kept].astype(float), self.weights[kept]


def draw_weights(random, n):
    weights = choose(
        random, [random.integers(0, 4, n), random.random(n) > 0.1, random.integers(1, 40, n) / 8]
    ).astype(float)
    weights[random.integers(n)] = 2
    return weights


def draw_mask(random, n, d):
    scattered = random.random((n, d)) > choose(random, [0.02, 0.1, 0.1, 0.3, 0.6])
    dropout = np.arange(d) < random.geometric(1 / (2 * d), (n, 1))
    one_gap = np.arange(n * d).reshape(n, d) != random.integers(n * d)
    return choose(random, [scattered, scattered, dropout, one_gap])


def spoiled(random, kind, rows, dtype, weighted, gaps):
    """Add weights and gaps, with junk wherever a value does not count."""
    n, d = rows.shape
    weights = draw_weights(random, n) if weighted else np.ones(n)
    mask = draw_mask(random, n, d) if gaps else np.ones((n, d), bool)
    mask[weights.argmax(), random.integers(d)] = True
    rows = np.where(mask, rows, np.nan)
    if random.random() < 0.7:
        rows[weights == 0] = choose(random, JUNK)
    return Sample(kind, rows.astype(dtype), weights, mask)


def draw_sample(random, n, d, dtype, weighted=False, gaps=False, scaled=True):
    kind = choose(random, KINDS)
    rows = kind(random, n, d) * (units(random, d) if scaled else 1)
    return spoiled(random, kind.__name__, rows, dtype, weighted, gaps)
