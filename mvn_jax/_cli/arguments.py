"""The options of the command."""

import argparse
import csv
from collections.abc import Callable

FILES = "text (also compressed), Parquet, .npy, a stored .npz summary, or - for standard input"
OPTIMIZERS = (
    "natural, lbfgs, adam, sgd or another of optax such as contrib.muon, with settings as in "
    "adam:learning_rate=0.01; or your own MODULE:FUNCTION"
)


def names(text: str) -> tuple[str, ...]:
    """A comma-separated list; a name with a comma in it goes in double quotes."""
    return tuple(name for name in next(csv.reader([text], skipinitialspace=True), []) if name)


def strength(text: str) -> float | str:
    return "oas" if text.lower() == "oas" else float(text)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="mvn-jax",
        description="Maximum likelihood for the multivariate normal, with proof of the maximum.",
        epilog="Exit status: 0 for a verified maximum, 1 if there is none or it was not reached, "
        "2 for bad input.",
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, *groups: argparse.ArgumentParser
    ) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, parents=list(groups))

    reading, fitting, showing = _reading(), _fitting(), _showing()
    fit = command("fit", "print the estimates and the verdict", reading, fitting, showing)
    fit.add_argument("files", nargs="+", metavar="FILE", help=FILES)
    fit.add_argument(
        "--se", action="store_true", help="print standard errors (observed information)"
    )

    verify = command(
        "verify", "check every claim, from gradients to global maximum", reading, fitting, showing
    )
    verify.add_argument(
        "files", nargs="*", metavar="FILE", help=f"{FILES}; default: a seeded sample"
    )

    summarize = command(
        "summarize", "store a summary of complete rows, to fit or merge later", reading
    )
    summarize.add_argument("files", nargs="+", metavar="FILE", help=FILES)
    summarize.add_argument("-o", "--output", required=True, metavar="OUT.npz")

    impute = command(
        "impute", "write a copy with each gap filled by its conditional mean", reading, fitting
    )
    impute.add_argument(
        "files", nargs=1, metavar="FILE", help="CSV or TSV (also compressed), Parquet or .npy"
    )
    impute.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="its suffix sets the format"
    )

    benchmark = command("benchmark", "race optimizers to the maximum", reading)
    _add_benchmark_options(benchmark.add_argument)
    return top


def _add_benchmark_options(add: Callable[..., object]) -> None:
    add("--quick", action="store_true", help="a small grid: seconds in place of minutes")
    add(
        "--optimizer",
        action="append",
        default=[],
        metavar="NAME",
        help=f"{OPTIMIZERS}. Repeat it for several. A learning rate that is not given is tuned",
    )
    add(
        "--problem",
        action="append",
        metavar="NAME",
        help="complete, gaps, factor, regression or minibatch; repeat it for several",
    )
    add(
        "--coordinates",
        action="append",
        metavar="NAME",
        help="local, log-cholesky, softplus-cholesky or precision-cholesky; repeat it for several",
    )
    add("--data", dest="files", nargs="+", metavar="FILE", help=f"your own: {FILES}")
    _add_model_options(add)
    add("--widths", type=int, nargs="+", metavar="D", help="numbers of columns of the seeded data")
    add("--conditions", type=float, nargs="+", metavar="C", help="their condition numbers")
    add("--seeds", type=int, metavar="N", help="how many to report; default: 3, or 1 if quick")
    add("--max-steps", type=int, metavar="N", help="for each run; default: 5000, or 1000 if quick")
    add("--batch-size", type=int, default=32, metavar="N", help="rows in a mini-batch; default: 32")
    add("--rates", type=float, nargs="+", metavar="R", help="the learning rates to try")
    add("--gap", type=float, metavar="NATS", help="report the cost of coming so near the maximum")
    add(
        "--against",
        choices=("steps", "evaluations", "seconds"),
        default="evaluations",
        help="the cost that the plots show; default: evaluations",
    )
    add("--json", action="store_true", help="print the records as JSON instead of a table")
    add("-o", "--output", metavar="FOLDER", help="write the table, JSON, CSV and plots there")


def _reading() -> argparse.ArgumentParser:
    group = argparse.ArgumentParser(add_help=False)
    add = group.add_argument_group("reading").add_argument
    add("--columns", type=names, metavar="A,B", help="use these columns; default: all numeric ones")
    add("--exclude", type=names, default=(), metavar="A,B", help="leave these columns out")
    add(
        "--missing",
        type=names,
        default=(),
        metavar="CODES",
        help="more codes for a gap, as in --missing=-999,-99",
    )
    add("--weights", metavar="COLUMN", help="a column of frequency weights")
    add("--encoding", default="utf-8", metavar="NAME", help="of text, such as cp1252 or utf-16")
    add("--n", type=int, metavar="N", help="FILE is the covariance or correlation matrix of N rows")
    add("--skip", type=int, metavar="N", help="lines to ignore at the top of each file")
    add("--header", type=int, metavar="N", help="lines of names after those; 0 for none")
    add("--rows", type=int, metavar="N", help="read only so many rows of data from each file")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    return group


def _add_model_options(add: Callable[..., object]) -> None:
    add(
        "--model",
        default="unstructured",
        help="unstructured (default), diagonal, isotropic, compound-symmetry, ar1, toeplitz "
        "(these three also as in ar1:heterogeneous), kronecker:P,Q, factor:K, "
        "'factor:a,b,c;d,e,f' (the columns of each factor) or 'graphical:a,b,c;c,d' (the cliques)",
    )
    add(
        "--covariates",
        type=names,
        default=(),
        metavar="A,B",
        help="regress on these columns, with an intercept",
    )


def _fitting() -> argparse.ArgumentParser:
    group = argparse.ArgumentParser(add_help=False)
    add = group.add_argument_group("fitting").add_argument
    _add_model_options(add)
    add(
        "--shrinkage",
        type=strength,
        default=0.0,
        metavar="S",
        help="pull the covariance toward a multiple of the identity: a number in [0, 1), or oas",
    )
    add("--reml", action="store_true", help="maximize the restricted likelihood")
    add("--optimizer", metavar="NAME", help=OPTIMIZERS)
    add(
        "--starts",
        type=int,
        metavar="N",
        help="try N seeded starts and report the distinct maxima; default: as the model needs",
    )
    add("--max-steps", type=int, metavar="N", help="default: 10000")
    return group


def _showing() -> argparse.ArgumentParser:
    group = argparse.ArgumentParser(add_help=False)
    add = group.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print one JSON object instead of tables")
    add(
        "--plot",
        metavar="OUT.png",
        help="draw the convergence, the Hessian's spectrum and the data",
    )
    return group
