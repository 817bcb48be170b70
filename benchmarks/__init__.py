"""Benchmarks. Run one as `python -m benchmarks.NAME`; each has `--help`."""
