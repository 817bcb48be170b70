"""The stages of a fit: pose the problem, search, and assemble the result or the error."""
