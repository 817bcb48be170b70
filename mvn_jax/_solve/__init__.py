"""The search for a maximum: pure functions of a model and its data."""
