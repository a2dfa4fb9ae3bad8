"""A card's memory and its tensors. Every copy is complete when its call returns."""

import math
from typing import Any

import numpy as np

from foxfire.backends.cuda.machine.driver import Driver
from foxfire.backends.cuda.machine.lanes import Lanes
from foxfire.backends.cuda.machine.moving import Mover
from foxfire.backends.cuda.machine.packing import Packed
from foxfire.backends.cuda.machine.pools import Allocation, Pool
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.values import DeviceMemory, DeviceTensor, Tensor

_MAX_IDLE_BYTES = 256 << 20
_MAX_IDLE_PINNED_BYTES = 1 << 20
# Left out of the budget, for code, graphs and idle tensors: this much, or a quarter of what is free if that is less.
_RESERVED_BYTES = 512 << 20
_MIN_FREE_BYTES = 16 << 20


class CudaTensor(DeviceTensor):
    """`strides` are in bytes. Without them it is dense."""

    def __init__(
        self,
        memory: DeviceMemory,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        allocation: Allocation,
        address: int,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(memory, shape, dtype)
        self.allocation, self.address, self._strides = allocation, address, strides

    @property
    def strides(self) -> tuple[int, ...]:
        if self._strides is not None:
            return self._strides
        return tuple(math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(self.shape)))

    @property
    def is_dense(self) -> bool:
        return self._strides is None or not self.nbytes or len(_runs(self)[0]) == 1

    def __getitem__(self, region: tuple[slice, ...]) -> "CudaTensor":
        spans = [range(*part.indices(dim)) for part, dim in zip(region, self.shape, strict=False)]
        shape, strides = (*map(len, spans), *self.shape[len(spans) :]), self.strides
        offset = sum(span.start * stride for span, stride in zip(spans, strides, strict=False))
        return CudaTensor(self.memory, shape, self.dtype, self.allocation, self.address + offset, strides)


def _runs(*tensors: CudaTensor) -> tuple[list[int], list[list[int]]]:
    """The fewest axes that walk the bytes of tensors of one shape, and each tensor's strides. The last stride is 1."""
    shape, strides = [tensors[0].dtype.itemsize], [[1] for _ in tensors]
    for dim, *steps in reversed(list(zip(tensors[0].shape, *(each.strides for each in tensors), strict=True))):
        if dim == 1 or all(step == inner[0] * shape[0] for step, inner in zip(steps, strides, strict=True)):
            shape[0] *= dim
        else:
            shape, strides = [dim, *shape], [[step, *inner] for step, inner in zip(steps, strides, strict=True)]
    return shape, strides


def _stays_on_host(dtype: np.dtype[Any]) -> bool:
    return dtype.hasobject or dtype.kind in "SU"


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


class CudaMemory(DeviceMemory):
    """Strings stay in host arrays."""

    def __init__(self, driver: Driver, threads: int) -> None:
        free = driver.free_bytes()
        if free < _MIN_FREE_BYTES:
            raise FoxfireError(Status.NO_DEVICE_MEMORY, f"the GPU ({driver.name}) has only {free} bytes free")
        reserved = min(_RESERVED_BYTES, free // 4)
        self.driver, self._capacity, self._threads = driver, free - reserved, threads
        self.pool = Pool(driver, min(_MAX_IDLE_BYTES, reserved // 2), pinned=False)
        self.pinned = Pool(driver, _MAX_IDLE_PINNED_BYTES, pinned=True)
        self.lanes = Lanes(driver, self.pinned)
        self._mover: Mover | None = None

    def mover(self) -> Mover:
        """It is compiled on first use, so that `check` compiles nothing."""
        self._mover = self._mover or Mover(self.driver, self._threads)
        return self._mover

    def capacity(self) -> int:
        return self._capacity

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        return np.empty(shape, dtype) if _stays_on_host(dtype) else self._new(shape, dtype)

    def _new(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> CudaTensor:
        allocation = self.pool.take(math.prod(shape) * dtype.itemsize)
        return CudaTensor(self, shape, dtype, allocation, allocation.address)

    def upload(self, array: Array) -> Tensor:
        if _stays_on_host(array.dtype):
            return array
        tensor = self._new(array.shape, array.dtype)
        self.write(array, tensor.address)
        return tensor

    def write(self, array: Array, address: int) -> None:
        """Its elements, in row-major order."""
        with self.lanes.borrow() as lane:
            lane.upload(_bytes_of(np.ascontiguousarray(array)), address)

    def download(self, tensor: Any) -> Array:
        array, dense = np.empty(tensor.shape, tensor.dtype), tensor if tensor.is_dense else self.duplicate(tensor)
        with self.lanes.borrow() as lane:
            lane.download(dense.address, _bytes_of(array))
        return array

    def duplicate(self, tensor: CudaTensor) -> CudaTensor:
        """A dense copy, at the start of its own memory."""
        self.copy(tensor, copy := self._new(tensor.shape, tensor.dtype))
        return copy

    def copy(self, source: Any, target: Any) -> None:
        if isinstance(target, np.ndarray):
            np.copyto(target, source)
            return
        assert source.memory is target.memory is self and (source.shape, source.dtype) == (target.shape, target.dtype)
        if not source.nbytes:
            return
        shape, strides = _runs(target, source)
        with self.lanes.borrow() as lane:
            if len(shape) == 1:
                self.driver.copy(target.address, source.address, shape[0], lane.stream)
            else:  # The driver's own strided copy may refuse pitches that it did not choose.
                packed = Packed(list(self.mover().copy_views(target.address, source.address, shape, strides)))
                for launch in packed.launches:
                    self.driver.launch(launch, lane.stream)
            self.driver.finish(lane.stream)
