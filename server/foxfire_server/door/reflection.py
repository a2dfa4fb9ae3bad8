"""Lets tools such as grpcurl ask which services there are."""

from collections.abc import Iterable, Iterator

from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FileDescriptor
from grpc_reflection.v1alpha import reflection, reflection_pb2

from foxfire_proto.messages import parse

SERVICE = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class Reflection:
    """Describes the services of `files`, which come from different descriptor pools."""

    def __init__(self, files: Iterable[FileDescriptor]) -> None:
        pool, services = descriptor_pool.DescriptorPool(), []

        def add(file: FileDescriptor) -> None:
            for dependency in file.dependencies:
                add(dependency)
            pool.AddSerializedFile(file.serialized_pb)

        for file in (*files, SERVICE.file):
            add(file)
            services += [service.full_name for service in file.services_by_name.values()]
        self._servicer = reflection.ReflectionServicer(services, pool)

    def answers(self, messages: Iterable[bytes]) -> Iterator[bytes]:
        questions = (parse(reflection_pb2.ServerReflectionRequest, message) for message in messages)
        return (answer.SerializeToString() for answer in self._servicer.ServerReflectionInfo(questions, None))
