"""The HTTP port, which belongs to no protocol."""
