"""What each command does. Each returns the exit status."""

import argparse
import json
import math
import os
from typing import Any

import numpy as np

import mvn_jax as mvn
from mvn_jax._cli import checks, choices, inputs
from mvn_jax._cli.inputs import Input, note
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.placement import host_float64
from mvn_jax._display import tables
from mvn_jax._display.tables import counted
from mvn_jax._extras import require
from mvn_jax._fitting import failures
from mvn_jax._inference import errors_after
from mvn_jax._io.atomic import atomic_write
from mvn_jax._literal import SAMPLE_VALUES, literal_run
from mvn_jax._verify import examine, with_literal_run

_DEVICE = {"device": "cpu", "precision": "float64"}  # files come in chunks too small to send


def fit(arguments: argparse.Namespace) -> int:
    optimizer = _optimizer(arguments)
    _check_plot(arguments)
    source = inputs.read(inputs.open_table(arguments), SAMPLE_VALUES if arguments.plot else 0)
    result = _fit(source.dataset, arguments, optimizer)
    examination = examine(source.dataset, result)
    report, errors = examination.report, None
    if arguments.se:
        try:
            errors = errors_after(examination, source.dataset, result, "observed")
        except ValueError as error:
            note(f"No standard errors: {str(error).splitlines()[0]}")
    _plot(arguments, source.dataset, result, report)
    if arguments.json:
        print(
            to_json(
                _facts(source, result, report)
                | ({"standard_errors": errors} if arguments.se else {})
            )
        )
    else:
        profile = source.profile
        seen = (
            {}
            if profile is None
            else {"count": profile.count, "minimum": profile.minimum, "maximum": profile.maximum}
        )
        print(tables.fit_text(result, seen, errors), report, sep="\n\n")
    return 0 if result.converged and report.verdict.is_maximum else 1


def verify(arguments: argparse.Namespace) -> int:
    optimizer = _optimizer(arguments)
    _check_plot(arguments)
    source = (
        inputs.read(inputs.open_table(arguments), SAMPLE_VALUES)
        if arguments.files
        else inputs.seeded_sample(SAMPLE_VALUES)
    )
    dataset = source.dataset
    # Where there is an independent run, --optimizer is for that one.
    has_literal_run = dataset.summary is not None and dataset.sample is not None
    has_literal_run &= choices.parse_model(arguments.model)[0] == "unstructured"
    result = _fit(dataset, arguments, None if has_literal_run else optimizer)
    report = examine(dataset, result).report
    with host_float64():
        if has_literal_run:
            report = with_literal_run(report, literal_run(dataset, optimizer, arguments.max_steps))
        claims = checks.all_checks(dataset, result, report)
    passed = report.verdict.is_maximum and all(check.passed is not False for check in claims)
    verdict = report.verdict if passed or not report.verdict.is_maximum else "not verified"
    _plot(arguments, dataset, result, report)
    if arguments.json:
        print(
            to_json(
                _facts(source, result, report)
                | {"checks": claims, "passed": passed, "verdict": verdict}
            )
        )
    else:
        words = {True: "pass", False: "FAIL", None: "skip"}
        lines = tables.table(
            ([words[check.passed], check.claim, check.evidence] for check in claims), left=3
        )
        print(result, lines, *tables.report_notes(report), f"verdict: {verdict}", sep="\n\n")
    return 0 if passed else 1


def summarize(arguments: argparse.Namespace) -> int:
    if not arguments.output.lower().endswith(".npz"):
        raise ValueError(f"a summary is an .npz file: name it *.npz, not {arguments.output}")
    _check_output(arguments.output, arguments.files)
    dataset = inputs.read(inputs.open_table(arguments), complete_only=True).dataset
    mvn.summarize(dataset).save(arguments.output)
    size = f"{counted(dataset.used_rows, 'row')} of {counted(dataset.width, 'column')}"
    note(f"Stored {size} in {arguments.output}.")
    return 0


