"""Products, reductions and transforms."""
