"""Whole fresh processes, in units of a script that imports JAX and jits one Cholesky gradient."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import data, fitters, harness
from benchmarks.harness import print_header, print_row

UNIT = """
import jax, jax.numpy as jnp
jax.jit(jax.grad(lambda a: jnp.linalg.cholesky(a).sum()))(jnp.eye(4)).block_until_ready()
"""
REGRESSION = """
import jax.numpy as jnp, numpy as np, mvn_jax as mvn
from benchmarks.data import autoregressive, with_gaps
dose, lags = np.linspace(0, 5, 200)[:, None], abs(np.subtract.outer(range(4), range(4)))
rows = with_gaps(3 + 0.5 * dose + 2 * autoregressive(200, 4, 0.6), 0.1)
def build(p):
    return p["level"] + p["slope"] * dose, p["variance"] * jnp.where(lags == 0, 1, p["rho"])
init = {"level": np.zeros(4), "slope": 0.0, "variance": 1.0, "rho": 0.0}
fit = mvn.fit(rows, mvn.Model(build, init))
mvn.standard_errors(rows, fit)
"""
FACTORS = """
import numpy as np, mvn_jax as mvn
from benchmarks.data import factor_rows
rows = factor_rows(145, 0.6 * np.random.default_rng(1).standard_normal((24, 4)), 0)
for k in range(1, 9):
    mvn.fit(rows, mvn.models.factor(k))
"""


def seconds(arguments: list[str], cache: str) -> float:
    start, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=environment)
    return time.perf_counter() - start


def main(argv: list[str] | None = None) -> None:
    smoke = harness.options(__doc__).parse_args(argv).smoke
    print(harness.machine())
    rows = data.factor_rows(301, np.repeat(np.eye(3), 3, axis=0), 0.4)
    with tempfile.TemporaryDirectory() as folder:
        path, command = str(Path(folder, "rows.csv")), ["-m", "mvn_jax"]
        np.savetxt(path, rows, delimiter=",", header=",".join("abcdefghi"), comments="")
        jobs = {
            "mvn-jax --help": [*command, "--help"],
            "mvn-jax fit, 301 x 9": [*command, "fit", path],
            "mvn-jax fit, three factors, --se": [
                *command,
                "fit",
                path,
                "--model=factor:a,b,c;d,e,f;g,h,i",
                "--se",
            ],
            "mvn-jax verify": [*command, "verify", path],
            "a script: regression with gaps as a Model, with standard errors": ["-c", REGRESSION],
            "a script: 1 to 8 factors of 24 columns": ["-c", FACTORS],
        }
        print_header("Fresh processes", "job", "seconds", "units", "run again, units")
        for number, (name, arguments) in enumerate(list(jobs.items())[: 1 if smoke else None]):
            rounds = []
            for turn in range(1 if smoke else 4):
                cache = str(Path(folder, f"{number}-{turn}"))
                rounds.append(
                    [seconds(each, cache) for each in (["-c", UNIT], arguments, arguments)]
                )
            unit, first, again = np.min(rounds, axis=0)
            cached = f"{again / unit:.2f}" if arguments[0] == "-m" else ""
            print_row([name, f"{first:.2f}", f"{first / unit:.2f}", cached])
    if not smoke and (in_r := fitters.lavaan(rows)["lavaan"](0)):
        print_row(
            [
                "R with lavaan, three factors",
                f"{in_r.first_call:.2f}",
                f"{in_r.first_call / unit:.2f}",
                "",
            ]
        )


if __name__ == "__main__":
    main()
