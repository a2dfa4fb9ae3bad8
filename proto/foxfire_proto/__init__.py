"""The wire formats. The .proto files are public; this package is private."""
