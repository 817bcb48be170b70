from pathlib import Path

import numpy as np
import pytest

from mvn_jax._io import Selection, open_table

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the reference datasets are absent")


def save(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(*paths, **selection):
    """The table and all of its rows."""
    table = open_table(paths, Selection(**selection))
    chunks = [chunk.values for chunk in table.chunks()]
    assert all(chunk.dtype == np.float64 for chunk in chunks)
    return table, np.concatenate([np.empty((0, len(table.columns))), *chunks])
