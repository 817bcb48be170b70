"""One of the three processes that test_hosts.py starts."""

import json
import sys

import jax
import numpy as np
import pandas as pd
from jax.sharding import NamedSharding, PartitionSpec

import mvn_jax as mvn
from benchmarks.data import sample, with_gaps
from tests.support import largest_exchange

ROWS = 1e6 + sample(300, 3)
GAPS = np.vstack([ROWS[:100], with_gaps(ROWS[100:], 0.2)])
REGRESSION = mvn.models.diagonal(mean=mvn.Linear(["a"], intercept=True))


def outcome(data, model=None, **options):
    try:
        fit = mvn.fit(data, model, **options)
    except ValueError as error:
        return str(error)
    return [int(fit.n), np.asarray(fit.cov).tolist()]


if __name__ == "__main__":
    port, process = sys.argv[1], int(sys.argv[2])
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 3, process, coordinator_bind_address=address)
    share = [slice(0, 100), slice(0, 0), slice(100, None)][process]
    frame = pd.DataFrame(ROWS[share], columns=list("abc"))
    sharding = NamedSharding(jax.make_mesh((3,), ("rows",)), PartitionSpec("rows"))
    own = np.split(GAPS - 1e6, 3)[process]
    spanning = jax.make_array_from_process_local_data(sharding, own)
    program = jax.jit(lambda rows: mvn.fit(rows, mask=rows == rows).cov).lower(spanning).compile()
    results = {
        "global gaps": outcome(spanning),
        "exchange": largest_exchange(program),
        "regression": outcome(frame.assign(c=GAPS[share, 2]), REGRESSION),
        "complete": outcome(frame[list("cba")] if process == 2 else frame),
        "no files": outcome([] if process == 1 else ROWS[share]),
        "gaps": outcome(GAPS[share]),
        "bad": outcome(np.full((2, 3), np.inf) if process == 1 else ROWS[share]),
        "absent file": outcome("absent-share.npy" if process == 1 else ROWS[share]),
        "bad weights": outcome(ROWS[share], weights=np.full(len(frame), 1 - process)),
        "bad mask": outcome(ROWS[share], mask=np.ones(frame.shape, [bool, bool, float][process])),
        "dates": outcome(frame.set_axis(pd.date_range("2020", periods=3), axis=1)),
        "same": outcome(ROWS),
        "local": outcome(mvn.summarize(ROWS, local=True)),
        "global": outcome(
            jax.make_array_from_process_local_data(sharding, np.split(ROWS - 1e6, 3)[process])
        ),
        "verdict": mvn.verify(ROWS[share]).verdict,
    }
    print("\n" + json.dumps(results))
