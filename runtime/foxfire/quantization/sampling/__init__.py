"""Runs a model on sample data, and sums up what its values are."""
