"""What the solver asks of a model: its Gaussian, its coordinates, and the lie of its likelihood."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import optax

from mvn_jax._data.likelihood import Data
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve.local import GaussianOf, Local
from mvn_jax._solve.optimizers import quasi_newton

Noise = Callable[[int], Array]  # gives so many standard normals


def _no(*_: PyTree) -> bool:
    return False


class Landscape(NamedTuple):
    """What is known in advance about the likelihood of some data, and so how to search it.

    The defaults assume nothing.
    """

    optimizer: Callable[[], optax.GradientTransformation] = quasi_newton

    # About the curvature.
    has_one_peak: bool = False  # any stationary point is the maximum, so a fit needs no Hessian
    is_bounded: bool = False  # data without an obstacle have a maximum
    is_rough: bool = False  # the local coordinates may be so far from exact that they hide a slope
    # Of parameters: whether flatness there is only a slope that has faded, near a singular matrix.
    is_degenerate: Callable[[PyTree], Scalar] = _no
    most_identified: int = 2**31 - 1  # parameters; any more than this are flat, whatever the data

    # About further starts, which are tried if the first leaves a doubt.
    most_starts: int = 1  # that are cheap enough to try by default
    weak_curvature: Scalar = 0.0  # a first maximum with less than this leaves a doubt
    # So does this, of the first climb's status and of its `Local.boundary`.
    leaves_doubt: Callable[[Scalar, Array], Scalar] = _no
    # From the first start to another. By default that is a random step away.
    other_start: Callable[[PyTree, Noise], PyTree] | None = None


class Climbable(Protocol):
    """A model, as a pytree whose leaves are the arrays that it depends on, such as covariates."""

    @property
    def gaussian(self) -> GaussianOf: ...

    def local(self, params: PyTree, data: Data) -> Local: ...

    def landscape(self, data: Data) -> Landscape: ...
