"""The `mvn-jax` command. It loads JAX only once there is something to compute."""

import argparse
import functools
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence

import mvn_jax as mvn
from mvn_jax._cli.arguments import parser

NO_MAXIMUM, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parser().parse_args(argv)
    previous = signal.getsignal(signal.SIGINT)
    if previous is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, functools.partial(_stop, mvn.files.remove_temporary_files))
    try:
        return _run(arguments)
    finally:
        signal.signal(signal.SIGINT, previous)


def _stop(remove_temporary_files: Callable[[], None], *_: object) -> None:
    """Not by KeyboardInterrupt: imports and JAX's callback for garbage collection swallow that."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        remove_temporary_files()
        os.write(2, b"\n" * os.isatty(2) + b"mvn-jax: interrupted\n")
    finally:
        os._exit(INTERRUPTED)


def _run(arguments: argparse.Namespace) -> int:
    try:
        from mvn_jax._cli.settings import configure_jax

        configure_jax()
        from mvn_jax._cli import commands

        status = getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, OSError, ImportError, MemoryError) as error:
        message = mvn.files.as_flags(error) or "out of memory"
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"mvn-jax: {message}", file=sys.stderr)
        if getattr(arguments, "json", False):
            print(json.dumps({"error": message, "verdict": None}))
        is_no_maximum = isinstance(error, mvn.NoMaximumError | mvn.ConvergenceError)
        return NO_MAXIMUM if is_no_maximum else BAD_INPUT
