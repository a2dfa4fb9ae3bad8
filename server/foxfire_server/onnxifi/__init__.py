"""The gRPC service foxfire.v1.Onnxifi."""
