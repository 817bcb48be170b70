"""Reduce complete host rows to a `Summary`."""

from typing import Any

import jax
import numpy as np

from mvn_jax._core.summary import Summary
from mvn_jax._data.placement import worth_sending_to_accelerator
from mvn_jax._kernels import blas
from mvn_jax._kernels.reduce import summarize_rows


def summarize_array(values: Any, weights: Any, dtype: Any = np.float64) -> Summary | None:
    """None if a row of positive weight is not finite."""
    if not worth_sending_to_accelerator(*values.shape):
        reduction = blas.summarize_array(values, weights, dtype)
        return reduction and Summary(*reduction)
    with jax.enable_x64(True):
        reduction = jax.device_get(summarize_rows(values.astype(np.float64, copy=False), weights))
    return Summary(*reduction) if np.isfinite(reduction.root).all() else None
