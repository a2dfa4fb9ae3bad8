"""Linear quantization, and products of quantized tensors."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array, numpy_type, type_code
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import product
from foxfire.operators.elementwise.casts import as_builtin, cast, is_integer
from foxfire.operators.kit.arrays import DType, along, check_broadcast, mismatch, normalize_axis, widen
from foxfire.operators.kit.axes import first_axis, other_axes
from foxfire.operators.kit.costs import matrix_product_cost
from foxfire.operators.kit.shapes import ShapeSite, UnknownError
from foxfire.operators.kit.windows import WindowAttributes
from foxfire.operators.layers.convolution import conv, conv_cost, conv_shape
from foxfire.operators.numeric.linalg import matmul, matmul_axes, matmul_shape
from foxfire.operators.record import operator
from foxfire.operators.traits import QUANTIZED_DATA, QUANTIZED_RESULT, QUANTIZED_WEIGHTS, Role, Trait


def _spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or zero point for the whole tensor, for each index of an axis or for each block, ready to broadcast."""
    parameter = as_builtin(parameter)
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    expected = (*x.shape[:axis], -(-size // block_size), *x.shape[axis + 1 :]) if block_size > 0 else (size,)
    if parameter.shape != expected:
        raise mismatch(f"expected a scale and zero point of shape {list(expected)}, got {list(parameter.shape)}")
    return parameter.take(np.arange(size) // block_size, axis) if block_size > 0 else along(parameter, axis, x.ndim)


def _saturate(x: Array, dtype: DType) -> Array:
    """Whole numbers held as floats, clamped to an integer type. NaN becomes the lowest value."""
    bounds = ml_dtypes.iinfo(dtype)
    clamped = np.fmin(np.fmax(x, bounds.min), bounds.max)
    return cast(np.asarray(clamped), to=type_code(dtype))


def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = numpy_type(output_dtype or (2 if zero_point is None else type_code(zero_point.dtype)))
    if zero_point is not None and zero_point.dtype != dtype:
        raise FoxfireError(
            Status.MISMATCHING_DATATYPE, f"output_dtype is {dtype}, but the zero point {zero_point.dtype}"
        )
    division = numpy_type(precision) if precision else scale.dtype
    if division.kind == "i" or division.itemsize == 1:
        division = np.dtype(np.float64 if division.kind == "i" else np.float32)
    y = widen(np.asarray(x.astype(division, copy=False) / _spread(scale, x, axis, block_size).astype(division)))
    if is_integer(dtype):
        y = np.rint(y)
    if zero_point is not None:
        y = y + _spread(zero_point, x, axis, block_size).astype(y.dtype)
    return _saturate(y, dtype) if is_integer(dtype) else cast(np.asarray(y), to=type_code(dtype), saturate=saturate)


def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    dtype = numpy_type(output_dtype) if output_dtype else scale.dtype
    y = x.astype(np.float32)
    if zero_point is not None:
        y -= _spread(zero_point, x, axis, block_size)
    y *= _spread(scale, x, axis, block_size)
    return y.astype(np.float32 if dtype.itemsize == 1 else dtype, copy=False)


def quantize_shape(site: ShapeSite) -> None:
    shape, scale, block = site.shape(0), site.shape(1), site.attribute("block_size", 0)
    site.parameters["axes"] = ()
    if block and product(scale) != 1:
        axis = site.axis(len(shape), 1)
        blocks = (*shape[:axis], (shape[axis] + block - 1) // block, *shape[axis + 1 :])
        site.equal_shapes(scale, blocks, "the scale's and the blocks' shapes")
    elif product(scale) != 1:
        # A scale whose length is not known may yet turn out to be one for all.
        if not isinstance(product(scale), int) and not -len(shape) <= site.attribute("axis", 1) < len(shape):
            raise UnknownError
        require = site.equal if isinstance(product(scale), int) else site.assume_equal
        require(site.shape(1, 1)[0], shape[site.axis(len(shape), 1)], "the scale's and the axis's sizes")
    if site.has(2):
        site.assume_equal(product(site.shape(2)), product(scale), "the zero point's and the scale's sizes")
    if site.attribute("output_dtype"):
        site.output(shape, dtype=ir.DataType(site.attribute("output_dtype")))
    elif site.node.op_type == "DequantizeLinear":
        site.output(shape, dtype=site.info(1).dtype)
    else:
        site.output(shape, dtype=site.info(2).dtype if site.has(2) else ir.DataType.UINT8)


operator(
    "QuantizeLinear",
    kernels={10: quantize_linear},
    inputs=(Role.DATA, *QUANTIZED_RESULT),
    traits=Trait.CONVERSION | Trait.ROUNDING | Trait.INFALLIBLE,
    shape=quantize_shape,
    batch_axes=other_axes,
)
operator(
    "DequantizeLinear",
    kernels={10: dequantize_linear},
    inputs=QUANTIZED_DATA,
    traits=Trait.CONVERSION,
    shape=quantize_shape,
    batch_axes=other_axes,
)


def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.array((high - low) / 255 if high != low else 1, np.float32)
    zero_point = _saturate(np.rint(-low / scale), np.dtype(np.uint8))
    return quantize_linear(x, scale, zero_point), scale, zero_point


def _dynamic_quantize_shape(site: ShapeSite) -> None:
    for shape in (site.info(0).shape, (), ()):
        site.output(shape)


operator(
    "DynamicQuantizeLinear",
    kernels={11: dynamic_quantize_linear},
    traits=Trait.CONVERSION | Trait.ROUNDING,
    shape=_dynamic_quantize_shape,
)


def _centred(a: Array, a_zero: Array | None, b: Array, b_zero: Array | None, depth: int) -> tuple[Array, Array]:
    """Both operands less their zero points, in a float type in which sums of `depth` products are exact.

    NumPy has no quick integer product, but BLAS gives the same one while no sum needs rounding.
    """
    operands = [(a, a_zero), (b, b_zero)]
    bound = depth * math.prod(_largest_distance(x.dtype, zero) for x, zero in operands)
    dtype = np.float32 if bound <= 1 << 24 else np.float64
    left, right = (x.astype(dtype) for x, _ in operands)
    for x, zero in ((left, a_zero), (right, b_zero)):
        if zero is not None and zero.any():
            np.subtract(x, zero, out=x)
    return left, right


def _largest_distance(dtype: DType, zero: Array | None) -> int:
    bounds = np.iinfo(dtype)
    least, most = (0, 0) if zero is None or not zero.size else (int(zero.min()), int(zero.max()))
    return max(bounds.max - least, most - bounds.min)


def _as_int32(sums: Array) -> Array:
    # Only float64 sums can be out of range. They wrap, as integer ones would.
    return (sums.astype(np.int64) if sums.dtype == np.float64 else sums).astype(np.int32)


def _by_row(parameter: Array) -> Array:
    """A left operand's scale or zero point. A vector has one element for each row."""
    return parameter.reshape(()) if parameter.size == 1 else parameter[:, None] if parameter.ndim == 1 else parameter


def _by_column(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter


def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    a_zero, b_zero = None if a_zero is None else _by_row(a_zero), None if b_zero is None else _by_column(b_zero)
    return _as_int32(matmul(*_centred(a, a_zero, b, b_zero, math.prod(a.shape[-1:]))))


operator(
    "MatMulInteger",
    kernels={10: matmul_integer},
    inputs=(Role.DATA, Role.WEIGHTS, Role.DATA_ZERO, Role.WEIGHT_ZERO),
    traits=Trait.PRODUCT,
    shape=matmul_shape,
    batch_axes=matmul_axes,
    cost=matrix_product_cost,
)


def conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **attributes: Any
) -> Array:
    x_zero, w_zero = (
        None if x_zero is None else _spread(x_zero, x, 1),
        None if w_zero is None else _spread(w_zero, w, 0),
    )
    return _as_int32(conv(*_centred(x, x_zero, w, w_zero, math.prod(w.shape[1:])), **attributes))


operator(
    "ConvInteger",
    kernels={10: conv_integer},
    attributes={"window": WindowAttributes},
    inputs=(Role.DATA, Role.WEIGHTS, Role.DATA_ZERO, Role.WEIGHT_ZERO),
    traits=Trait.PRODUCT | Trait.WINDOW,
    shape=conv_shape,
    batch_axes=first_axis,
    cost=conv_cost,
)


def _requantize(sums: Array, multiplier: Array, zero_point: Array) -> Array:
    check_broadcast(sums, multiplier, zero_point, itemsize=4)
    y = sums.astype(np.float32) * multiplier
    if is_integer(zero_point.dtype):
        return _saturate(np.rint(y) + zero_point, zero_point.dtype)
    return cast(np.asarray(y + as_builtin(zero_point)), to=type_code(zero_point.dtype))


def qlinear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, y_scale: Array, y_zero: Array
) -> Array:
    if is_integer(a.dtype) and is_integer(b.dtype):
        sums = matmul_integer(a, b, a_zero, b_zero)
    else:
        sums = matmul(a.astype(np.float32) - as_builtin(_by_row(a_zero)), b.astype(np.float32) - as_builtin(b_zero))
    check_broadcast(_by_row(a_scale), b_scale, _by_row(y_scale))
    multiplier = _by_row(widen(a_scale)) * _by_column(widen(b_scale)) / _by_row(widen(y_scale))
    return _requantize(sums, multiplier, _by_row(y_zero))


operator(
    "QLinearMatMul",
    kernels={10: qlinear_matmul},
    inputs=(*QUANTIZED_DATA, *QUANTIZED_WEIGHTS, *QUANTIZED_RESULT),
    traits=Trait.PRODUCT | Trait.ROUNDING,
    shape=matmul_shape,
    batch_axes=matmul_axes,
    cost=matrix_product_cost,
)


def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Array:
    sums = conv_integer(x, w, x_zero, w_zero, **attributes)
    if bias is not None:
        sums += _spread(bias, sums, 1)
    multiplier = x_scale.reshape(()) * _spread(w_scale, sums, 1) / y_scale.reshape(())
    return _requantize(sums, multiplier, y_zero.reshape(()))


operator(
    "QLinearConv",
    kernels={10: qlinear_conv},
    attributes={"window": WindowAttributes},
    inputs=(*QUANTIZED_DATA, *QUANTIZED_WEIGHTS, *QUANTIZED_RESULT, Role.BIAS),
    traits=Trait.PRODUCT | Trait.WINDOW | Trait.ROUNDING,
    shape=conv_shape,
    batch_axes=first_axis,
    cost=conv_cost,
)
