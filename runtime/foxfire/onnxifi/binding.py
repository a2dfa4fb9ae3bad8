"""ONNXIFI's rules for binding descriptors to a model's inputs and outputs. The host checks the values that result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from foxfire.descriptors import (
    Descriptor,
    Inputs,
    Outputs,
    Quantization,
    Result,
    SharedMemory,
    as_inputs,
    as_outputs,
    code_of,
    copy_value,
)
from foxfire.dtypes import Array, Value, ValueSpec, ValueType, describe, describe_tensor, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.host.binder import list_names
from foxfire.host.manager import Network
from foxfire.limits import check_tensor_size
from foxfire.onnxifi import quantized
from foxfire.tracing import Trace

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


class Memory(ABC):
    """The place of a tensor outside this process."""

    @abstractmethod
    def read(self) -> Array:
        """A copy of what it holds now."""

    @abstractmethod
    def write(self, array: Array) -> Descriptor:
        """Store an output, and describe what was stored."""


class Binding:
    """It refers to the caller's buffers: `read` takes the inputs from them, and `write` fills those of the outputs."""

    def __init__(self, network: Network, scales: quantized.Scales, inputs: Inputs, outputs: Outputs) -> None:
        self._scales = scales
        self.inputs = _match("input", list(as_inputs(inputs)), network.inputs)
        self._outputs = _match("output", as_outputs(outputs), network.outputs)
        self.output_names = [spec.name for spec, _ in self._outputs]
        for spec, wanted in self._outputs:
            try:
                _check_output(wanted, spec.declared, scales.outputs.get(spec.name))
            except FoxfireError as error:
                raise error.within(f"output {spec.name!r}") from None

    def read(self, *, copy: bool) -> dict[str, Value]:
        values = {}
        for spec, given in self.inputs:
            try:
                value = convert_input(given, spec.declared, self._scales.inputs.get(spec.name))
            except FoxfireError as error:
                raise error.within(f"input {spec.name!r}") from None
            values[spec.name] = copy_value(value) if copy else value
        return values

    def write(self, values: dict[str, Value], trace: Trace | None) -> Result:
        outputs: dict[str, Any] = dict(values)
        quantization = {name: each for name, each in self._scales.outputs.items() if name in values}
        for spec, wanted in self._outputs:
            try:
                value, parameters = _convert_output(values[spec.name], wanted, quantization.get(spec.name))
                outputs[spec.name] = value if wanted.value is None else _store(value, wanted.value)
            except FoxfireError as error:
                raise error.within(f"output {spec.name!r}") from None
            if parameters is not None:
                quantization[spec.name] = parameters
        return Result(outputs=outputs, quantization=quantization, trace=trace)


def _match(kind: str, given: list[Descriptor], specs: Sequence[ValueSpec]) -> list[tuple[ValueSpec, Descriptor]]:
    """By name, and by position only if nothing is named."""
    if not any(each.name for each in given):
        required = [spec for spec in specs if spec.required]
        order = required if len(given) <= len(required) else specs
        if len(given) > len(order):
            raise FoxfireError(Status.INVALID_NAME, f"got {len(given)} {kind}s, and the model has {len(specs)}")
        return list(zip(order, given, strict=False))
    known = {spec.name: spec for spec in specs}
    matched: dict[str, tuple[ValueSpec, Descriptor]] = {}
    for each in given:
        if not each.name:
            raise FoxfireError(Status.INVALID_NAME, f"some {kind}s have no name; name all of them, or none")
        if each.name not in known:
            message = f"the model has no {kind} {each.name!r:.200}; its {kind}s are {list_names(known)}"
            raise FoxfireError(Status.INVALID_NAME, message)
        if each.name in matched:
            raise FoxfireError(Status.INVALID_NAME, f"{kind} {each.name!r} is given twice")
        matched[each.name] = known[each.name], each
    return list(matched.values())


def convert_input(given: Descriptor, declared: ValueType, expected: Quantization | None) -> Any:
    """Pad, widen or requantize an input or a weight as its descriptor asks. `expected` is the model's quantization."""
    _refuse_shared_memory(given)
    value = given.value.read() if isinstance(given.value, Memory) else given.value
    if value is None and declared.kind != "optional":
        raise FoxfireError(Status.INVALID_MEMORY_LOCATION, f"expected {declared}, got no data")
    declared = _unwrapped(declared)
    if declared.kind != "tensor" or not declared.code or not isinstance(value, np.ndarray | np.generic):
        if given.partial or given.quantization is not None:
            raise FoxfireError(Status.MISMATCHING_DATATYPE, "only an array for a tensor can be partial or quantized")
        return value
    array, dtype = np.asarray(value), numpy_type(declared.code)
    if given.dtype is not None or given.shape is not None:
        _check_description(given, array)
    if given.quantization is not None:
        quantized.check_type(array.dtype, given.quantization)
    if given.partial:
        array = _pad(array, declared, given.quantization or (expected if array.dtype == dtype else None))
    if given.quantization is None:
        return array.astype(_INT64) if dtype == _INT64 and array.dtype == _INT32 else array
    if expected is not None:
        return quantized.requantize(array, given.quantization, expected, dtype)
    if not _is_float(dtype):
        raise FoxfireError(Status.MISMATCHING_DATATYPE, _no_quantization(declared))
    return quantized.dequantize(array, given.quantization, dtype)


