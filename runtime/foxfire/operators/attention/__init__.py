"""Attention in each dialect, and the private operators to which they are rewritten."""
