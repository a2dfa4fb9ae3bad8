"""Rewrites a decoder for generation. Unlike the other passes, these change a model's inputs and outputs."""
