"""Count what the kernels would move on an H100, with XLA's GPU compiler and no GPU.

Install `jax-cuda13-plugin` in the version of jax, with its `with-cuda` extra or with nvcc on the
PATH. These are counts, not times: they know nothing of caches, arithmetic or autotuning. Traffic
is what all kernels read and write, and memory is all temporaries, both in multiples of the rows.
A loop whose length depends on the data counts as `TURNS` turns inside a pass, and as none around
one. Where the program has a choice, "least" takes its cheapest branches and "most" its dearest.
"""

import os

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import importlib.util
import math
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import mvn_jax as mvn
from benchmarks import harness, peers
from benchmarks.harness import print_header, print_row
from mvn_jax._kernels import blocks

TURNS = 4
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 80 * 10**9,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


class Step(NamedTuple):
    """One instruction of a compiled program."""

    kind: str
    size: int  # of its result, in bytes
    inputs: list[str]
    attributes: str

    def called(self, *keys: str) -> list[str]:
        lists = re.findall(rf"\b(?:{'|'.join(keys)})=(%[\w.-]+|{{.*?}})", self.attributes)
        return re.findall(r"%([\w.-]+)", " ".join(lists))


class Count(NamedTuple):
    moved: int = 0
    launches: int = 0


class Program:
    """The optimized HLO of a call, as its computations by name."""

    def __init__(self, text: str, inner_turns: int = TURNS) -> None:
        self.inner_turns = inner_turns
        self.computations: dict[str, dict[str, Step]] = {}
        for entry, name, body in re.findall(r"(?ms)^(ENTRY )?%([\w.-]+) \([^\n]*{$(.*?)^}", text):
            lines = re.findall(r"%([\w.-]+) = (.+?) ([a-z-]+)\((.*?)\)(.*)", body)
            self.computations["entry" if entry else name] = {
                result: Step(kind, _size(shape), re.findall(r"%?([\w.-]+)(?:,|$)", inputs), rest)
                for result, shape, kind, inputs, rest in lines
            }

    def count(self, pick: Callable[..., Count], name: str = "entry", turns: int = 0) -> Count:
        """`pick` chooses among branches, and `turns` stands for the length of an open loop."""
        return Count(*map(sum, zip(*self._counts(pick, name, turns), strict=True)))

    def _counts(self, pick: Callable[..., Count], name: str, turns: int) -> Iterator[Count]:
        steps = self.computations[name]
        for step in steps.values():
            if step.kind == "while":
                known = re.search(r'"known_trip_count":{"n":"(\d+)"', step.attributes)
                times, body = int(known[1]) if known else turns, *step.called("body")
                yield Count(*(times * part for part in self.count(pick, body, self.inner_turns)))
            elif step.kind in ("conditional", "call"):
                keys = "branch_computations", "true_computation", "false_computation", "to_apply"
                yield pick([self.count(pick, branch, turns) for branch in step.called(*keys)])
            elif step.kind in ("fusion", "custom-call", "copy", "sort"):
                yield Count(self._moved(step, steps), 1)

    def _moved(self, kernel: Step, steps: dict[str, Step]) -> int:
        """A kernel touches only what it picks from an input, or what it changes in place."""
        inner = self.computations[kernel.called("calls")[0]] if kernel.kind == "fusion" else {}
        parameters = {int(s.inputs[0]): name for name, s in inner.items() if s.kind == "parameter"}
        written, read = kernel.size, {}
        for place, name in enumerate(kernel.inputs):
            size = steps[name].size
            uses = list(_uses(parameters[place], inner)) if inner else []
            if uses and all(is_first and use.kind in _PICKING for use, is_first in uses):
                size = min(size, sum(use.size for use, _ in uses))
            for use, is_first in uses:
                if is_first and use.kind in _CHANGING:
                    size = written = inner[use.inputs[_CHANGING[use.kind]]].size
            while steps[name].kind == "bitcast":
                name = steps[name].inputs[0]
            read[name] = max(size, read.get(name, 0))
        return written + sum(read.values())


_PICKING = ("slice", "dynamic-slice", "gather")
_CHANGING = {"dynamic-update-slice": 1, "scatter": 2}  # which input holds the new values


