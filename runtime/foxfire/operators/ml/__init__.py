"""The domain ai.onnx.ml. Most kernels are factories, because their models are held in long attributes."""
