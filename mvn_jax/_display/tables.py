"""Results as plain-text tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import mvn_jax as mvn
from mvn_jax._arrays.wording import entry_names
from mvn_jax._io.text import printable
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._status import Status, Verdict

Labels = Sequence[object] | None
Label = Callable[[str, int, int], Labels]  # of a parameter's name, an axis and its size

MOST_ROWS = 60
MOST_CORRELATIONS = 16
ALL_ROWS = 10_000
SYMMETRIC = ("cov", "precision", "factor_cov", "left", "right")  # of the built-in parameters
_LEAST_P = 1e-300  # soon after which float64 has only zero


def table(rows: Iterable[Sequence[object]], left: int = 1, most: int = 10**9) -> str:
    """Aligned columns: the first `left` to the left, and the others to the right."""
    rows = list(rows)
    if len(rows) > most + 2:
        rows = [*rows[:most], [f"({len(rows) - most:,} more)"] + [""] * (len(rows[0]) - 1)]
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def _cell(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, float | np.floating) else printable(str(value))


def column_names(columns: Labels, d: int) -> list[str]:
    return [str(name) for name in (range(d) if columns is None else columns)]


def fit_text(fit: "mvn.Fit", more: Mapping[str, Iterable[object]]) -> str:
    """It forms no matrix that is too large to show. `more` has further values for each column."""
    parts = [_heading(fit), _column_table(fit, more)]
    if 1 < fit.width <= MOST_CORRELATIONS and fit.sd.ndim == 1:
        parts.append(_triangle("correlation", fit.corr, fit.columns))
    if fit.params is not None:
        parts += _parameter_tables(fit)
    if fit.maxima:
        objective = "log-likelihood" if fit.shrinkage is None else "objective"
        found = ([f"{float(peak.log_likelihood):.6f}", peak.starts] for peak in fit.maxima)
        parts.append(table([[f"distinct maxima: {objective}", "starts"], *found]))
    return "\n\n".join(parts + _boundary_note(fit.zero_variances))


def _heading(fit: "mvn.Fit") -> str:
    ending = f"{Status(int(fit.status))} after {counted(fit.steps, 'step')}"
    lines = [f"{fit.model} model{_method(fit)}: {ending}", _counts(fit), _scores(fit)]
    if fit._flat:
        lines.append("not identified: other estimates fit as well, and verify names the parameters")
    if (test := fit.test) is not None:
        lines.append(f"against the unstructured fit: {test}")
    return "\n".join(lines)


def _counts(fit: "mvn.Fit") -> str:
    counts = [counted(fit.rows_used, "row"), counted(fit.width, "column")]
    if float(fit.n) != float(fit.rows_used):
        counts.append(f"total weight {float(fit.n):.7g}")
    if fit.missing_cells:
        patterns = "" if fit.patterns is None else f" in {counted(fit.patterns, 'pattern')}"
        counts.append(counted(fit.missing_cells, "missing cell") + patterns)
    if fit.empty_rows:
        counts.append(f"{counted(fit.empty_rows, 'empty row')} skipped")
    return ", ".join(counts)


def _column_table(fit: "mvn.Fit", more: Mapping[str, Iterable[object]]) -> str:
    by_column: dict[str, Iterable[object]] = {"column": column_names(fit.columns, fit.width)}
    for name, values in {"mean": np.asarray(fit.mean), "sd": np.asarray(fit.sd)}.items():
        if values.ndim == 1:
            by_column[name] = values
        else:  # each row has its own
            by_column[f"average {name}"] = values.mean(axis=0)
    by_column |= more
    rows = zip(*by_column.values(), strict=True)
    return table([list(by_column), *rows], most=ALL_ROWS if more else MOST_ROWS)


def _method(fit: "mvn.Fit") -> str:
    if fit.shrinkage is not None:
        return f" with shrinkage {float(fit.shrinkage):.4g}"
    return " by REML" if fit.reml else ""


def _scores(fit: "mvn.Fit") -> str:
    kind = "restricted log-likelihood" if fit.reml else "log-likelihood"
    text = f"{kind} {float(fit.log_likelihood):.6f}, {counted(fit.n_parameters, 'parameter')}"
    if fit.shrinkage is not None:
        return text
    return f"{text}, AIC {float(fit.aic):.3f}, BIC {float(fit.bic):.3f}"


def _parameter_tables(fit: "mvn.Fit") -> Iterator[str]:
    label = fit._model.naming(fit.params, fit.columns).axis_labels
    params = jax.tree.map(np.asarray, fit.params)
    if fit.model == "custom":
        yield from _listed(params, label, np.ones(len(flat(params)), bool))
        return
    params = {key: value for key, value in params.items() if key not in ("mean", "cov")}
    if "loadings" in params:
        yield from _factor_tables(params, label)
    if np.ndim(params.get("coefficients", 0)) == 2:
        names = label("coefficients", 0, 0) or ()
        heads = [index if name is None else name for index, name in enumerate(names)]
        yield _matrix("coefficients", params.pop("coefficients").T, fit.columns, heads)
    is_free = flat(params) != 0  # the model fixes the zeros
    yield from _listed(params, label, is_free & lower_halves(params))


def _listed(params: PyTree, label: Label, shown: np.ndarray) -> Iterator[str]:
    """A line for each entry that is `shown`, if there are any."""
    places = np.flatnonzero(shown)[:MOST_ROWS]
    rows = list(zip(entry_names(params, label, places), flat(params)[places], strict=True))
    if hidden := shown.sum() - len(places):
        rows.append((f"({hidden:,} more)", ""))
    if rows:
        yield table([["parameter", "estimate"], *rows])


def _factor_tables(params: dict[str, np.ndarray], label: Label) -> Iterator[str]:
    """It takes what it shows out of `params`."""
    loadings, unique = params.pop("loadings"), params.pop("unique_variances")
    d, k = loadings.shape
    factors = label("loadings", 1, k) or [f"factor {j + 1}" for j in range(k)]
    cells = np.column_stack([loadings, unique])[: MOST_ROWS + 3].astype(object)
    cells[:, :k][cells[:, :k] == 0] = ""
    yield _matrix("loadings", cells, label("loadings", 0, d), [*factors, "unique variance"], d)
    if (cov := params.pop("factor_cov", None)) is not None:
        sd = np.sqrt(np.diag(cov))
        with np.errstate(invalid="ignore", divide="ignore"):
            yield _triangle("factor correlation", cov / np.outer(sd, sd), factors, sd**2)


def _matrix(
    title: str, cells: np.ndarray, rows: Labels, heads: Sequence[object], count: int | None = None
) -> str:
    """Of `count` rows, of which `cells` has at least those that are shown."""
    names = column_names(rows, count or len(cells))
    body = [[name, *row] for name, row in zip(names, cells, strict=False)]
    body += [[""] * len(body[0])] * (len(names) - len(body))
    return table([[title, *heads], *body], most=MOST_ROWS)


def _triangle(title: str, corr: Array, names: Labels, variances: np.ndarray | None = None) -> str:
    corr, d = np.asarray(corr), len(corr)
    if names is None:
        heads, labels = range(d), column_names(None, d)
    else:  # as heads the names would be too wide, so they get numbers
        heads = range(1, d + 1)
        labels = [f"{number:>2} {name}" for number, name in zip(heads, names, strict=True)]
    rows: list[list[object]] = [[title, *heads]]
    for i, label in enumerate(labels):
        rows.append([label, *(f"{corr[i, j]:.3f}" if j <= i else "" for j in range(d))])
    if variances is not None:
        rows = [[*row, last] for row, last in zip(rows, ["variance", *variances], strict=True)]
    return table(rows)


def lower_halves(params: Mapping[str, Array]) -> np.ndarray:
    """True for each entry, except above the diagonal of a symmetric matrix."""
    every = {key: np.ones(np.shape(value), bool) for key, value in params.items()}
    return flat({key: np.tril(own) if key in SYMMETRIC else own for key, own in every.items()})


def flat(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.zeros(0, bool), *map(np.ravel, jax.tree.leaves(tree))])


def report_text(report: "mvn.Report") -> str:
    verdict = (
        report.verdict if isinstance(report.verdict, str) else list(Verdict)[int(report.verdict)]
    )
    rows = [
        ["verdict", str(verdict)],
        ["gradient", f"{report.gradient_norm:.1e} (tolerance {report.tolerance:.1e})"],
        ["Hessian eigenvalues", f"{report.hessian_min:.6g} to {report.hessian_max:.6g}"],
    ]
    if report.gap is not None:
        rows.append(["distance to closed form", f"{report.closed_form_distance:.1e}"])
        rows.append(["gap to closed form", f"{report.gap:.1e} nats"])
    if report.literal is not None:
        rows.append(["literal formula", literal_text(report.literal)])
    if verdict == Verdict.NOT_VERIFIED:
        rows += [
            ["failed", f"{name}: {detail}"]
            for name, passed, detail in report.checks
            if passed is False
        ]
    return "\n\n".join([table(rows, left=2), *_report_notes(report)])


def checks_text(report: "mvn.Report") -> str:
    words = {True: "pass", False: "FAIL", None: "skip"}
    lines = table(([words[passed], name, detail] for name, passed, detail in report.checks), left=3)
    return "\n\n".join([lines, *_report_notes(report), f"verdict: {report.verdict}"])


def _report_notes(report: "mvn.Report") -> list[str]:
    named = {
        "Not identified": report.flat_parameters,
        "No parameters, as they move no cell": report.unused_parameters,
    }
    notes = [f"{title}: {some(names)}" for title, names in named.items() if names]
    return notes + _boundary_note(report.zero_variances)


def literal_text(run: Any) -> str:
    rows = f"{run.rows:,} evenly spaced rows" if run.subsampled else f"all {run.rows:,} rows"
    ending = f"{run.status} after {counted(run.steps, 'step')}"
    return f"{run.distance:.1e} from the closed form of {rows}; {ending}"


def _boundary_note(names: Sequence[str]) -> list[str]:
    told = [
        "a combination of the factors (factor_cov)" if name == "factor_cov" else name
        for name in names
    ]
    return [f"Heywood case: the variance ran to zero for {some(told)}"] if names else []


def some(names: Sequence[str], limit: int = 20) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return printable(", ".join(names[:limit])) + more


def p_text(p_value: float) -> str:
    return f"<{_LEAST_P}" if p_value < _LEAST_P else f"{p_value:.3g}"


def counted(count: Scalar, noun: str) -> str:
    return f"{int(count):,} {noun}{'' if int(count) == 1 else 's'}"
