"""Cuts a model into partitions, and chooses a device for each."""