def impute(arguments: argparse.Namespace) -> int:
    table = inputs.open_table(arguments)
    if not table.rows_only:
        raise ValueError("impute needs a file of rows, not a summary or a matrix")
    _check_output(arguments.output, arguments.files)
    dataset = inputs.read(table).dataset
    result = _fit(dataset, arguments, _optimizer(arguments))
    if not result.converged:
        return 1
    if (verdict := examine(dataset, result).report.verdict) and not verdict.is_maximum:
        raise mvn.ConvergenceError(
            f"nothing was written, because the fit is not a maximum: {verdict}"
        )
    cells = table.write_filled(arguments.output, lambda values: mvn.impute(values, result))
    note(f"Filled {counted(cells, 'cell')} and wrote {arguments.output}.")
    return 0


def _optimizer(arguments: argparse.Namespace) -> Any:
    return arguments.optimizer and choices.make_optimizer(
        *choices.parse_optimizer(arguments.optimizer)
    )


def _fit(dataset: Dataset, arguments: argparse.Namespace, optimizer: Any) -> mvn.Fit:
    """Raises if there is no maximum; a fit that only fell short is returned, to be shown."""
    model = choices.make_model(arguments.model, tables.column_names(dataset.columns, dataset.width))
    note(f"Computing on the {_DEVICE['device'].upper()} in {_DEVICE['precision']}.")
    if (error := failures.obstacle(dataset, model)[1]) is not None:
        raise error
    options = {"max_steps": arguments.max_steps, "starts": arguments.starts}
    history = bool(getattr(arguments, "plot", None))
    result = mvn.fit(dataset, model, optimizer=optimizer, history=history, throw=False, **options)
    if result.status == mvn.Status.NO_MAXIMUM:
        raise failures.constant_column(dataset, model) or failures.loop_error(result)
    if not result.converged:
        note(f"mvn-jax: {failures.loop_error(result)}")
    return result


def _check_output(path: str, sources: list[str]) -> None:
    """Fail before the work, not after it."""
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise ValueError(f"cannot write {path}: its folder does not exist")
    if os.path.exists(path) and any(
        os.path.exists(source) and os.path.samefile(path, source) for source in sources
    ):
        raise ValueError(f"{path} is an input; name another file to write")


def _check_plot(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        formats = require(
            "matplotlib.backend_bases", "plot"
        ).FigureCanvasBase.get_supported_filetypes()
        if os.path.splitext(arguments.plot)[1][1:].lower() not in formats:
            raise ValueError(f"cannot draw {arguments.plot}: end its name in .png, .svg or .pdf")
        _check_output(arguments.plot, arguments.files)


def _plot(
    arguments: argparse.Namespace, dataset: Dataset, result: mvn.Fit, report: mvn.Report
) -> None:
    if arguments.plot:
        from mvn_jax._display.plots import plot_verification

        figure = plot_verification(result, report, dataset.sample and dataset.sample.values)
        with atomic_write(arguments.plot) as scratch:
            figure.savefig(scratch)


def _facts(source: Input, result: mvn.Fit, report: mvn.Report) -> dict[str, Any]:
    of_fit = (
        "model n rows_used empty_rows missing_cells patterns mean cov corr params log_likelihood "
        "aic bic n_parameters steps status converged maxima"
    )
    of_report = (
        "verdict gradient_norm hessian_min hessian_max closed_form_distance gap "
        "flat_parameters zero_variances"
    )
    facts = {
        "columns": tables.column_names(result.columns, len(result.cov)),
        "left_out": source.left_out,
    }
    facts |= {name: getattr(result, name) for name in of_fit.split()}
    facts |= {name: getattr(report, name) for name in of_report.split()}
    if source.profile is not None:
        facts |= {name: getattr(source.profile, name) for name in ("count", "minimum", "maximum")}
    return facts | _DEVICE


def to_json(facts: dict[str, Any]) -> str:
    return json.dumps(_plain(facts), allow_nan=False)


def _plain(value: Any) -> Any:
    """Only what JSON has: a NaN becomes null."""
    if isinstance(value, mvn.Status):
        return str(value)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
