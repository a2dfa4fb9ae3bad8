"""Rules for ai.onnx.ml, com.microsoft and ai.foxfire."""
