"""How a program runs, apart from what it computes: NumPy or JAX, loops, threads and devices."""
