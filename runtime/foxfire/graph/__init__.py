"""Loading, validating, editing and writing graphs, and symbolic dimensions. Private."""
