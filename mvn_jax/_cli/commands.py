"""What each command does. Each returns the exit status."""

import argparse
import importlib.util
import os

import numpy as np
import optax

import mvn_jax as mvn
from mvn_jax._cli import choices, inputs
from mvn_jax._cli.inputs import Input, note

_MOST_MATRIX_COLUMNS = 2000  # of a structure, for which the JSON holds d x d matrices
_MOST_TESTED_COLUMNS = 60  # with gaps, for which the test is worth a second fit


def fit(arguments: argparse.Namespace) -> int:
    optimizer = _optimizer(arguments)
    _check_plot(arguments)
    source = inputs.read(arguments, inputs.open_table(arguments))
    result = _fit(source, arguments, optimizer)
    report, errors = mvn.verify(source.dataset, result, quick=True), None
    if arguments.se:
        try:
            errors = mvn.standard_errors(source.dataset, result)
        except ValueError as error:
            note(f"No standard errors: {str(error).splitlines()[0]}")
    _plot(arguments, source, result, report)
    test = result.test or _test_with_gaps(source, result)
    if arguments.json:
        facts = _facts(source, result, report) | {"test": test}
        if arguments.se:
            names = ("mean", "cov", "params")
            facts["standard_errors"] = errors and {name: getattr(errors, name) for name in names}
        print(mvn.files.to_json(facts))
    else:
        parts = [result.text(source.profile())]
        if test is not None and result.test is None:
            parts.append(f"against the unstructured fit: {test}")
        if errors is not None:
            parts.append(str(errors))
        print(*parts, report, sep="\n\n")
    return 0 if result.converged and report.verdict.is_maximum else 1


def verify(arguments: argparse.Namespace) -> int:
    optimizer = _optimizer(arguments)
    _check_plot(arguments)
    source = inputs.read(arguments, inputs.open_table(arguments) if arguments.files else None)
    # Where there is an independent run, --optimizer is for that one.
    is_free = source.model.name == "unstructured" and source.mean is None
    has_complete_rows = (
        source.dataset.sample is not None and not source.dataset.counts.missing_cells
    )
    has_run = is_free and has_complete_rows
    result = _fit(source, arguments, None if has_run else optimizer)
    report = mvn.verify(source.dataset, result, optimizer=optimizer, max_steps=arguments.max_steps)
    _plot(arguments, source, result, report)
    passed = report.verdict.is_maximum
    if arguments.json:
        checks = {"checks": report.checks, "passed": passed}
        print(mvn.files.to_json(_facts(source, result, report) | checks))
    else:
        print(result, report.text(checks=True), sep="\n\n")
    return 0 if passed else 1


def summarize(arguments: argparse.Namespace) -> int:
    if not arguments.output.lower().endswith(".npz"):
        raise ValueError(f"a summary is an .npz file: name it *.npz, not {arguments.output}")
    _check_output(arguments.output, arguments.files)
    table = inputs.open_table(arguments)
    with inputs.telling(table):
        summary = mvn.summarize(table)
    summary.save(arguments.output)
    size = f"{_counted(summary.rows, 'row')} of {_counted(len(summary.mean), 'column')}"
    note(f"Stored {size} in {arguments.output}.")
    return 0


def impute(arguments: argparse.Namespace) -> int:
    table = inputs.open_table(arguments)
    if not table.rows_only:
        raise ValueError("impute needs a file of rows, not a summary or a matrix")
    _check_output(arguments.output, arguments.files)
    source = inputs.read(arguments, table)
    result = _fit(source, arguments, _optimizer(arguments))
    if not result.converged:
        return 1
    if not (verdict := mvn.verify(source.dataset, result, quick=True).verdict).is_maximum:
        raise mvn.ConvergenceError(
            f"nothing was written, because the fit is not a maximum: {verdict}"
        )

    def fill(values: np.ndarray) -> np.ndarray:
        if source.mean is None:
            return mvn.impute(values, result)
        import pyarrow

        # A row without its covariates has no values either, or the fit would have refused it.
        covariates = [table.columns.index(name) for name in source.covariates]
        known = ~np.isnan(values[:, covariates]).any(axis=1)
        frame = mvn.impute(pyarrow.table(list(values[known].T), list(table.columns)), result)
        values = values.copy()
        values[known] = np.column_stack(frame.columns)
        return values

    count = table.write_filled(arguments.output, fill)
    note(f"Filled {_counted(count, 'cell')} and wrote {arguments.output}.")
    return 0


