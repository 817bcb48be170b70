"""The mathematics. It knows nothing of frames, parsing or printing."""
