"""Loading, validating, analysing and writing graphs. Private."""
