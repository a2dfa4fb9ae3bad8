"""Foxfire beside its peers. Run one with `python -m benchmarks.NAME` from the root of a checkout."""
