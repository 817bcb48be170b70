"""Draw jobs at random from the public calls, and run each beside its fastest peer.

Both sides are timed alike: the first call with nothing compiled, and then the best warm call.
"""

import functools
import json
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import harness
from benchmarks.harness import milliseconds, print_header, print_row
from benchmarks.sweep import densities, estimates, fits
from benchmarks.sweep.draws import MOST_VALUES, Draw, Job
from mvn_jax._display.plots import new_figure

KINDS = [
    functools.partial(densities.density_job, gradient=False),
    functools.partial(densities.density_job, gradient=True),
    functools.partial(densities.density_job, gradient=True),
    estimates.closed_form_job,
    estimates.gaussian_job,
    fits.free_job,
    fits.model_job,
    fits.model_job,
]
_SHORT = 5e-3  # seconds


def measure(job: Job, budget: float) -> dict[str, Any] | None:
    """None if no peer gets our result."""
    jax.clear_caches()
    ours = job.ours(budget)
    assert ours is not None
    ran = {name: found for name, peer in job.peers.items() if (found := peer(budget))}
    ran = {name: found for name, found in ran.items() if job.counts(found.result, ours.result)}
    if not ran:
        return None
    peer = min(ran, key=lambda name: ran[name].seconds)
    # Once more each, so that a slow spell of the machine hits both sides.
    sides = [(job.ours, ours), (job.peers[peer], ran[peer])]
    own, theirs = (min(first.seconds, (run(budget) or first).seconds) for run, first in sides)
    return {
        "call": job.call,
        "details": job.details,
        "seconds": own,
        "peer": peer,
        "peer_seconds": theirs,
        "ratio": theirs / own,
        "is_loss": bool(own > theirs + job.allowance * (theirs < _SHORT)),
        "first_call": ours.first_call,
        "peer_first_call": min(found.first_call for found in ran.values()),
    }


def summary(records: list[dict[str, Any]]) -> str:
    ratios = [record["ratio"] for record in records]
    firsts = [record["peer_first_call"] / record["first_call"] for record in records]
    losses = [record["ratio"] for record in records if record["is_loss"]]
    long = [record["ratio"] for record in records if record["peer_seconds"] >= _SHORT] or [np.nan]
    return (
        f"{len(records)} jobs. Warm: median {np.median(ratios):.2f}x, worst {min(ratios):.2f}x; "
        f"median {np.median(long):.2f}x where the peer takes {_SHORT * 1e3:.0f} ms or more. "
        f"{len(losses)} lose by more than the allowance, "
        f"the worst at {min(losses, default=1):.2f}x. "
        f"First call: median {np.median(firsts):.2f}x, and ours takes a median of "
        f"{np.median([record['first_call'] for record in records]):.2f} s."
    )


def plot(records: list[dict[str, Any]], path: Path) -> None:
    figure = new_figure(11, 4.4)
    warm, first = figure.subplots(1, 2)
    kinds = {"logpdf": "logpdf", "value and gradient": "gradient", "closed_form": "closed_form"}
    for record in records:
        is_fit = record["call"].startswith("fit")
        record["kind"] = "fit" if is_fit else kinds.get(record["call"], "impute, Gaussian")
    for axes, name, title in [(warm, "seconds", "Warm"), (first, "first_call", "First call")]:
        for kind in sorted({record["kind"] for record in records}):
            pairs = np.array([(r[f"peer_{name}"], r[name]) for r in records if r["kind"] == kind])
            axes.loglog(pairs[:, 0], pairs[:, 0] / pairs[:, 1], "o", markersize=4, label=kind)
        axes.axhline(1, color="black", linewidth=1)
        axes.set(title=title, xlabel="the fastest peer's seconds", ylabel="its time / ours")
        axes.grid(alpha=0.3)
    figure.legend(*warm.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--jobs", type=int, default=40, help="for each seed")
    parser.add_argument("--only", type=int, nargs="+", metavar="JOB", help="run these again")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="for JSON and a plot")
    options = parser.parse_args(argv)
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")  # the peers'
    print(harness.machine())
    columns = "job", "call", "data", *harness.HEADER, "first call, s", "the peers' best, s"
    records, indices = [], options.only or range(len(KINDS) if options.smoke else options.jobs)
    for seed in options.seed:
        print_header(f"Seed {seed}", *columns)
        for index in indices:
            job = KINDS[index % len(KINDS)](Draw(seed, index, 64 if options.smoke else MOST_VALUES))
            if (record := measure(job, 0 if options.smoke else 0.15)) is None:
                print_row([index, job.call, job.details, "no peer has our result"])
                continue
            records.append({"seed": seed, "job": index} | record)
            times = (
                milliseconds(record["seconds"]),
                record["peer"],
                milliseconds(record["peer_seconds"]),
            )
            firsts = f"{record['first_call']:.3f}", f"{record['peer_first_call']:.3f}"
            ratio = f"{record['ratio']:.2f}x" + " LOSS" * record["is_loss"]
            print_row([index, job.call, job.details, *times, ratio, *firsts])
    print(f"\n{summary(records)}")
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "sweep.json").write_text(json.dumps(records))
        plot(records, options.output / "sweep.png")


if __name__ == "__main__":
    main()
