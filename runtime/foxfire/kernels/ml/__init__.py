"""The domain ai.onnx.ml. Most kernels are factories, because their models are held in long attributes."""

import functools

from foxfire.kernels.registry import kernel

ml_kernel = functools.partial(kernel, domain="ai.onnx.ml", factory=True)
