"""The search for a maximum: the problem, the loop, the curvature, and the outcome."""
