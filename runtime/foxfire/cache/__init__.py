"""Keeps compiled models on disk, so that a second load does no work on the graph. See docs/cache.md. Private."""
