"""Operators on integer codes whose scales and offsets are attributes: a code q means scale * (q - offset)."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import product
from foxfire.operators.glow import CODES, FLOATS
from foxfire.operators.kit.arrays import DType, along, check_choice, invalid_value, mismatch
from foxfire.operators.kit.axes import every_axis, first_axis
from foxfire.operators.kit.checks import check_rank, check_shape, check_type
from foxfire.operators.kit.costs import matrix_product_cost
from foxfire.operators.kit.shapes import ShapeSite, same_shape
from foxfire.operators.kit.windows import Ints, WindowAttributes
from foxfire.operators.layers.convolution import conv, conv_cost
from foxfire.operators.numeric.linalg import matmul, product_shape
from foxfire.operators.record import FOXFIRE, operator
from foxfire.operators.traits import QUANTIZED_WEIGHTS, Role, Trait

_ELEMENT_KINDS = {"i8": np.int8, "ui8": np.uint8, "i16": np.int16, "i32": np.int32}


def round_away(x: Array) -> Array:
    """Round halves away from zero. Adding a half first would round up the number just below it."""
    fraction, whole = np.modf(x)
    return whole + np.trunc(2 * fraction)


def saturate(whole: Array, dtype: DType) -> Array:
    bounds = np.iinfo(dtype)
    return np.asarray(np.fmin(np.fmax(whole, np.float64(bounds.min)), bounds.max)).astype(dtype)


def valid_scale(name: str, scale: float | None) -> float:
    if scale is None or not 0 < scale < np.inf:
        raise FoxfireError(Status.INVALID_MODEL, f"{name} must be a positive number, got {scale}")
    return scale


def to_codes(x: Array, scale: float | None, offset: int, dtype: DType) -> Array:
    """Unlike QuantizeLinear, this adds the offset before it rounds to even."""
    return saturate(np.rint(x.astype(np.float32) / valid_scale("the output's scale", scale) + offset), dtype)


def quantize(x: Array, *, scale: float, offset: int = 0, elem_kind: str = "i8") -> Array:
    check_choice("elem_kind", elem_kind, _ELEMENT_KINDS)
    check_type("the input", x, *FLOATS)
    return to_codes(x, scale, offset, np.dtype(_ELEMENT_KINDS[elem_kind]))


def dequantize(x: Array, *, input_scale: float | None, input_offset: int = 0) -> Array:
    check_type("a quantized input", x, *CODES)
    return np.asarray(x.astype(np.int64) - input_offset, np.float32) * valid_scale("an input's scale", input_scale)


_CODES = {"i8": ir.DataType.INT8, "ui8": ir.DataType.UINT8, "i16": ir.DataType.INT16, "i32": ir.DataType.INT32}


def _quantize_shape(site: ShapeSite) -> None:
    codes = _CODES[site.attribute("elem_kind", "i8")]
    site.output(site.shape(0), dtype=codes if site.node.op_type == "Quantize" else ir.DataType.FLOAT)


operator(
    "Quantize",
    FOXFIRE,
    kernels={1: quantize},
    traits=Trait.CONVERSION | Trait.ROUNDING,
    shape=_quantize_shape,
    batch_axes=every_axis,
)
operator(
    "Dequantize",
    FOXFIRE,
    kernels={1: dequantize},
    traits=Trait.CONVERSION,
    shape=_quantize_shape,
    batch_axes=every_axis,
)


def rescale_quantized(x: Array, *, input_scale: float, scale: float, input_offset: int = 0, offset: int = 0) -> Array:
    return to_codes(dequantize(x, input_scale=input_scale, input_offset=input_offset), scale, offset, x.dtype)


operator(
    "RescaleQuantized",
    FOXFIRE,
    kernels={1: rescale_quantized},
    traits=Trait.CONVERSION | Trait.ROUNDING,
    shape=same_shape,
    batch_axes=every_axis,
)


def int_lookup_table(x: Array, mapping: Array | None = None, *, values: Sequence[int] = ()) -> Array:
    check_type("the input", x, "int8", "int16")
    bounds = np.iinfo(x.dtype)
    if mapping is None:
        if not all(bounds.min <= each <= bounds.max for each in values):
            raise invalid_value(f"values must fit {x.dtype}")
        mapping = np.array(values, x.dtype)
    check_shape("the mapping", mapping, 1 << bounds.bits)
    return mapping[x.astype(np.int32) - bounds.min]


operator("IntLookupTable", FOXFIRE, kernels={1: int_lookup_table})


def _per_channel(name: str, values: Array | float, channels: int) -> Array:
    vector = np.asarray(values, np.float64).ravel()
    if len(vector) not in (1, channels):
        raise mismatch(f"{name} must have one element for each of {channels} channels, got {len(vector)}")
    return vector


def _centred(x: Array, offset: int, weights: Array, offsets: Array) -> tuple[Array, Array]:
    """Both operands less their offsets, in float64, whose sums of products of codes are exact."""
    check_type("the input", x, "int8", "uint8", "int16")
    check_type("the weights", weights, "int8", "uint8", "int16")
    return x.astype(np.float64) - offset, weights - along(
        _per_channel("the offsets", offsets, len(weights)), 0, weights.ndim
    )


def _in_steps(sums: Array, steps: Array, bias: Array | None, scale: Array | float | None, offset: Array | int) -> Array:
    """Add the bias in the sums' own steps, along the last axis. A quantized bias without a scale has that step."""
    if bias is None:
        return sums
    channels = sums.shape[-1]
    check_shape("the bias", bias, channels)
    centred = bias.astype(np.float64) - _per_channel("the bias's offsets", offset, channels)
    if bias.dtype.name in FLOATS:
        return sums + round_away(bias.astype(np.float64) / steps)
    return sums + (
        centred if scale is None else round_away(centred * _per_channel("its scales", scale, channels) / steps)
    )


