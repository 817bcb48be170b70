import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import mvn_jax as mvn
from tests.data.host_process import GAPS, REGRESSION, ROWS
from tests.support import assert_close, python


@pytest.mark.slow
def test_three_processes_with_unequal_shares_get_the_same_fit():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(
            pool.map(
                lambda process: python("-m", "tests.data.host_process", port, process), range(3)
            )
        )
    first, *others = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert others == [first, first]
    for name, rows, tolerance in [
        ("complete", ROWS, 1e-9),
        ("no files", ROWS, 1e-9),
        ("dates", ROWS, 1e-9),
        ("local", ROWS, 1e-9),
        ("gaps", GAPS, 1e-8),
        ("global", ROWS, 1e-5),
        ("global gaps", GAPS, 1e-5),
    ]:
        wanted = mvn.fit(rows)
        assert first[name][0] == wanted.n
        assert_close(np.array(first[name][1]), wanted.cov, tolerance)
    frame = pd.DataFrame(np.c_[ROWS[:, :2], GAPS[:, 2]], columns=list("abc"))
    assert_close(np.array(first["regression"][1]), mvn.fit(frame, REGRESSION).cov, 1e-8)
    assert 0 < first["exchange"] <= 8 * 3**2
    assert first["bad"].startswith("process 1: the value at row index 0, column 0, is infinite")
    assert first["absent file"].startswith("process 1: ")
    assert "absent-share.npy" in first["absent file"]
    assert first["bad weights"].startswith("process 2: weights must be finite and not negative")
    assert first["bad mask"].startswith("process 2: mask must be boolean")
    assert "same rows" in first["same"]
    assert first["verdict"] == "global maximum"
