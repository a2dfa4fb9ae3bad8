"""Windows onto POSIX shared memory that clients on this machine register.

Regions are read and written with pread and pwrite. A mapping would let a client end the server with SIGBUS by
truncating its object.
"""

import os
import re
import stat
import threading
import weakref
from dataclasses import dataclass, field

from foxfire.errors import FoxfireError, Status

MAX_REGIONS = 256
_MAX_NAME = 255
_FOLDER = "/dev/shm"
_KEY = re.compile(r"/?([^/\0]{1,255})")


def _misplaced(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_MEMORY_LOCATION, message)


@dataclass(frozen=True)
class SharedRegion:
    """Its descriptor is closed with the last reference, so requests in flight outlive an unregistration."""

    name: str
    key: str
    offset: int
    byte_size: int
    descriptor: int = field(repr=False)

    def __post_init__(self) -> None:
        weakref.finalize(self, os.close, self.descriptor)

    def locate(self, offset: int, byte_size: int) -> int:
        """The position in the object of a span that lies inside both the window and the object as it is now."""
        if offset < 0 or byte_size < 0 or offset + byte_size > self.byte_size:
            span = f"{byte_size} bytes at offset {offset}"
            raise _misplaced(f"{span} do not fit shared memory region {self.name!r} of {self.byte_size} bytes")
        size, end = os.fstat(self.descriptor).st_size, self.offset + offset + byte_size
        if end > size:
            raise _misplaced(f"shared memory region {self.name!r} reaches byte {end}, but {self.key!r} has {size}")
        return self.offset + offset

    def read(self, offset: int, byte_size: int) -> bytes:
        position, data = self.locate(offset, byte_size), b""
        while len(data) < byte_size:  # One call moves at most 2 GiB.
            piece = os.pread(self.descriptor, byte_size - len(data), position + len(data))
            if not piece:
                raise _misplaced(f"shared memory object {self.key!r} was truncated while it was read")
            data += piece
        return data

    def write(self, offset: int, byte_size: int, data: bytes) -> None:
        position, rest = self.locate(offset, byte_size), memoryview(data)
        if len(data) > byte_size:
            message = f"{len(data)} bytes do not fit the {byte_size} given in shared memory region {self.name!r}"
            raise FoxfireError(Status.INVALID_SIZE, message)
        try:
            while rest:
                rest = rest[os.pwrite(self.descriptor, rest, position + len(data) - len(rest)) :]
        except OSError as error:
            raise _misplaced(f"cannot write to shared memory object {self.key!r}: {error.strerror}") from error


class SharedRegions:
    """The registered regions by name. An empty name in `status` and `unregister` means all of them."""

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled
        self._regions: dict[str, SharedRegion] = {}
        self._lock = threading.Lock()

    def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._check_enabled()
        if not 0 < len(name) <= _MAX_NAME:
            raise FoxfireError(Status.INVALID_NAME, f"a region's name must have 1 to {_MAX_NAME} characters")
        if offset < 0 or byte_size < 0:
            raise _misplaced(f"offset {offset} and byte_size {byte_size} must not be negative")
        region = SharedRegion(name, key, offset, byte_size, _open_object(key))
        region.locate(0, byte_size)
        self._add(region)

    def _add(self, region: SharedRegion) -> None:
        with self._lock:
            if (name := region.name) in self._regions:
                raise FoxfireError(Status.INVALID_NAME, f"shared memory region {name!r} is already registered")
            if len(self._regions) >= MAX_REGIONS:
                raise FoxfireError(Status.NO_SYSTEM_RESOURCES, f"the limit of {MAX_REGIONS} regions is reached")
            self._regions[name] = region

    def unregister(self, name: str = "") -> None:
        with self._lock:
            self._regions = {key: each for key, each in self._regions.items() if name not in ("", key)}

    def status(self, name: str = "") -> list[SharedRegion]:
        with self._lock:
            return [self.get(name)] if name else list(self._regions.values())

    def get(self, name: str) -> SharedRegion:
        self._check_enabled()
        region = self._regions.get(name)
        if region is None:
            raise _misplaced(f"shared memory region {name!r} is not registered")
        return region

    def _check_enabled(self) -> None:
        if not self.enabled:
            message = "shared memory is off; start the server with --allow-shared-memory"
            raise FoxfireError(Status.UNSUPPORTED_MEMORY_TYPE, message)


def _open_object(key: str) -> int:
    match = _KEY.fullmatch(key)
    if match is None or not key.isprintable():
        raise FoxfireError(Status.INVALID_NAME, f"a shared memory key is one name, such as '/input0'; got {key!r}")
    try:
        descriptor = os.open(f"{_FOLDER}/{match[1]}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise _misplaced(f"cannot open shared memory object {key!r}: {error.strerror}") from error
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise _misplaced(f"{key!r} is not a shared memory object")
    return descriptor
