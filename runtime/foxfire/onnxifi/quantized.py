"""Finds the scales and zero points of a model's integer inputs and outputs, and converts tensors between them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.descriptors import Quantization
from foxfire.dtypes import Array, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire.operators.record import inputs_with, keeps_coding, operator_of
from foxfire.operators.traits import QUANTIZED_DATA, QUANTIZED_WEIGHTS, Role, Trait

_INTEGERS = frozenset(map(np.dtype, ("int8", "uint8", "int16", "uint16", "int32")))


@dataclass(frozen=True)
class Scales:
    """The quantization of each input and output for which the model has exactly one."""

    inputs: dict[str, Quantization]
    outputs: dict[str, Quantization]


def find_scales(function: Function) -> Scales:
    return Scales(
        {str(value.name): found for value in function.graph.inputs if (found := consumed_as(value))},
        {str(value.name): found for value in function.graph.outputs if (found := _produced_as(value))},
    )


def consumed_as(value: ir.Value) -> Quantization | None:
    """The parameters with which every reader of the value dequantizes it."""
    found: set[Quantization | None] = set()
    pending = [value]
    while pending and None not in found:
        current = pending.pop()
        for node, index in current.uses():
            if _is_dequantized(node, index):
                found.add(_parameters(node, index + 1, current, moved=current is not value))
            elif keeps_coding(node) and index == 0:
                pending.append(node.outputs[0])
            elif not operator_of(node).has(Trait.MEASUREMENT):
                found.add(None)
    return found.pop() if len(found) == 1 else None


def _produced_as(value: ir.Value) -> Quantization | None:
    current: ir.Value | None = value
    while current is not None and (node := current.producer()) is not None and current.index() == 0:
        if scales := inputs_with(node, Role.RESULT_SCALE):
            return _parameters(node, scales[0], current, moved=current is not value)
        current = node.inputs[0] if keeps_coding(node) and node.inputs else None
    return None


def _is_dequantized(node: ir.Node, index: int) -> bool:
    """Whether the node takes this input as codes, with their scale and zero point as the next two."""
    return tuple(operator_of(node).inputs[index : index + 3]) in (QUANTIZED_DATA, QUANTIZED_WEIGHTS)


def _parameters(node: ir.Node, scale_index: int, value: ir.Value, *, moved: bool) -> Quantization | None:
    scale, zero_point = (*node.inputs[scale_index : scale_index + 2], None, None)[:2]
    if scale is None or scale.const_value is None or (zero_point is not None and zero_point.const_value is None):
        return None
    if value.dtype is not None and numpy_type(value.dtype) not in _INTEGERS:
        return None
    axis = 1
    if scale.const_value.size > 1:
        per_axis = operator_of(node).has(Trait.CONVERSION) and len(scale.const_value.shape) == 1
        if moved or not per_axis or node.attributes.get_int("block_size"):
            return None
        axis = node.attributes.get_int("axis", 1)
        axis += len(value.shape) if axis < 0 and value.shape is not None else 0
    try:
        scales = scale.const_value.numpy().astype(np.float32)
        zeros = np.zeros(scales.shape, int) if zero_point is None else zero_point.const_value.numpy()  # type: ignore[union-attr]
        return Quantization(scales, zeros, axis)
    except FoxfireError:  # The parameters are left out of the model, or are none that a descriptor can state.
        return None


def check_type(dtype: np.dtype[Any], quantization: Quantization) -> None:
    if dtype not in _INTEGERS:
        message = f"a quantized tensor is int8, uint8, int16, uint16 or int32, got {dtype.name}"
        raise FoxfireError(Status.INVALID_DATATYPE, message)
    bounds = np.iinfo(dtype)
    if not bounds.min <= min(quantization.zero_points) <= max(quantization.zero_points) <= bounds.max:
        raise FoxfireError(Status.INVALID_VALUE, f"a zero point is outside the range of {dtype.name}")


def spread(quantization: Quantization, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The scales and zero points, shaped to broadcast against a tensor."""
    scales, zero_points = np.array(quantization.scales, np.float32), np.array(quantization.zero_points, np.int64)
    count, axis = len(scales), quantization.axis
    if count == 1:
        return scales.reshape(()), zero_points.reshape(())
    if axis >= len(shape) or shape[axis] % count:
        message = f"{count} scales do not divide axis {axis} of shape {list(shape)} into equal groups"
        raise FoxfireError(Status.MISMATCHING_SHAPE, message)
    if 0 in shape:  # Nothing to convert, however long the axis is.
        return scales[0].reshape(()), zero_points[0].reshape(())
    along = (shape[axis],) + (1,) * (len(shape) - axis - 1)
    return scales.repeat(shape[axis] // count).reshape(along), zero_points.repeat(shape[axis] // count).reshape(along)


def dequantize(array: Array, quantization: Quantization, dtype: np.dtype[Any]) -> Array:
    scales, zero_points = spread(quantization, array.shape)
    with np.errstate(over="ignore"):
        return np.asarray((array - zero_points).astype(np.float32) * scales).astype(dtype, copy=False)


def quantize(real: Array, quantization: Quantization, dtype: np.dtype[Any]) -> Array:
    """As QuantizeLinear: halves go to even, and the result saturates."""
    scales, zero_points = spread(quantization, real.shape)
    with np.errstate(over="ignore"):
        return _saturate(np.nan_to_num(np.rint(real / scales)) + zero_points, dtype)


def requantize(array: Array, source: Quantization, target: Quantization, dtype: np.dtype[Any]) -> Array:
    """Exact where the scales are equal and the values fit."""
    if source == target and array.dtype == dtype:
        return array
    (scales, zero_points), (new_scales, new_zero_points) = spread(source, array.shape), spread(target, array.shape)
    return _saturate(np.rint((array - zero_points) * (scales.astype(np.float64) / new_scales)) + new_zero_points, dtype)


def shifted(quantization: Quantization, source: np.dtype[Any], target: np.dtype[Any]) -> Quantization | None:
    """The same quantization in the type of the other sign: a uint8 zero point is the int8 one plus 128."""
    if source not in _INTEGERS or target not in _INTEGERS or source.itemsize != target.itemsize:
        return None
    shift = np.iinfo(target).min - np.iinfo(source).min
    return Quantization(quantization.scales, np.add(quantization.zero_points, shift), quantization.axis)


def _saturate(values: Any, dtype: np.dtype[Any]) -> Array:
    bounds = np.iinfo(dtype)
    return np.asarray(np.clip(values, bounds.min, bounds.max)).astype(dtype)
