"""Foxfire, an ONNX runtime for CPUs."""

from foxfire.errors import FoxfireError, Status

__all__ = ["FoxfireError", "Status"]
