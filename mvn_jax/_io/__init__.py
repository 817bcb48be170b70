"""Files in, chunks of float64 rows out. Start at `table.py`. Nothing here knows of JAX."""