def _check_description(given: Descriptor, array: Array) -> None:
    code, shape = code_of(given) or code_of(Descriptor(value=array)), given.shape
    message = f"the descriptor says {describe_tensor(code, shape)}, but its data is {describe(array)}"
    if code != code_of(Descriptor(value=array)):
        raise FoxfireError(Status.MISMATCHING_DATATYPE, message)
    if shape is not None and tuple(shape) != array.shape:
        raise FoxfireError(Status.MISMATCHING_SHAPE, message)


def _pad(array: Array, declared: ValueType, quantization: Quantization | None) -> Array:
    """Only a short axis 0 is mended. Any other misfit is left for the host to refuse."""
    rows = declared.shape[0] if declared.shape else None
    if not isinstance(rows, int) or array.ndim == 0 or len(array) >= rows:
        return array
    shape = (rows, *array.shape[1:])
    if not _fits(shape, declared):
        return array
    check_tensor_size([dim or 1 for dim in shape], array.itemsize)
    padded = np.full(shape, "", array.dtype) if array.dtype.kind == "O" else np.zeros(shape, array.dtype)
    if quantization is not None:
        padded[...] = quantized.spread(quantization, shape)[1]
    padded[: len(array)] = array
    return padded


def _check_output(wanted: Descriptor, declared: ValueType, own: Quantization | None) -> None:
    """Refuse what can be known to fail before the run."""
    code, place = code_of(wanted), wanted.value
    if not code and place is None and wanted.quantization is None:
        return
    _refuse_shared_memory(wanted)
    declared = _unwrapped(declared)
    if declared.kind != "tensor":
        raise FoxfireError(Status.MISMATCHING_DATATYPE, f"it is {declared}, and only a tensor takes a type or a buffer")
    if declared.code:
        _target_quantization(numpy_type(declared.code), wanted, own)
    if place is None or isinstance(place, Memory):
        return
    if not isinstance(place, np.ndarray) or not place.flags.writeable:
        raise FoxfireError(Status.INVALID_MEMORY_LOCATION, "its buffer must be a writable array")
    _check_description(wanted, place)
    if not _fits(place.shape, declared):
        message = f"expected a buffer of {describe_tensor(declared.code, declared.shape)}, got {describe(place)}"
        raise FoxfireError(Status.MISMATCHING_SHAPE, message)


def _target_quantization(dtype: np.dtype[Any], wanted: Descriptor, own: Quantization | None) -> Quantization | None:
    """The parameters that an output of type `dtype` will have in the form that is wanted."""
    target = numpy_type(code) if (code := code_of(wanted)) else dtype
    if wanted.quantization is not None:
        if own is None and not _is_float(dtype):
            raise FoxfireError(Status.MISMATCHING_DATATYPE, _no_quantization(dtype.name))
        quantized.check_type(target, wanted.quantization)
        return wanted.quantization
    if target == dtype:
        return own
    if own is not None and (shifted := quantized.shifted(own, dtype, target)) is not None:
        return shifted
    raise FoxfireError(Status.MISMATCHING_DATATYPE, f"the model gives {dtype.name}, but {target.name} was asked for")


def _convert_output(value: Value, wanted: Descriptor, own: Quantization | None) -> tuple[Value, Quantization | None]:
    code = code_of(wanted)
    if not isinstance(value, np.ndarray) or (not code and wanted.quantization is None):
        return value, own
    target = _target_quantization(value.dtype, wanted, own)
    if target is None:
        return value, None
    dtype = numpy_type(code) if code else value.dtype
    if own is None:
        return quantized.quantize(value, target, dtype), target
    return quantized.requantize(value, own, target, dtype), target


def _store(value: Value, place: Array | Memory) -> Any:
    """A buffer is an upper limit on each dimension, and the result is the part of it that was filled."""
    if value is None:
        return None
    if not isinstance(value, np.ndarray):
        raise FoxfireError(Status.MISMATCHING_DATATYPE, f"it is a {describe(value)}, and only a tensor takes a buffer")
    if isinstance(place, Memory):
        return place.write(value)
    if value.ndim != place.ndim or any(size > room for size, room in zip(value.shape, place.shape, strict=True)):
        raise FoxfireError(Status.MISMATCHING_SHAPE, f"{describe(value)} does not fit its buffer of {describe(place)}")
    corner: tuple[Any, ...] = (*map(slice, value.shape), ...)
    filled = place[corner]
    filled[...] = value
    return filled


def _refuse_shared_memory(descriptor: Descriptor) -> None:
    if isinstance(descriptor.value, SharedMemory):
        raise FoxfireError(Status.UNSUPPORTED_MEMORY_TYPE, "shared memory regions belong to a server; pass an array")


def _unwrapped(declared: ValueType) -> ValueType:
    return declared.element if declared.kind == "optional" and declared.element else declared


def _fits(shape: tuple[int, ...], declared: ValueType) -> bool:
    return declared.shape is None or (
        len(shape) == len(declared.shape)
        and all(size == dim for size, dim in zip(shape, declared.shape, strict=True) if isinstance(dim, int))
    )


def _is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.name in ("float16", "bfloat16", "float32", "float64")


def _no_quantization(type_name: object) -> str:
    return f"a quantization was given, but the model has no single scale and zero point for this {type_name}"
