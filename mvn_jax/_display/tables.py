"""Results as plain-text tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from mvn_jax._core.model import CUSTOM
from mvn_jax._io.text import printable
from mvn_jax._status import Status

MOST_ROWS = 60
MOST_CORRELATIONS = 16


def table(rows: Iterable[Sequence[Any]], left: int = 1, most: int = 10**9) -> str:
    """Aligned columns: the first `left` to the left, and the others to the right."""
    cells = [[_cell(value) for value in row] for row in rows]
    if len(cells) > most + 2:
        hidden = len(cells) - most
        cells = [*cells[:most], [f"({hidden} more)"] + [""] * (len(cells[0]) - 1)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def _cell(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float | np.floating) else printable(str(value))


def column_names(columns: Sequence[Any] | None, d: int) -> list[str]:
    return [str(name) for name in (range(d) if columns is None else columns)]


def parameter_names(params: Any, columns: Sequence[Any] | None = None) -> list[str]:
    """A name for every entry of a pytree. Given `columns`, they label the axes of that length."""
    names = []
    for path, leaf in jax.tree.leaves_with_path(params):
        stem = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
        axes = [
            column_names(columns if columns and size == len(columns) else None, size)
            for size in np.shape(leaf)
        ]
        for index in np.ndindex(np.shape(leaf)):
            labels = ", ".join(axis[position] for axis, position in zip(axes, index, strict=True))
            names.append(f"{stem}[{labels}]" if index else stem)
    return names


def parameter_table(fit: Any, errors: Any = None) -> str:
    """The parameters with their standard errors; without those, all but the mean."""
    params = fit.params
    custom = fit.model == CUSTOM
    trees = [params] if errors is None else [params, errors.params]
    names = parameter_names(params, None if custom else fit.columns)
    values = [np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]) for tree in trees]
    shown = values[0] != 0 if not custom else np.ones(len(names), bool)  # zeros are structural
    if not custom:
        shown &= np.concatenate(
            [_worth_showing(key, params[key], errors is not None) for key in sorted(params)]
        )
    rows = [row for row, show in zip(zip(names, *values, strict=True), shown, strict=True) if show]
    header = ["parameter", "estimate", "standard error"][: 1 + len(trees)]
    return table([header, *rows], most=MOST_ROWS if errors is None else len(rows))


def _worth_showing(key: str, value: Any, with_mean: bool) -> np.ndarray:
    if key in ("cov", "precision", "factor_cov"):
        return np.tri(len(value), dtype=bool).ravel()
    return np.full(np.size(value), with_mean or key != "mean")


def fit_text(fit: Any, more_columns: dict[str, Any] | None = None, errors: Any = None) -> str:
    mean, d = np.atleast_2d(fit.mean).mean(axis=0), len(fit.cov)
    names = column_names(fit.columns, d)
    counts = [counted(fit.rows_used, "row"), counted(d, "column")]
    if float(fit.n) != float(fit.rows_used):
        counts.append(f"total weight {float(fit.n):.7g}")
    if fit.missing_cells:
        counts.append(
            f"{counted(fit.missing_cells, 'missing cell')} in {counted(fit.patterns, 'pattern')}"
        )
    if fit.empty_rows:
        counts.append(f"{counted(fit.empty_rows, 'empty row')} skipped")
    by_column = {"column": names, "mean" if np.ndim(fit.mean) == 1 else "average mean": mean}
    by_column |= {"sd": np.sqrt(np.diag(fit.cov))} | (more_columns or {})
    parts = [
        f"{fit.model} model: {Status(int(fit.status))} after {counted(fit.steps, 'step')}\n"
        f"{', '.join(counts)}\n"
        f"log-likelihood {float(fit.log_likelihood):.6f}, "
        f"{counted(fit.n_parameters, 'parameter')}, "
        f"AIC {float(fit.aic):.3f}, BIC {float(fit.bic):.3f}",
        table(
            [list(by_column), *zip(*by_column.values(), strict=True)],
            most=10**9 if more_columns else MOST_ROWS,
        ),
    ]
    if 1 < d <= MOST_CORRELATIONS:
        corr = np.asarray(fit.corr)
        heads = names if fit.columns is None else range(1, d + 1)  # names would be too wide
        labels = names if fit.columns is None else map("{:>2} {}".format, heads, names)
        rows = (
            [label, *(f"{corr[i, j]:.3f}" if j <= i else "" for j in range(d))]
            for i, label in enumerate(labels)
        )
        parts.append(table([["correlation", *heads], *rows]))
    if errors is not None or (fit.model != "unstructured" and fit.params is not None):
        parts.append(parameter_table(fit, errors))
    if fit.maxima:
        found = ([f"{float(peak.log_likelihood):.6f}", peak.starts] for peak in fit.maxima)
        parts.append(table([["distinct maxima: log-likelihood", "starts"], *found]))
    return "\n\n".join(parts + _boundary_note(fit.zero_variances))


def report_text(report: Any) -> str:
    rows = [
        ["verdict", str(report.verdict)],
        ["gradient", f"{report.gradient_norm:.1e} (tolerance {report.tolerance:.1e})"],
        ["Hessian eigenvalues", f"{report.hessian_min:.6g} to {report.hessian_max:.6g}"],
    ]
    if report.gap is not None:
        rows.append(["distance to closed form", f"{report.closed_form_distance:.1e}"])
        rows.append(["gap to closed form", f"{report.gap:.1e} nats"])
    if report.literal is not None:
        rows.append(["literal formula", literal_text(report.literal)])
    return "\n\n".join([table(rows, left=2), *report_notes(report)])


def report_notes(report: Any) -> list[str]:
    flat = [f"Not identified: {_some(report.flat_parameters)}"] if report.flat_parameters else []
    return flat + _boundary_note(report.zero_variances)


def literal_text(run: Any) -> str:
    rows = f"{run.rows:,} evenly spaced rows" if run.subsampled else f"all {run.rows:,} rows"
    ending = f"{run.status} after {counted(run.steps, 'step')}"
    return f"{run.distance:.1e} from the closed form of {rows}; {ending}"


def _boundary_note(names: Sequence[str]) -> list[str]:
    return [f"Heywood case: the variance ran to zero for {_some(names)}"] if names else []


def _some(names: Sequence[str], limit: int = 20) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return printable(", ".join(names[:limit])) + more


def counted(count: Any, noun: str) -> str:
    return f"{int(count):,} {noun}{'' if int(count) == 1 else 's'}"
