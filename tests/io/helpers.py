from pathlib import Path

import numpy as np
import pytest

import mvn_jax as mvn

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the reference datasets are absent")


def save(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(*paths, **selection):
    """The table and all of its rows."""
    table = mvn.read(paths, **selection)
    chunks = [chunk.values for chunk in table.pieces()]
    assert all(chunk.dtype == np.float64 for chunk in chunks)
    return table, np.concatenate([np.empty((0, len(table.columns))), *chunks])