def _uses(name: str, steps: dict[str, Step]) -> Iterator[tuple[Step, bool]]:
    """The steps that take a value, through any reshapes, and whether it is their first input."""
    for result, step in steps.items():
        if step.kind == "bitcast" and name in step.inputs:
            yield from _uses(result, steps)
        elif step.kind != "parameter" and name in step.inputs:
            yield step, step.inputs[0] == name


def _size(shape: str) -> int:
    arrays = re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", shape)
    sizes = ((int(bits or 8), map(int, re.findall(r"\d+", axes))) for _, bits, axes in arrays)
    return sum(bits * math.prod(axes) for bits, axes in sizes) // 8


def h100() -> Any:
    """Where to put arrays so that they compile for the card, or None without the plugin."""
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        return None
    if nvcc := shutil.which("nvcc"):
        toolkit = f" --xla_gpu_cuda_data_dir={Path(nvcc).resolve().parents[1]}"
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + toolkit
    blocks._ACCELERATOR_VALUES = 0  # as on a machine that has the card
    card = " ".join(f"{key}: {value}" for key, value in H100.items())
    versions = "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 13 }"
    target = f'platform_name: "CUDA" gpu_device_info {{ {card} }} {versions}'
    devices = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(devices.devices[0])


def compiled(call: Callable[..., Any], n: int, d: int, dtype: str, card: Any) -> Any:
    """`call(rows, mean, scale_tril, mask)`, compiled for the card."""
    wide = jnp.promote_types(dtype, "float32")
    types = [((n, d), dtype), ((d,), wide), ((d, d), wide), ((n, d), bool)]
    with jax.enable_x64(dtype == "float64"):
        shapes = [jax.ShapeDtypeStruct(*pair, sharding=card) for pair in types]
        return jax.jit(call).lower(*shapes).compile()


def cells(call: Callable[..., Any], n: int, d: int, dtype: str, card: Any) -> list[str]:
    executable = compiled(call, n, d, dtype, card)
    program, size = Program(executable.as_text()), n * d * jnp.dtype(dtype).itemsize
    least, most = program.count(min), program.count(max)
    memory = executable.memory_analysis().temp_size_in_bytes / size
    traffic = [f"{count.moved / size:.2f}" for count in (least, most)]
    return [*traffic, f"{least.launches:,}", f"{most.launches:,}", f"{memory:.3f}"]


def gradient(total: Callable[..., Any]) -> Callable[..., Any]:
    return jax.value_and_grad(total, (1, 2))


def theirs(rows: Any, mean: Any, factor: Any, _: Any) -> Any:
    return peers.jax_densities("scale_tril")["jax.scipy"](rows, mean, factor)


CALLS = {
    "value and gradient": gradient(lambda x, m, root, _: mvn.log_likelihood(x, m, scale_tril=root)),
    "summarize": lambda x, *_: mvn.summarize(x),
    "logpdf": lambda x, m, root, _: mvn.logpdf(x, m, scale_tril=root),
    "value and gradient, mask=": gradient(
        lambda x, m, root, mask: mvn.log_likelihood(x, m, scale_tril=root, mask=mask)
    ),
    "jax.scipy, value and gradient": gradient(peers.summed(theirs)),
    "jax.scipy, logpdf": theirs,
    "jax.numpy, mean and cov": lambda x, *_: (x.mean(axis=0), jnp.cov(x.T, bias=True)),
}


def main(argv: list[str] | None = None) -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--values", type=float, default=2.5e8, help="n times d")
    parser.add_argument("--widths", type=int, nargs="+", default=[2, 8, 9, 16, 64, 128])
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--only", default="", help="only the calls whose name holds this")
    options = parser.parse_args(argv)
    if (card := h100()) is None:
        print("(jax-cuda13-plugin is not installed, so there is nothing to count)")
        return
    columns = "least traffic", "most traffic", "least launches", "most launches", "memory"
    print_header(f"Counts for an H100, jax {jax.__version__}", "call", "dtype", "n", "d", *columns)
    for name, call in CALLS.items():
        for dtype in options.dtypes if options.only in name else []:
            for d in options.widths[: 1 if options.smoke else None]:
                n = (int(options.values) // d - 2) | 1  # an odd number is the hard case
                print_row([name, dtype, f"{n:,}", d, *cells(call, n, d, dtype, card)])


if __name__ == "__main__":
    main()
