"""A model as it is stored: its bytes, its external data and its tensors, before any graph is built."""
