"""Operators that decode, resize and sample images, and choose boxes."""
