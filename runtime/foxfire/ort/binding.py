"""IO binding, for tensors in the host's memory."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from foxfire.dtypes import Array, ValueType, describe, numpy_type, type_code
from foxfire.ort.errors import not_offered


class OrtValue:
    """A value of a run. One that is made from an array shares its memory."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        _check_device(device_type)
        return cls(np.asarray(numpy_obj))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        _check_device(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    def numpy(self) -> Any:
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._value, dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def element_type(self) -> int:
        return type_code(self._value.dtype)

    def data_type(self) -> str:
        return str(ValueType(code=self.element_type()))

    def data_ptr(self) -> int:
        if not self._value.flags.c_contiguous:
            raise RuntimeError("an array that is not contiguous has no address to bind")
        return self._value.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._value.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: "Array | OrtValue") -> None:
        source, target = np.asarray(data), self._value
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise RuntimeError(f"cannot update {describe(target)} from {describe(source)}")
        target[...] = source.reshape(target.shape)


class IOBinding:
    """Inputs are read when the run starts. An output that has a buffer is copied to it when the run ends."""

    def __init__(self, session: object) -> None:
        self.inputs: dict[str, Any] = {}
        self.buffers: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(device_type)
        self.inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self.buffers[name] = None
        elif element_type is None or shape is None:
            raise ValueError(f"output {name!r}: a buffer_ptr needs an element_type and a shape")
        else:
            self.buffers[name] = OrtValue(_array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.buffers[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order of binding."""
        return [buffer or self._results.get(name, OrtValue(None)) for name, buffer in self.buffers.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [each.numpy().copy() if each.has_value() else None for each in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.buffers.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """The host's memory needs no waiting for."""

    synchronize_outputs = synchronize_inputs

    def deliver(self, values: Sequence[Any]) -> None:
        """Take a run's outputs. No buffer is written unless all of them fit."""
        results = dict(zip(self.buffers, values, strict=True))
        targets = {name: buffer.numpy() for name, buffer in self.buffers.items() if buffer is not None}
        for name, target in targets.items():
            if describe(results[name]) != describe(target):
                raise RuntimeError(
                    f"output {name!r} is {describe(results[name])}, but its buffer is {describe(target)}"
                )
        for name, target in targets.items():
            target[...] = results.pop(name)
        self._results = {name: OrtValue(value) for name, value in results.items()}


def _check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise not_offered(f"memory on the device {device_type!r}", "use 'cpu'")


def _dtype(element_type: Any) -> np.dtype[Any]:
    return numpy_type(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = _dtype(element_type)
    if dtype.kind in "OUST":
        raise RuntimeError("strings cannot be bound by address")
    size: int = math.prod(shape)
    if min(shape, default=0) < 0 or (size and not address):
        raise RuntimeError(f"expected a buffer's address and sizes, got {address} and {list(shape)}")
    memory = (ctypes.c_char * (size * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
