"""Where a value is: in a host array, or in a device's own memory."""

import math
from abc import ABC, abstractmethod
from typing import Any, NoReturn, TypeAlias

import numpy as np

from foxfire import system
from foxfire.dtypes import Array, Value


class DeviceTensor(ABC):
    """A tensor that only its device can read. Sequences and maps, and what they hold, stay on the host."""

    def __init__(self, memory: "DeviceMemory", shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.memory = memory
        self.shape = shape
        self.dtype = dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def __getitem__(self, region: tuple[slice, ...]) -> "DeviceTensor":
        """A view that keeps this tensor's memory alive. There is a slice, without a step, for each leading axis."""

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a device tensor is not a host array: download it")


Tensor: TypeAlias = Array | DeviceTensor
PlacedValue: TypeAlias = Value | DeviceTensor


class DeviceMemory(ABC):
    """What the host does with a device's tensors. Any thread may call it, and any tensor may be a strided view.

    A tensor is freed with its last reference. A device may keep some, such as strings, in host arrays.
    """

    @abstractmethod
    def capacity(self) -> int:
        """In bytes: the device's budget, unless its specification gives one."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        """A tensor whose elements are not set."""

    @abstractmethod
    def upload(self, array: Array) -> Tensor:
        """A copy on the device, or `array` itself if that is where the device wants it."""

    @abstractmethod
    def download(self, tensor: DeviceTensor) -> Array:
        """A contiguous copy on the host."""

    @abstractmethod
    def copy(self, source: Tensor, target: Tensor) -> None:
        """Between two of the device's tensors, of one shape and type."""


class _HostMemory(DeviceMemory):
    def capacity(self) -> int:
        return system.total_memory()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def upload(self, array: Array) -> Array:
        return array

    def download(self, tensor: DeviceTensor) -> NoReturn:
        raise TypeError("the host's memory has no device tensors")

    def copy(self, source: Any, target: Any) -> None:
        np.copyto(target, source)


# That of every backend which computes on host arrays.
HOST_MEMORY: DeviceMemory = _HostMemory()


def read_only(value: Value) -> Value:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.setflags(write=False)
    return [read_only(each) for each in value] if isinstance(value, list) else value


def to_host(value: PlacedValue) -> Value:
    return value.memory.download(value) if isinstance(value, DeviceTensor) else value


def is_in(value: PlacedValue, memory: DeviceMemory) -> bool:
    """Whether `move` would have nothing to do."""
    if isinstance(value, DeviceTensor):
        return value.memory is memory
    return memory is HOST_MEMORY or not isinstance(value, np.ndarray)


def move(value: PlacedValue, memory: DeviceMemory) -> Any:
    """`value` as the device that has `memory` takes it. Between two devices it goes through the host."""
    if is_in(value, memory):
        return value
    array = to_host(value)
    assert isinstance(array, np.ndarray)
    return memory.upload(array)


def view_along(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """The view from `start` to `stop` along `axis`."""
    return tensor[(*[slice(None)] * axis, slice(start, stop))]
