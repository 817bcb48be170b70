"""Standard errors, and tests of hypotheses."""
