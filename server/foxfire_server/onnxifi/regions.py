"""Lets ONNXIFI descriptors name the server's shared memory regions."""

from dataclasses import replace

from foxfire.descriptors import Descriptor, SharedMemory, code_of
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError
from foxfire.limits import check_tensor_size
from foxfire.onnxifi.binding import Memory
from foxfire_proto import codec
from foxfire_server.door.shared_memory import SharedRegions


class _RegionMemory(Memory):
    """It keeps its region open, so a binding outlives an unregistration."""

    def __init__(self, regions: SharedRegions, descriptor: Descriptor) -> None:
        self._descriptor = descriptor
        self._place: SharedMemory = descriptor.value
        self._region = regions.get(self._place.region)
        self._region.locate(self._place.offset, self._place.byte_size)

    def read(self) -> Array:
        check_tensor_size([self._place.byte_size], 1)
        data = self._region.read(self._place.offset, self._place.byte_size)
        return codec.decode(code_of(self._descriptor), self._descriptor.shape or (), data)

    def write(self, array: Array) -> Descriptor:
        data = codec.encode(array)
        self._region.write(self._place.offset, self._place.byte_size, data)
        return Descriptor(value=replace(self._place, byte_size=len(data)), dtype=array.dtype, shape=array.shape)


def open_region(regions: SharedRegions, kind: str, descriptor: Descriptor) -> Descriptor:
    if not isinstance(descriptor.value, SharedMemory):
        return descriptor
    try:
        return replace(descriptor, value=_RegionMemory(regions, descriptor))
    except FoxfireError as error:
        raise error.within(f"{kind} {descriptor.name!r}") from None
