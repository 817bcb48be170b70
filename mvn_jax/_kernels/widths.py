"""Choose the lengths of list for which a pass over rows with gaps is compiled.

Each length costs compilation, and a block of rows costs about the cube of the least that it fits.
Negative lengths say that a row lists its observed columns, where those are fewer than its gaps.
"""

import numpy as np
from jaxtyping import Bool, Int

from mvn_jax._kernels.forms import count_by_row

_LADDER = (4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 2048, 4096)
_ROWS = 256  # in a block, if the lists are short
_MOST_WIDTHS = 3
_LEAST_SAVING = 0.08  # of a pass
_QUICK_PASS = 1e6  # nanoseconds: no choice is worth compiling for, and any mask shares one program


def plan(mask: Bool[np.ndarray, "n d"]) -> tuple[Int[np.ndarray, " n"], tuple[int, ...]]:
    """The order in which to put rows with this mask, and the widths for a pass over them."""
    n, d = mask.shape
    missing, half = d - count_by_row(mask), max(1, d // 2)
    shortest = np.minimum(missing, d - missing)
    lengths, widths = shortest, [-half]
    if n * _row_time(d, 2, half, half) > _QUICK_PASS:
        _, lengths, widths = min(
            _best_widths(missing, d, sides=1),
            _best_widths(shortest, d, sides=2),
            key=lambda x: x[0],
        )
    return np.argsort(lengths.astype(np.int16), stable=True), tuple(widths)


def usual_widths(d: int, traced: bool, sides: int = 2) -> tuple[int, ...]:
    """For a mask that is not known yet. NumPy compiles nothing, so it takes them all."""
    top = max(1, d // sides)
    shares = [min((rung for rung in _LADDER if rung >= d / part), default=d) for part in (8, 4)]
    narrower = {rung for rung in (shares if traced else (1, 2, *_LADDER)) if 1.5 * rung <= top}
    return tuple(width if sides == 1 else -width for width in (*sorted(narrower), top))


def block_rows(width: int, d: int) -> int:
    """For a CPU: few enough for the cache, but enough to pay for adding up d^2 numbers."""
    return max(_ROWS if width <= 8 else _ROWS // 2, d // 64 * 32)


def _best_widths(lengths: np.ndarray, d: int, sides: int) -> tuple[float, np.ndarray, list[int]]:
    """The time of a pass, and its widths. The widest is coarse, as the longest list is chance."""
    so_far = np.bincount(lengths).cumsum()
    ends = np.minimum(np.arange(_ROWS, len(lengths) + _ROWS, _ROWS), len(lengths))
    longest = so_far.searchsorted(ends)  # in each block of the sorted rows
    top = min(max(4, 1 << int(longest[-1] - 1).bit_length()), max(1, d // sides))
    rungs = np.array([rung for rung in _LADDER if rung < top] + [top])[:, None]
    times = np.where(longest <= rungs, _ROWS * _row_time(d, sides, rungs, longest), np.inf)
    widths, current = [top], times[-1]
    while len(widths) < _MOST_WIDTHS:
        best = np.minimum(current, times).sum(axis=1).argmin()
        better = np.minimum(current, times[best])
        if better.sum() > (1 - _LEAST_SAVING) * current.sum():
            break
        widths, current = [*widths, int(rungs[best, 0])], better
    return current.sum(), lengths, [width if sides == 1 else -width for width in sorted(widths)]


def _row_time(d: int, sides: int, width: np.ndarray | int, steps: np.ndarray | int) -> np.ndarray:
    """Rough nanoseconds: of the products, the gathers and scatters, and the elimination."""
    products = d * (1 + sides) * (1 + d / 60)
    return np.asarray(products + (width + 1) * (width + 2) / 2 * (1.5 + 0.1 * steps))
