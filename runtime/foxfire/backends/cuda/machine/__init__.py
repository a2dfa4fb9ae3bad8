"""Compiles kernels and launches them, on a card or in simulation."""
