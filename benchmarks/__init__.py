"""Foxfire beside its peers. Run one with `python -m benchmarks.NAME` from the root of a checkout."""

import os

# ONNX Runtime and onnxruntime-genai report their use to Microsoft unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