def requantize(real: Array, scale: float | None, offset: int, dtype: DType) -> Array:
    return saturate(round_away(real / valid_scale("out_scale", scale) + offset), dtype)


def rowwise_fully_connected(
    x: Array,
    weights: Array,
    scales: Array,
    offsets: Array,
    bias: Array | None = None,
    *,
    input_scale: float,
    out_scale: float,
    bias_offset: int = 0,
    bias_scale: float | None = None,
    input_offset: int = 0,
    out_offset: int = 0,
) -> Array:
    check_rank("the input", x, 2)
    check_shape("the weights", weights, None, x.shape[1])
    left, right = _centred(x, input_offset, weights, offsets)
    steps = valid_scale("input_scale", input_scale) * _per_channel("the scales", scales, len(weights))
    sums = _in_steps(matmul(left, right.T), steps, bias, bias_scale, bias_offset)
    return requantize(sums * steps, out_scale, out_offset, x.dtype)


def _rowwise_fully_connected_shape(site: ShapeSite) -> None:
    shape = product_shape(site, site.shape(0, 2), site.shape(1, 2)[::-1])
    for index in (2, 3):
        site.broadcast_to((product(site.shape(index)),), shape[1:])
    site.expect(4, shape[1])
    site.output_like(0, shape)


operator(
    "RowwiseQuantizedFullyConnected",
    FOXFIRE,
    kernels={1: rowwise_fully_connected},
    inputs=(Role.DATA, *QUANTIZED_WEIGHTS, Role.BIAS),
    traits=Trait.PRODUCT | Trait.ROUNDING,
    shape=_rowwise_fully_connected_shape,
    batch_axes=first_axis,
    cost=matrix_product_cost,
)


def channelwise_convolution(
    x: Array,
    filters: Array,
    bias: Array | None,
    scales: Array,
    offsets: Array,
    bias_scales: Array | None = None,
    bias_offsets: Array | None = None,
    *,
    input_scale: float,
    out_scale: float,
    dilations: Ints = None,
    group: int = 1,
    input_offset: int = 0,
    kernel_shape: Ints = None,
    out_offset: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    check_rank("the input", x, 4, 5)
    check_rank("the filter", filters, x.ndim)
    if pads and x.ndim == 5:  # Only in three dimensions does Glow put each axis's two pads together.
        pads = [*pads[::2], *pads[1::2]]
    left, right = (np.moveaxis(each, -1, 1) for each in _centred(x, input_offset, filters, offsets))
    sums = conv(left, right, window=WindowAttributes(kernel_shape, strides, dilations, pads), group=group)
    steps = valid_scale("input_scale", input_scale) * _per_channel("the filter's scales", scales, len(filters))
    sums = _in_steps(np.moveaxis(sums, 1, -1), steps, bias, bias_scales, 0 if bias_offsets is None else bias_offsets)
    return requantize(sums * steps, out_scale, out_offset, x.dtype)


operator(
    "ChannelwiseQuantizedConvolution",
    FOXFIRE,
    kernels={1: channelwise_convolution},
    inputs=(Role.DATA, Role.WEIGHTS, Role.BIAS, Role.WEIGHT_SCALE, Role.WEIGHT_ZERO),
    traits=Trait.PRODUCT | Trait.WINDOW | Trait.ROUNDING,
    cost=conv_cost,
)
