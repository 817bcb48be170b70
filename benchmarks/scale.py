"""Whole commands in fresh processes: large files, peak memory, and a billion rows."""

import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet

import mvn_jax as mvn
from benchmarks import data, harness
from benchmarks.harness import best_seconds, difference, print_header, print_row

COMMAND = "import sys; from mvn_jax._cli import main; sys.exit(main())"
PEAK_MEMORY = """
import atexit, re
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print("peak", re.search(r"VmHWM:\\s*(\\d+)", status())[1]))
"""
D = 16


def peak_megabytes(code: str, *arguments: object) -> float:
    """Linux only."""
    command = [sys.executable, "-c", PEAK_MEMORY + code, *map(str, arguments)]
    return int(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1]) / 1024


def write(path: Path, megabytes: float, d: int = D) -> None:
    """A file of about this size, from one block of rows repeated."""
    rows = data.sample(min(100_000, int(megabytes * 1e5 / d)), d).round(6)
    if path.suffix == ".npy":
        repeats = max(1, round(megabytes * 1e6 / rows.nbytes))
        with open(path, "wb") as file:
            header = {"descr": "<f8", "fortran_order": False, "shape": (repeats * len(rows), d)}
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(repeats):
                rows.tofile(file)
        return
    if path.suffix == ".dat":
        np.savetxt(path, rows, "%12.6f")
        block = path.read_bytes()
        with open(path, "ab") as file:
            file.writelines([block] * int(megabytes * 1e6 / len(block)))
        return
    table = pyarrow.table({f"x{j}": rows[:, j] for j in range(d)})
    open_writer = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with open_writer(path, table.schema) as writer:
        while path.stat().st_size < megabytes * 1e6:
            writer.write_table(table)


def reading(folder: Path, megabytes: float) -> None:
    print_header(
        f"mvn.fit(path), warm, {megabytes:,g} MB",
        "format",
        "seconds",
        "Arrow's scan",
        "cost",
        "pandas alone",
        "pandas and numpy.cov",
        "ratio",
    )
    pandas = harness.optional("pandas")
    for suffix in (".csv", ".dat", ".parquet"):
        path = folder / f"large{suffix}"
        write(path, megabytes)

        def scan(path: Path = path) -> int:
            if path.suffix == ".parquet":
                return sum(map(len, pyarrow.parquet.ParquetFile(path).iter_batches()))
            return len(pyarrow.csv.read_csv(path))  # Arrow's streaming reader uses only one core

        def frame(path: Path = path) -> Any:
            if path.suffix == ".dat":
                return pandas.read_csv(path, sep=r"\s+", header=None)
            return pandas.read_csv(path) if path.suffix == ".csv" else pandas.read_parquet(path)

        def with_pandas() -> np.ndarray:
            return np.cov(frame().to_numpy(), rowvar=False, bias=True)

        fit = mvn.fit(mvn.read(path))
        rows = scan() + (suffix == ".dat")  # which has no header
        if fit.n != rows or (pandas and difference(fit.cov, with_pandas()) > 1e-9):
            raise AssertionError("the readers disagree")
        calls = {"ours": lambda path=path: mvn.fit(mvn.read(path))}
        calls |= {} if suffix == ".dat" else {"scan": scan}  # Arrow cannot split aligned text
        calls |= {"frame": frame, "pandas": with_pandas} if pandas else {}
        rounds = [[best_seconds(call, 0) for call in calls.values()] for _ in range(3)]
        best = dict(zip(calls, np.min(rounds, axis=0), strict=True))
        seconds = defaultdict(str, {name: f"{value:.2f}" for name, value in best.items()})
        cost = f"{best['ours'] / best['scan']:.2f}x" if "scan" in best else ""
        ratio = f"{best['pandas'] / best['ours']:.2f}x" if pandas else ""
        print_row(
            [
                suffix,
                seconds["ours"],
                seconds["scan"],
                cost,
                seconds["frame"],
                seconds["pandas"],
                ratio,
            ]
        )
        path.unlink()


def memory(folder: Path, megabytes: float) -> None:
    print_header(
        "Peak memory of mvn-jax fit, MB",
        "format",
        "d",
        f"{megabytes:,g} MB",
        f"{10 * megabytes:,g} MB",
        "rise",
    )
    for suffix, d in [(".csv", D), (".dat", D), (".parquet", D), (".npy", 64)]:
        path, peaks = folder / f"large{suffix}", []
        for size in (megabytes, 10 * megabytes):
            write(path, size, d)
            peaks.append(peak_megabytes(COMMAND, "fit", path))
            path.unlink()
        print_row(
            [suffix, d, *(f"{peak:.0f}" for peak in peaks), f"{peaks[1] / peaks[0] - 1:+.0%}"]
        )

    print_header("Peak memory of one call, MB", "call", "peak")
    preamble = "import mvn_jax as mvn; from benchmarks.data import *; "
    calls = {
        "verify, 2,000 x 500": "mvn.verify(sample(2000, 500))",
        "fit, 100,000 x 100, 10% missing": "mvn.fit(with_gaps(sample(100_000, 100), 0.1))",
        "factor(10) and verify, 200 x 50,000": (
            "x = factor_rows(200, np.random.default_rng(1).standard_normal((50_000, 10)), 0); "
            "assert mvn.verify(x, mvn.fit(x, mvn.models.factor(10))).verdict.is_maximum"
        ),
    }
    for name, code in calls.items():
        print_row([name, f"{peak_megabytes(preamble + code):.0f}"])


def long_stream(n: int) -> None:
    block = (1000 + data.sample(min(n, 1_000_000), 4)).astype(np.float32)
    shifts = (np.arange(n // len(block)) % 7 / 8).astype(np.float32)  # exact to add in float32

    def chunks() -> Iterator[np.ndarray]:
        return (block + shift for shift in shifts)

    seconds, fit = harness.timed(lambda: mvn.fit(chunks()))
    exact = np.cov(block.T, bias=True, dtype=np.float64) + shifts.var(dtype=np.float64)
    print_header(
        "float32 rows from an iterator, d = 4", "rows", "seconds", "error of the covariance"
    )
    print_row([f"{fit.n:,}", f"{seconds:.1f}", f"{difference(fit.cov, exact):.0e}"])


def main(argv: list[str] | None = None) -> None:
    parser = harness.options(__doc__)
    parser.add_argument(
        "--megabytes", type=float, default=1000, help="the memory test also writes ten times this"
    )
    parts = ["reading", "memory", "stream"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args(argv)
    print(harness.machine())
    with tempfile.TemporaryDirectory() as name:
        if "reading" in options.only:
            reading(Path(name), 0.1 if options.smoke else options.megabytes)
        if "memory" in options.only and not options.smoke:
            memory(Path(name), options.megabytes)
    if "stream" in options.only:
        long_stream(1000 if options.smoke else 10**9)


if __name__ == "__main__":
    main()
