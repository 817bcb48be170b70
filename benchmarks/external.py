"""Peers in R, which are optional: set RSCRIPT, or have Rscript on the path."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np


def run_r(package: str, code: str, rows: np.ndarray) -> tuple[float, np.ndarray] | None:
    """The best seconds of two runs of `code`, which sees the matrix `x`, and its numbers."""
    rscript = os.environ.get("RSCRIPT") or shutil.which("Rscript")
    if rscript is None:
        return None
    script = f"""
        if (!suppressMessages(require({package}))) quit(status = 3)
        x <- matrix(readBin("rows", "double", {rows.size}), ncol = {rows.shape[1]}, byrow = TRUE)
        x[is.nan(x)] <- NA
        seconds <- Inf
        for (run in 1:2) seconds <- min(seconds, system.time(result <- {{ {code} }})[["elapsed"]])
        writeBin(c(seconds, as.numeric(result)), "result")
    """
    with tempfile.TemporaryDirectory() as folder:
        rows.tofile(Path(folder, "rows"))
        Path(folder, "script.R").write_text(script)
        process = subprocess.run([rscript, "script.R"], cwd=folder, capture_output=True, text=True)
        if process.returncode == 3:
            return None
        if process.returncode:
            raise RuntimeError(process.stderr)
        seconds, *numbers = np.fromfile(Path(folder, "result"))
    return seconds, np.array(numbers)
