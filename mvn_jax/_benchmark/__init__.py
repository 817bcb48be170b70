"""Convergence benchmarks: optimizers, in several coordinates, on several problems."""
