"""Jobs drawn at random from the public calls: `python -m benchmarks.sweep --help`."""
