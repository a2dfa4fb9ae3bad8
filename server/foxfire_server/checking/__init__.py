"""Tries a model out: made-up inputs for it, and how far its answers are from a reference."""
