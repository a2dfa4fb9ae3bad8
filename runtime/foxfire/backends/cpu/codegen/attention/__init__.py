"""Attention: spans.py cuts the queries, keys.py reads and writes the keys, and blocks.py computes."""
