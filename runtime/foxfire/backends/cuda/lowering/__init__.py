"""Turns nodes into steps that call kernels."""
