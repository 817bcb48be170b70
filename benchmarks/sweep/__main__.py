"""Draw jobs at random from the public calls, and run each beside its fastest peer.

Both sides are timed alike: the first call with nothing compiled, and then the best warm call.
"""

import functools
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import harness, peers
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
_PLAIN_WIN = 30  # a ratio that no noise explains
_NOTICEABLE = 0.02  # seconds; a job is long if either side takes so much


class Record(NamedTuple):
    call: str
    details: str
    seconds: float
    peer: str
    peer_seconds: float
    peer_is_right: bool
    first_call: float
    peer_first_call: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def is_long(self) -> bool:
        return max(self.seconds, self.peer_seconds) >= _NOTICEABLE

    @property
    def kind(self) -> str:
        return self.call.partition(",")[0]

    def cells(self) -> list[str]:
        peer = self.peer if self.peer_is_right else f"{self.peer}, whose result is worse"
        times = milliseconds(self.seconds), peer, milliseconds(self.peer_seconds)
        firsts = f"{self.first_call:.3f}", f"{self.peer_first_call:.3f}"
        return [self.call, self.details, *times, f"{self.ratio:.2f}x", *firsts]


def measure(job: Job, budget: float) -> Record:
    """Race the fastest peer that is right or, if none is, the fastest of all."""
    jax.clear_caches()
    ours = job.ours(budget)
    assert ours is not None
    ran = {}
    for name, run in job.peers.items():
        with peers.tolerated(name):
            if found := run(budget):
                ran[name] = found
    right = {name: found for name, found in ran.items() if job.counts(found.result, ours.result)}
    rivals = right or ran
    peer = min(rivals, key=lambda name: rivals[name].seconds)
    own, theirs = ours.seconds, rivals[peer].seconds
    if theirs < _PLAIN_WIN * own:  # once more each, so that a slow spell hits both sides
        own = min(own, (job.ours(budget) or ours).seconds)
        theirs = min(theirs, (job.peers[peer](budget) or rivals[peer]).seconds)
    their_first = min(found.first_call for found in rivals.values())
    return Record(
        job.call, job.details, own, peer, theirs, bool(right), ours.first_call, their_first
    )


def print_summary(records: list[Record]) -> None:
    long = sorted((record for record in records if record.is_long), key=lambda each: each.ratio)
    losses = [record for record in long if record.ratio < 1]
    print(
        f"\n{len(long)} of {len(records)} jobs take a side {_NOTICEABLE * 1e3:.0f} ms or more. "
        f"Their median is {np.median([record.ratio for record in long] or np.nan):.2f}x, "
        f"and {len(losses)} lose:"
    )
    for record in losses:
        print(f"- {record.ratio:.2f}x: {record.call}, {record.details}, against {record.peer}")

    columns = "call", "short jobs", "ours, ms", "the peer, ms", "our first call, s", "the peer's, s"
    print_header("Our fixed costs: the medians of the other jobs", *columns)
    for kind in sorted({record.kind for record in records if not record.is_long}):
        short = [record for record in records if record.kind == kind and not record.is_long]
        times = [(r.seconds, r.peer_seconds, r.first_call, r.peer_first_call) for r in short]
        ours, theirs, our_first, their_first = np.median(times, axis=0)
        warm = milliseconds(ours), milliseconds(theirs)
        print_row([kind, len(short), *warm, f"{our_first:.2g}", f"{their_first:.2g}"])


def plot(records: list[Record], path: Path) -> None:
    figure = new_figure(7, 4.8)
    axes = figure.subplots()
    for kind in sorted({record.kind for record in records}):
        own = [record for record in records if record.kind == kind]
        slower = [max(record.seconds, record.peer_seconds) for record in own]
        axes.loglog(slower, [record.ratio for record in own], "o", markersize=4, label=kind)
    axes.axhline(1, color="black", linewidth=1)
    axes.axvline(_NOTICEABLE, color="black", linewidth=1, linestyle=":")
    axes.set(xlabel="seconds of the slower side", ylabel="the peer's time / ours")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4)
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
            records.append(measure(job, 0 if options.smoke else 0.15))
            print_row([index, *records[-1].cells()])
    print_summary(records)
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "sweep.json").write_text(json.dumps([each._asdict() for each in records]))
        plot(records, options.output / "sweep.png")


if __name__ == "__main__":
    main()
