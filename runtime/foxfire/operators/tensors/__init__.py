"""Operators that make, rearrange and pick from tensors."""
