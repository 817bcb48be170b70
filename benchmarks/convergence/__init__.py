"""How fast optimizers reach the maximum: `python -m benchmarks.convergence --help`."""
