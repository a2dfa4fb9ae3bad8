"""Subgraphs, sequences and optional values."""
