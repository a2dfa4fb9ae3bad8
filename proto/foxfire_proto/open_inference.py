"""The Open Inference messages. Private.

tritonclient and kserve define the same names in protobuf's default pool, so these live in a pool of their own.
"""

from importlib.resources import files
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

(FILE,) = descriptor_pb2.FileDescriptorSet.FromString(
    (files("foxfire_proto") / "open_inference.binpb").read_bytes()
).file
_POOL = descriptor_pool.DescriptorPool()
_DESCRIPTOR = _POOL.AddSerializedFile(FILE.SerializeToString())

SERVICE = _DESCRIPTOR.services_by_name["GRPCInferenceService"]
messages = SimpleNamespace(
    **{name: message_factory.GetMessageClass(each) for name, each in _DESCRIPTOR.message_types_by_name.items()}
)
