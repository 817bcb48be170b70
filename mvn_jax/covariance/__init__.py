"""Covariance structures: pytrees that stand for a matrix without forming it."""

from mvn_jax.covariance._base import Cholesky, Structure
from mvn_jax.covariance._custom import Covariance, as_structure
from mvn_jax.covariance._dense import Dense, Precision
from mvn_jax.covariance._diagonal import Diagonal
from mvn_jax.covariance._kronecker import Kronecker
from mvn_jax.covariance._low_rank import LowRank
from mvn_jax.covariance._serial import Autoregressive, Equicorrelated

__all__ = [
    "Autoregressive",
    "Cholesky",
    "Covariance",
    "Dense",
    "Diagonal",
    "Equicorrelated",
    "Kronecker",
    "LowRank",
    "Precision",
    "Structure",
    "as_structure",
]
