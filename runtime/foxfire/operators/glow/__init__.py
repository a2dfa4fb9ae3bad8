"""The domain ai.foxfire, version 1: operators of Glow that ONNX lacks. docs/recommendation.md defines them."""

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int32", "int64")
CODES = ("int8", "uint8", "int16", "int32")
