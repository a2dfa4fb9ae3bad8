"""The wire formats: .proto files, their generated stubs and the tensor codec. The .proto files are the public part."""

# The trailing metadata of a failed gRPC call: the ONNXIFI status as a decimal number, and its name.
STATUS_KEY = "foxfire-status"
STATUS_NAME_KEY = "foxfire-status-name"
