"""Optimizers and models by name."""

import ast
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import optax

import mvn_jax as mvn
from mvn_jax._cli.arguments import names

Tunable: TypeAlias = optax.GradientTransformation | Callable[[float], optax.GradientTransformation]

# Adam's larger `eps` keeps its steps shrinking with the gradient; see docs/optimizers.md.
_SETTINGS = {"adam": {"eps": 0.05}}
_RATE, _RATES = 0.05, {"natural": 1.0, "natural_gradient": 1.0, "sgd": 0.3}


def optimizer(text: str) -> optax.GradientTransformation:
    """From NAME[:KEY=VALUE,...] or MODULE:FUNCTION, at a usual rate if it still needs one."""
    chosen = tunable_optimizer(text)
    name = text.partition(":")[0].strip().lower()
    return chosen(_RATES.get(name, _RATE)) if callable(chosen) else chosen


def tunable_optimizer(text: str) -> Tunable:
    """The same, but as a function of the learning rate if it still needs one."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    if rest and "=" not in rest:
        return _users_own(name, rest)
    name, settings = name.lower(), _settings(rest, text)
    make = mvn.natural_gradient if name in ("natural", "natural_gradient") else _of_optax(name)
    settings = _SETTINGS.get(name, {}) | settings
    default = inspect.signature(make).parameters["learning_rate"].default

    def at(rate: float | None) -> optax.GradientTransformation:
        return make(**{"learning_rate": rate} | settings)

    try:  # the rate None is that of a line search
        fixed = at(None if default is None else _RATE)
    except TypeError as error:
        raise ValueError(f"bad settings for the optimizer {name!r}: {error}") from None
    return fixed if default is None or "learning_rate" in settings else at


def _settings(listed: str, text: str) -> dict[str, object]:
    try:
        pairs = (setting.split("=") for setting in listed.split(",") if setting)
        return {key.strip(): ast.literal_eval(value.strip()) for key, value in pairs}
    except (ValueError, SyntaxError):
        raise ValueError(
            f"cannot read the settings in {text!r}; write NAME:KEY=NUMBER,KEY=NUMBER"
        ) from None


def _of_optax(name: str) -> Callable[..., optax.GradientTransformation]:
    make = optax
    for part in name.removeprefix("optax.").split("."):
        make = getattr(make, part, None)
    if not inspect.isfunction(make) or "learning_rate" not in inspect.signature(make).parameters:
        raise ValueError(
            f"there is no optimizer {name!r}; use natural, lbfgs, adam, sgd, another of optax "
            "such as contrib.muon, or MODULE:FUNCTION"
        )
    return make


def _users_own(module: str, name: str) -> Tunable:
    """A transformation, or a function to one from a learning rate or from nothing."""
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    try:
        found = pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"cannot load the optimizer {module}:{name}: {error}. Write MODULE:FUNCTION, or "
            "NAME:KEY=NUMBER"
        ) from None
    finally:
        sys.path.remove(os.getcwd())
    if callable(found) and not inspect.signature(found).parameters:
        found = found()
    if not hasattr(found(_RATE) if callable(found) else found, "update"):
        raise ValueError(f"{module}:{name} does not give an optax transformation")
    return found


def parse_model(text: str) -> tuple[str, list[tuple[str, ...]]]:
    """Split `factor:a,b;c,d` into the name and the groups of columns."""
    name, _, rest = text.partition(":")
    groups = [group for group in map(names, rest.split(";")) if group]
    return name.strip().lower().replace("-", "_"), groups


def named_columns(text: str) -> tuple[str, ...] | None:
    """The columns of `factor:a,b;c,d`, which are the only ones that it uses."""
    name, groups = parse_model(text)
    if name != "factor" or not groups or _numbers(groups, 1):
        return None
    return tuple(dict.fromkeys(column.strip() for group in groups for column in group))


def make_model(text: str, columns: Sequence[str], mean: "mvn.Linear | None") -> "mvn.Model":
    name, groups = parse_model(text)
    make = getattr(mvn.models, name) if name in mvn.models.__all__ else None
    takes = inspect.signature(make).parameters if make else {}
    if make and not groups and name not in ("factor", "graphical", "kronecker"):
        return make(mean=mean)
    if make and "heterogeneous" in takes and groups == [("heterogeneous",)]:
        return make(mean=mean, heterogeneous=True)
    if make and (sizes := _numbers(groups, {"factor": 1, "kronecker": 2}.get(name, 0))):
        return make(*sizes, mean=mean)
    if not make or not groups or name not in ("factor", "graphical"):
        raise ValueError(f"there is no model {text!r}; see --model in mvn-jax fit --help")
    members = np.zeros((len(columns), len(groups)), bool)
    firsts = []
    for index, group in enumerate(groups):
        places = mvn.files.find_columns(group, list(columns), "--model: the selection")
        members[places, index] = True
        firsts.append(places[0])
    if name == "factor":
        return make(members, mean=mean, markers=firsts)
    return make(members @ members.T, mean=mean)


def _numbers(groups: list[tuple[str, ...]], count: int) -> list[int]:
    words = groups[0] if len(groups) == 1 and len(groups[0]) == count else ()
    return list(map(int, words)) if all(word.strip().isdecimal() for word in words) else []
