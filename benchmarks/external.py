"""Peers in R, which are optional: set RSCRIPT, or have Rscript on the path."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Ran(NamedTuple):
    seconds: float  # the best of two runs
    numbers: np.ndarray
    process_seconds: float  # from starting R to the end of the first run


def run_r(package: str, code: str, rows: np.ndarray, before: str = "") -> Ran | None:
    """Time `code`, which sees the matrix `x` and whatever `before` made of it."""
    rscript = os.environ.get("RSCRIPT") or shutil.which("Rscript")
    if rscript is None:
        return None
    script = f"""
        if (!suppressMessages(require({package}))) quit(status = 3)
        x <- matrix(readBin("rows", "double", {rows.size}), ncol = {rows.shape[1]}, byrow = TRUE)
        x[is.nan(x)] <- NA
        {before}
        run <- function() {{
            start <- Sys.time()
            result <<- {{ {code} }}
            as.numeric(Sys.time() - start, units = "secs")
        }}
        first <- run()
        process <- proc.time()[["elapsed"]]
        writeBin(c(min(first, run()), process, as.numeric(result)), "result")
    """
    with tempfile.TemporaryDirectory() as folder:
        rows.tofile(Path(folder, "rows"))
        Path(folder, "script.R").write_text(script)
        process = subprocess.run([rscript, "script.R"], cwd=folder, capture_output=True, text=True)
        if process.returncode == 3:
            return None
        if process.returncode:
            raise RuntimeError(process.stderr)
        seconds, whole, *numbers = np.fromfile(Path(folder, "result"))
    return Ran(seconds, np.array(numbers), whole)
