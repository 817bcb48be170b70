"""The optimizers under test, and a fair learning rate for each."""

import dataclasses
from collections.abc import Callable

import optax

from mvn_jax._cli.choices import make_optimizer, parse_optimizer

DEFAULT = ["natural", "lbfgs", "adam", "sgd"]
RATES = (0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 1.0)


@dataclasses.dataclass(frozen=True)
class Method:
    """To try a transformation of your own, pass `Method(label, lambda rate: ...)` to `run_grid`."""

    label: str
    make: Callable[[float], optax.GradientTransformation]
    rates: tuple[float | None, ...] = RATES  # those to search over; (None,) if there is no rate

    @classmethod
    def named(cls, text: str) -> "Method":
        """From `NAME[:KEY=VALUE,...]`. The rate is searched unless it is given or not needed."""
        name, settings = parse_optimizer(text)
        make_optimizer(name, settings)  # fail now if it is wrong
        if name in ("natural", "lbfgs") or "learning_rate" in settings:
            return cls(text, lambda rate: make_optimizer(name, settings), (None,))
        return cls(text, lambda rate: make_optimizer(name, settings | {"learning_rate": rate}))
