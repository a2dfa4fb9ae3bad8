"""Spells out what a graph means. Every model needs these, a reference that runs as written too."""
