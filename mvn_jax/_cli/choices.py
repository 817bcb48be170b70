"""Optimizers and models by name."""

import ast
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import optax

import mvn_jax as mvn
from mvn_jax._cli.arguments import names
from mvn_jax._io.selection import positions

# Adam's larger `eps` keeps its steps shrinking with the gradient; see docs/optimizers.md.
_SETTINGS: dict[str, dict[str, Any]] = {
    "adam": {"learning_rate": 0.05, "eps": 0.05},
    "sgd": {"learning_rate": 0.3},
}


def parse_optimizer(text: str) -> tuple[str, dict[str, Any]]:
    """Split `adam:learning_rate=0.01,b1=0.8` into the name and the settings."""
    name, _, rest = text.partition(":")
    try:
        pairs = (setting.split("=") for setting in rest.split(",") if setting)
        return name.strip().lower(), {
            key.strip(): ast.literal_eval(value.strip()) for key, value in pairs
        }
    except (ValueError, SyntaxError):
        raise ValueError(
            f"cannot read the settings in {text!r}; write NAME:KEY=NUMBER,KEY=NUMBER"
        ) from None


def make_optimizer(name: str, settings: dict[str, Any]) -> optax.GradientTransformation:
    make: Any = (
        mvn.natural_gradient
        if name in ("natural", "natural_gradient")
        else getattr(optax, name, None)
    )
    parameters = inspect.signature(make).parameters if inspect.isfunction(make) else {}
    if make is not mvn.natural_gradient and "learning_rate" not in parameters:
        raise ValueError(
            f"there is no optimizer {name!r}; use natural, lbfgs, adam, sgd or another of optax"
        )
    needs_rate = bool(parameters) and parameters["learning_rate"].default is inspect.Parameter.empty
    try:
        return make(**_SETTINGS.get(name, {"learning_rate": 0.05} if needs_rate else {}) | settings)
    except TypeError as error:
        raise ValueError(f"bad settings for the optimizer {name!r}: {error}") from None


def parse_model(text: str) -> tuple[str, list[tuple[str, ...]]]:
    """Split `factor:a,b;c,d` into the name and the groups of columns."""
    name, _, rest = text.partition(":")
    return name.strip().lower().replace("-", "_"), [
        group for group in map(names, rest.split(";")) if group
    ]


def factor_count(groups: list[tuple[str, ...]]) -> int | None:
    single = len(groups) == 1 and len(groups[0]) == 1 and groups[0][0].strip().isdecimal()
    return int(groups[0][0]) if single else None


def make_model(text: str, columns: Sequence[str]) -> mvn.Model:
    name, groups = parse_model(text)
    if name not in mvn.models.__all__ or bool(groups) != (name in ("factor", "graphical")):
        raise ValueError(f"there is no model {text!r}; see --model in mvn-jax fit --help")
    if not groups:
        return getattr(mvn.models, name)()
    if name == "factor" and factor_count(groups) is not None:
        return mvn.models.factor(factor_count(groups))
    members = np.zeros((len(columns), len(groups)), bool)
    for index, group in enumerate(groups):
        members[positions(group, list(columns), "--model: the selection"), index] = True
    return (
        mvn.models.factor(members)
        if name == "factor"
        else mvn.models.graphical(members @ members.T)
    )
