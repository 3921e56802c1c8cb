"""Products, distances and solvers."""
