"""The operators of com.microsoft that ONNX Runtime's tools and the converters built on them write."""
