"""Tuned passes over the rows, and triangular algebra. A learner can skip this package."""
