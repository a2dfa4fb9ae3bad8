"""The operators of com.microsoft that ONNX Runtime's tools and the converters built on them write."""

import functools

from foxfire.kernels.registry import kernel

microsoft_kernel = functools.partial(kernel, domain="com.microsoft")
