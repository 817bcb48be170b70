"""Draw a call, a model or structure, a route and a size. One setting serves several cases."""

import collections
import dataclasses
import warnings

import numpy as np

from tests.differential import densities, fits, routes, summaries
from tests.differential.families import FAMILIES
from tests.differential.oracle import Undecidable
from tests.differential.samples import choose
from tests.differential.structures import STRUCTURES

CALLS = {
    "logpdf": densities.logpdf, "gradient": densities.gradient, "kl": densities.kl,
    "condition": densities.condition, "impute": densities.impute,
    "summarize": summaries.summarize, "merge": summaries.merge, "stream": summaries.stream,
    "closed_form": summaries.closed_form, "fit": fits.fit,
}  # fmt: skip
TAKES_WEIGHTS = ("gradient", "summarize", "closed_form", "fit")
TAKES_MASK = ("logpdf", "gradient", "fit")


@dataclasses.dataclass(frozen=True)
class Setting:
    call: str
    subject: str  # a structure or a family
    route: routes.Route
    n: int
    d: int
    weighted: bool = False
    gaps: bool = False
    mean: str = "free"
    lowered: tuple = dataclasses.field(default=(), repr=False)
    accelerator: bool = False
    objective: str = ""  # or "shrinkage" or "reml"

    @property
    def precision(self):
        """Host rows are estimated from in float64, however they are stored."""
        return np.float64 if self.route.how == "host" else self.route.dtype

    def __str__(self):
        flags = [
            name for name in ("weighted", "gaps", "lowered", "accelerator") if vars(self)[name]
        ]
        words = [self.call, self.subject, f"{self.n} x {self.d}", str(self.route), *flags]
        words.append(self.objective)
        return ", ".join(filter(None, [*words, self.mean != "free" and f"{self.mean} mean"]))


def draw_setting(seed):
    random = np.random.default_rng(seed)
    call = choose(random, [*CALLS, "gradient", "fit", "fit"])
    subject, widths = "", (1, 2, 3, 4, 5, 8, 9, 12, 16, 17, 33, 49, 64)
    if call == "fit":
        subject = choose(random, [*FAMILIES, "unstructured", "unstructured"])
        widths = FAMILIES[subject].widths
    elif call in ("logpdf", "gradient"):
        subject = choose(random, STRUCTURES)
    elif call in ("kl", "condition", "impute"):  # a Gaussian takes no precision matrix
        subject, widths = choose(random, sorted(set(STRUCTURES) - {"precision"})), widths[1:]
    d = choose(random, widths)
    longest = 3000 if d < 10 else 400
    n = choose(random, [max(3, d // 2), max(3, d), d + 2, 4 * d + 9, 150, 150, longest, longest])

    hows = ["host", "device", "jit", "jit", "vmap"] + ["traced weights"] * (call in TAKES_WEIGHTS)
    how = "host" if call == "stream" else choose(random, hows)
    share_lowered = choose(random, [0, 0, 0.5, 1])
    setting = Setting(
        call,
        subject,
        routes.Route(how, choose(random, [np.float32, np.float64])),
        n,
        d,
        weighted=how == "traced weights" or (call in TAKES_WEIGHTS and random.random() < 0.5),
        gaps=call in TAKES_MASK and random.random() < 0.5,
        mean=choose(random, ["free", "free", "known", "linear"]) if call == "fit" else "free",
        lowered=tuple(name for name in routes.LOWERED if random.random() < share_lowered),
        accelerator=random.random() < 0.25,
    )
    if subject == "own":  # it takes no term, and with few rows it starts where its user said
        return dataclasses.replace(setting, mean="free", n=max(n, 4 * d + 9))
    terms = {"free": ["shrinkage", "reml"], "known": ["shrinkage"], "linear": ["reml"]}
    others = {"fit": terms[setting.mean], "closed_form": ["shrinkage"]}.get(call, [])
    return dataclasses.replace(setting, objective=choose(random, ["", "", *others]))


def run_cases(setting, seed, cases):
    """Count the outcomes of the cases, and give the errors by the number of their case."""
    outcomes, errors = collections.Counter(), {}
    with routes.kernels(setting.lowered, setting.accelerator), warnings.catch_warnings():
        warnings.simplefilter("error")
        check = CALLS[setting.call](setting)
        for case in cases:
            try:
                check(np.random.default_rng([seed, case]))
                outcomes["right"] += 1
            except Undecidable:
                outcomes["undecidable"] += 1
            except Exception as error:
                outcomes["wrong"] += 1
                errors[case] = error
    return outcomes, errors
