"""Race a dozen well-known optimizers, and make the tables and figures of docs/optimizers.md."""

import argparse
import functools
from pathlib import Path

import optax

import mvn_jax as mvn

# With the defaults of optax, but without weight decay, which would move the maximum.
DOZEN = {
    "natural gradient": mvn.natural_gradient,
    "L-BFGS": optax.lbfgs(),
    "gradient ascent": optax.sgd,
    "Adam": optax.adam,
    "Nesterov": functools.partial(optax.sgd, momentum=0.9, nesterov=True),
    "Adagrad": optax.adagrad,
    "RMSProp": optax.rmsprop,
    "Rprop": optax.rprop,
    "Lion": functools.partial(optax.lion, weight_decay=0.0),
    "Muon": optax.contrib.muon,
    "Prodigy": optax.contrib.prodigy,
    "Sophia": functools.partial(optax.contrib.sophia, weight_decay=0.0),
}
FIRST_THREE, FIRST_FOUR = (dict(list(DOZEN.items())[:count]) for count in (3, 4))
CONDITIONS = [1, 1e4, 1e8, 1e10, 1e12]
BOTH = ["local", "log-cholesky"]

_race = functools.partial(mvn.benchmark, seeds=5)
PARTS = {
    "complete": lambda: _race(DOZEN, ["complete"], BOTH, conditions=[100], max_steps=2000),
    "minibatch": lambda: _race(DOZEN, ["minibatch"], BOTH, max_steps=2000),
    "models": lambda: _race(FIRST_FOUR, ["gaps", "factor", "regression"], ["local"], max_steps=500),
    "conditioning": lambda: _race(
        FIRST_THREE, ["complete"], BOTH, conditions=CONDITIONS, max_steps=1000
    ),
}


def draw(results: dict[str, mvn.Benchmark], folder: Path) -> None:
    parts = [results[part].records for part in ("complete", "models", "minibatch")]
    of_four = [record for part in parts for record in part if record["optimizer"] in FIRST_FOUR]
    alike = mvn.Benchmark(of_four).select(coordinates="local", dtype="float64", start="near")
    figures = {
        "complete": results["complete"].plot("complete"),
        "conditioning": results["conditioning"].plot("conditioning"),
        "float32": results["conditioning"].plot("float32"),
        "gaps": results["models"].plot("gaps"),
        "minibatch": results["minibatch"].plot("minibatch", against="steps"),
        "profile": alike.plot("profile"),
    }
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"), metavar="FOLDER")
    folder = parser.parse_args().output
    mvn.files.picture_formats()  # raises without matplotlib
    results = {}
    for part, run in PARTS.items():
        results[part] = run()
        results[part].save(folder / part, plots=False)
    draw(results, folder)
    print(f"The figures are in {folder}, and the tables in its subfolders.")


if __name__ == "__main__":
    main()
