"""Each way to give a covariance: how to draw one, and what it means in plain NumPy."""

import numpy as np

import mvn_jax as mvn
from tests.differential import oracle
from tests.differential.samples import choose, units


def draw_factor(random, d, scales):
    """A triangular factor, whose correlations have a condition number of up to 1e10."""
    rotation = np.linalg.qr(random.normal(size=(d, d)))[0]
    spectrum = np.geomspace(1, 10.0 ** -choose(random, [0, 0.5, 0.5, 1, 1, 2, 3, 5]), d)
    return scales[:, None] * oracle.triangular(rotation * spectrum)


def gram(factor):
    product = factor @ factor.T
    return (product + product.T) / 2


def sides(d):
    left = max(size for size in range(1, int(d**0.5) + 1) if d % size == 0)
    return left, d // left


class Dense:
    """`draw` gives the arrays by name, and `keywords` hands them to the library.

    `root` is the matrix B with S = B B', and `pull_back` takes a gradient in S to the arrays.
    Rounding grows by the amplification to the `power`: 2 where the arrays are squares already.
    """

    power = 2

    def draw(self, random, d):
        return {"cov": gram(draw_factor(random, d, units(random, d)))}

    def keywords(self, **arrays):
        return arrays

    def root(self, cov):
        return oracle.cholesky(cov)

    def pull_back(self, gradient, cov):
        return {"cov": gradient}


class Triangular(Dense):
    power = 1

    def draw(self, random, d):
        return {"scale_tril": draw_factor(random, d, units(random, d))}

    def root(self, scale_tril):
        return scale_tril

    def pull_back(self, gradient, scale_tril):
        return {"scale_tril": np.tril(2 * gradient @ scale_tril)}


class Precision(Dense):
    def draw(self, random, d):
        return {"precision": gram(draw_factor(random, d, units(random, d)))}

    def root(self, precision):
        return oracle.whiten(oracle.cholesky(precision), np.eye(len(precision))).T

    def pull_back(self, gradient, precision):
        cov = gram(self.root(precision))
        return {"precision": -cov @ gradient @ cov}


class Diagonal:
    power = 1

    def draw(self, random, d):
        return {"variances": random.uniform(0.1, 3, d) * units(random, d) ** 2}

    def keywords(self, variances):
        return {"cov": mvn.Diagonal(variances)}

    def root(self, variances):
        return np.diag(np.sqrt(variances))

    def pull_back(self, gradient, variances):
        return {"variances": np.diag(gradient)}


class LowRank:
    power = 1

    def draw(self, random, d):
        rank, scales = min(3, (d + 1) // 2), units(random, d)
        small = random.random(d) < choose(random, [0, 0.3, 1])
        variances = random.uniform(0.2, 2, d) * np.where(small, 10.0 ** -random.integers(9), 1)
        variances[random.permutation(d)[: choose(random, [0, 0, 1, rank])]] = 0
        factor = random.normal(size=(d, rank))
        return {"factor": scales[:, None] * factor, "variances": scales**2 * variances}

    def keywords(self, factor, variances):
        return {"cov": mvn.LowRank(factor, variances)}

    def root(self, factor, variances):
        return np.hstack([factor, np.diag(np.sqrt(variances))])

    def pull_back(self, gradient, factor, variances):
        return {"factor": 2 * gradient @ factor, "variances": np.diag(gradient)}


class Kronecker:
    power = 2

    def draw(self, random, d):
        left, right = (
            gram(draw_factor(random, size, np.sqrt(units(random, size)))) for size in sides(d)
        )
        return {"left": left, "right": right}

    def keywords(self, left, right):
        return {"cov": mvn.Kronecker(left, right)}

    def root(self, left, right):
        return np.kron(oracle.cholesky(left), oracle.cholesky(right))

    def pull_back(self, gradient, left, right):
        blocks = gradient.reshape(len(left), len(right), len(left), len(right))
        return {
            "left": np.einsum("iajb,ab->ij", blocks, right),
            "right": np.einsum("iajb,ij->ab", blocks, left),
        }


STRUCTURES = {
    "cov": Dense(), "scale_tril": Triangular(), "precision": Precision(), "diagonal": Diagonal(),
    "low rank": LowRank(), "kronecker": Kronecker(),
}  # fmt: skip
