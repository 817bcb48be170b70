"""A progress bar for long reads and writes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(action: str, total_bytes: int) -> Iterator[Callable[[float], object]]:
    """Yield a function to call with the bytes done so far. Only a terminal shows the bar."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=action, total=total_bytes, unit="B", unit_scale=True, delay=1, leave=False
    ) as bar:
        yield lambda done: bar.update(int(done) - bar.n)