def benchmark(arguments: argparse.Namespace) -> int:
    optimizers = {text: choices.tunable_optimizer(text) for text in arguments.optimizer}
    if arguments.output:
        os.makedirs(arguments.output, exist_ok=True)
    has_model = arguments.model != "unstructured" or arguments.covariates
    data = model = None
    if arguments.files:
        source = inputs.read(arguments, inputs.open_table(arguments))
        data, model = source.dataset, source.model if has_model else None
    elif has_model:
        raise ValueError("--model and --covariates are for your own data; name those with --data")
    names = ("quick", "widths", "conditions", "seeds", "max_steps", "batch_size", "rates", "gap")
    options = {name: getattr(arguments, name) for name in names}
    result = mvn.benchmark(
        optimizers or None, arguments.problem, arguments.coordinates, data, model=model, **options
    )
    print(result.to_json() if arguments.json else result)
    if arguments.output:
        can_plot = importlib.util.find_spec("matplotlib") is not None
        result.save(arguments.output, plots=can_plot, against=arguments.against)
        plots = "So are the plots." if can_plot else "Plots need the extra mvn-jax[plot]."
        note(f"The table, JSON and CSV are in {arguments.output}. {plots}")
    return 0


def _optimizer(arguments: argparse.Namespace) -> optax.GradientTransformation | None:
    return choices.optimizer(arguments.optimizer) if arguments.optimizer else None


def _fit(
    source: Input, arguments: argparse.Namespace, optimizer: optax.GradientTransformation | None
) -> "mvn.Fit":
    """Raises if there is no maximum; a fit that only fell short is returned, to be shown."""
    note(f"Computing on the {source.dataset.device.upper()} in {source.dataset.precision}.")
    options = {
        name: getattr(arguments, name) for name in ("max_steps", "starts", "shrinkage", "reml")
    }
    history = bool(getattr(arguments, "plot", None))
    try:
        return mvn.fit(
            source.dataset, source.model, optimizer=optimizer, history=history, **options
        )
    except mvn.NoMaximumError as error:
        raise mvn.NoMaximumError(str(error).replace("in shrinkage=", "in --shrinkage ")) from None
    except mvn.ConvergenceError as error:
        if error.fit.params is None:
            raise
        note(f"mvn-jax: {str(error).replace('max_steps', '--max-steps')}")
        return error.fit


def _test_with_gaps(source: Input, result: "mvn.Fit") -> object:
    """Against the unstructured model, which has no closed form here."""
    widest = min(_MOST_TESTED_COLUMNS, result.rows_used)
    is_worth_it = result.missing_cells and result.width <= widest
    if result.model == "unstructured" or not result.converged or not is_worth_it:
        return None
    if result.shrinkage is not None:
        return None
    try:
        free = mvn.models.unstructured(mean=source.mean)
        return mvn.compare(result, mvn.fit(source.dataset, free, reml=result.reml))
    except ValueError:  # it has no maximum, or no more parameters
        return None


def _check_output(path: str, sources: list[str]) -> None:
    """Fail before the work, not after it."""
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise ValueError(f"cannot write {path}: its folder does not exist")
    existing = filter(os.path.exists, sources)
    if os.path.exists(path) and any(os.path.samefile(path, source) for source in existing):
        raise ValueError(f"{path} is an input; name another file to write")


def _check_plot(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        if os.path.splitext(arguments.plot)[1][1:].lower() not in mvn.files.picture_formats():
            raise ValueError(f"cannot draw {arguments.plot}: end its name in .png, .svg or .pdf")
        _check_output(arguments.plot, arguments.files)


def _plot(
    arguments: argparse.Namespace, source: Input, result: "mvn.Fit", report: "mvn.Report"
) -> None:
    if arguments.plot:
        figure = mvn.plot_verification(result, report, source.dataset)
        with mvn.files.atomic_write(arguments.plot) as scratch:
            figure.savefig(scratch)


def _facts(source: Input, result: "mvn.Fit", report: "mvn.Report") -> dict[str, object]:
    of_fit = [
        "model",
        "n",
        "rows_used",
        "empty_rows",
        "missing_cells",
        "patterns",
        "mean",
        "sd",
        "params",
        "log_likelihood",
        "shrinkage",
        "reml",
        "n_parameters",
        "steps",
        "status",
        "converged",
    ]
    of_report = [
        "verdict",
        "gradient_norm",
        "hessian_min",
        "hessian_max",
        "closed_form_distance",
        "gap",
        "flat_parameters",
        "zero_variances",
    ]
    has_matrices = result.width <= _MOST_MATRIX_COLUMNS or result.model == "unstructured"
    matrices = ["cov", "corr"] if has_matrices else []
    peaks = ("log_likelihood", "mean", *matrices[:1], "starts")
    return {
        "columns": [str(name) for name in result.columns or range(result.width)],
        "left_out": source.table.left_out if source.table else {},
        "covariates": ["intercept", *source.covariates] if source.mean else [],
        **{name: getattr(result, name) for name in of_fit + matrices},
        "aic": result.aic if result.shrinkage is None else None,
        "bic": result.bic if result.shrinkage is None else None,
        "maxima": [{name: getattr(peak, name) for name in peaks} for peak in result.maxima],
        **{name: getattr(report, name) for name in of_report},
        **source.profile(),
        "device": source.dataset.device,
        "precision": source.dataset.precision,
    }


def _counted(count: int, noun: str) -> str:
    return f"{int(count):,} {noun}{'' if count == 1 else 's'}"
