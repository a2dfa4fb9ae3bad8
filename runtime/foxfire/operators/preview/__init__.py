"""The domains ai.onnx.preview and ai.onnx.preview.training."""
