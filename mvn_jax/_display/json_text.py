"""Results as JSON."""

import json
import math

import numpy as np

import mvn_jax as mvn


def to_json(facts: dict[str, object]) -> str:
    return json.dumps(_plain(facts), allow_nan=False)


def _plain(value: object) -> object:
    """Only what JSON has: a NaN becomes null."""
    if isinstance(value, mvn.Status):
        return str(value)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
