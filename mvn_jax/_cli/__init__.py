"""The `mvn-jax` command. It loads JAX only once there is something to compute."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence

from mvn_jax._cli.arguments import parser
from mvn_jax._io import scratch

NO_MAXIMUM, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    previous = signal.getsignal(signal.SIGINT)
    if previous is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _stop)
    try:
        return _run(arguments)
    finally:
        signal.signal(signal.SIGINT, previous)


def _stop(*_: object) -> None:
    """Not by KeyboardInterrupt: imports and JAX's callback for garbage collection swallow that."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        scratch.remove_all()
        os.write(2, b"\n" * os.isatty(2) + b"mvn-jax: interrupted\n")
    finally:
        os._exit(INTERRUPTED)


def _run(arguments: argparse.Namespace) -> int:
    try:
        from mvn_jax._cli import commands

        status = getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, OSError, ImportError, MemoryError) as error:
        from mvn_jax import as_flags
        from mvn_jax._status import ConvergenceError, NoMaximumError

        message = as_flags(error) or "out of memory"
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"mvn-jax: {message}", file=sys.stderr)
        if getattr(arguments, "json", False):
            print(json.dumps({"error": message, "verdict": None}))
        return NO_MAXIMUM if isinstance(error, NoMaximumError | ConvergenceError) else BAD_INPUT
