"""Operators on quantized activations. Most dequantize, apply the float operator and quantize."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import product
from foxfire.limits import check_tensor_size
from foxfire.operators.elementwise import activations
from foxfire.operators.kit.arrays import check_broadcast, normalize_axis, widen
from foxfire.operators.kit.axes import AxesSite, Flow, aligned, every_axis, first_axis
from foxfire.operators.kit.checks import check_broadcasts_to, check_rank, check_type
from foxfire.operators.kit.costs import matrix_product_cost
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.kit.windows import WindowAttributes
from foxfire.operators.layers import pooling
from foxfire.operators.layers.convolution import conv_cost, conv_shape
from foxfire.operators.layers.recurrent import lstm_over, recurrent_cost, recurrent_shape
from foxfire.operators.numeric import softmax
from foxfire.operators.numeric.linalg import matmul_axes, product_shape, transposed
from foxfire.operators.quantized.linear import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    qlinear_conv,
    quantize_linear,
    quantize_shape,
)
from foxfire.operators.record import MICROSOFT, operator
from foxfire.operators.tensors.joining import concat_shape
from foxfire.operators.traits import QUANTIZED_DATA, QUANTIZED_RESULT, QUANTIZED_WEIGHTS, Role, Trait

operator(
    "QuantizeLinear",
    MICROSOFT,
    kernels={1: quantize_linear},
    inputs=(Role.DATA, *QUANTIZED_RESULT),
    traits=Trait.CONVERSION | Trait.ROUNDING,
    shape=quantize_shape,
)
operator(
    "DequantizeLinear",
    MICROSOFT,
    kernels={1: dequantize_linear},
    inputs=QUANTIZED_DATA,
    traits=Trait.CONVERSION,
    shape=quantize_shape,
)


def _quantized_like(like: Array, y: Array, scale: Array, zero: Array | None) -> Array:
    return quantize_linear(np.asarray(y), scale, np.zeros((), like.dtype) if zero is None else zero)


def _in_layout(function: Callable[[Array], Array], x: Array, channels_last: int) -> Array:
    return np.moveaxis(function(np.moveaxis(x, -1, 1)), 1, -1) if channels_last else function(x)


def _unary(function: Callable[..., Array]) -> Callable[..., Array]:
    def quantized(
        x: Array,
        x_scale: Array,
        x_zero: Array | None,
        y_scale: Array,
        y_zero: Array | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Array:
        real = dequantize_linear(x, x_scale, x_zero)
        return _quantized_like(
            x, _in_layout(lambda each: function(each, **attributes), real, channels_last), y_scale, y_zero
        )

    return quantized


def _softmax(x: Array, *, opset: int, axis: int = -1) -> Array:
    if opset >= 13:
        return softmax.softmax(x, axis=axis)
    return softmax.softmax(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)


def _assume_scalars(site: ShapeSite, *indices: int) -> None:
    for index in filter(site.has, indices):
        site.assume_equal(product(site.shape(index)), 1, f"the elements of input {index} and one")


def _quantized_unary_shape(site: ShapeSite) -> None:
    _assume_scalars(site, 1, 2, 3, 4)
    if site.node.op_type == "QLinearSoftmax":
        site.axis(len(site.shape(0)), -1)
    site.output_like(4 if site.has(4) else 0, site.shape(0))


operator(
    "QLinearSigmoid",
    MICROSOFT,
    kernels={1: _unary(activations.sigmoid)},
    inputs=(*QUANTIZED_DATA, *QUANTIZED_RESULT),
    traits=Trait.ELEMENTWISE | Trait.ROUNDING,
    shape=_quantized_unary_shape,
    batch_axes=every_axis,
)
operator(
    "QLinearLeakyRelu",
    MICROSOFT,
    kernels={1: _unary(activations.leaky_relu)},
    inputs=(*QUANTIZED_DATA, *QUANTIZED_RESULT),
    traits=Trait.ELEMENTWISE | Trait.ROUNDING,
    shape=_quantized_unary_shape,
    batch_axes=every_axis,
)
operator(
    "QLinearSoftmax",
    MICROSOFT,
    kernels={1: _unary(_softmax)},
    inputs=(*QUANTIZED_DATA, *QUANTIZED_RESULT),
    traits=Trait.NORMALIZATION | Trait.ROUNDING,
    shape=_quantized_unary_shape,
)


def _binary(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def quantized(
        a: Array,
        a_scale: Array,
        a_zero: Array | None,
        b: Array,
        b_scale: Array,
        b_zero: Array | None,
        y_scale: Array,
        y_zero: Array | None = None,
    ) -> Array:
        check_broadcast(a, b, itemsize=4)
        y = function(dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero))
        return _quantized_like(a, y, y_scale, y_zero)

    return quantized


def qlinear_where(condition: Array, *operands: Any) -> Array:
    def choose(a: Array, b: Array) -> Array:
        check_broadcast(condition, a, b)
        return np.where(condition, a, b)

    return _binary(choose)(*operands)


def _quantized_binary_axes(site: AxesSite) -> Flow:
    labels = range(site.rank)
    return Flow([aligned(labels, site.ranks[0]), (), (), aligned(labels, site.ranks[3])], [labels])


def _quantized_binary_shape(site: ShapeSite) -> None:
    first = int(site.node.op_type == "QLinearWhere")
    _assume_scalars(site, *(first + index for index in (1, 2, 4, 5, 6, 7)))
    shape = site.broadcast(site.shape(0), site.shape(first), site.shape(first + 3))
    site.output_like(first + 7 if site.has(first + 7) else first, shape)


operator(
    "QLinearAdd",
    MICROSOFT,
    kernels={1: _binary(np.add)},
    inputs=(*QUANTIZED_DATA, *QUANTIZED_DATA, *QUANTIZED_RESULT),
    traits=Trait.ELEMENTWISE | Trait.ROUNDING,
    shape=_quantized_binary_shape,
    batch_axes=_quantized_binary_axes,
)
operator(
    "QLinearMul",
    MICROSOFT,
    kernels={1: _binary(np.multiply)},
    inputs=(*QUANTIZED_DATA, *QUANTIZED_DATA, *QUANTIZED_RESULT),
    traits=Trait.ELEMENTWISE | Trait.ROUNDING,
    shape=_quantized_binary_shape,
    batch_axes=_quantized_binary_axes,
)
operator(
    "QLinearWhere",
    MICROSOFT,
    kernels={1: qlinear_where},
    inputs=(Role.DATA, *QUANTIZED_DATA, *QUANTIZED_DATA, *QUANTIZED_RESULT),
    traits=Trait.ELEMENTWISE | Trait.ROUNDING,
    shape=_quantized_binary_shape,
)


def qlinear_concat(y_scale: Array, y_zero: Array, *inputs: Array, axis: int) -> Array:
    if not inputs or len(inputs) % 3:
        raise FoxfireError(Status.INVALID_MODEL, "each tensor must be followed by its scale and zero point")
    check_tensor_size([sum(each.size for each in inputs[::3])], 4)
    parts = list(map(dequantize_linear, inputs[::3], inputs[1::3], inputs[2::3]))
    return quantize_linear(np.concatenate(parts, normalize_axis(axis, parts[0].ndim)), y_scale, y_zero)


def _quantized_concat_shape(site: ShapeSite) -> None:
    _assume_scalars(site, *(index for index in range(len(site.inputs)) if index % 3 != 2))
    dtype, site.inputs = site.info(1).dtype, [each and each._replace(contents=None) for each in site.inputs[2::3]]
    concat_shape(site)
    site.outputs = [(dtype, shape, None) for _, shape, _ in site.outputs]


operator("QLinearConcat", MICROSOFT, kernels={1: qlinear_concat}, traits=Trait.ROUNDING, shape=_quantized_concat_shape)


def qlinear_conv_in_layout(x: Array, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Array:
    return _in_layout(lambda each: qlinear_conv(each, *inputs, **attributes), x, channels_last)


def channels_last_max_pool(x: Array, **attributes: Any) -> Array:
    return _in_layout(lambda each: np.asarray(pooling.max_pool(each, output_count=1, **attributes)), x, 1)


def _in_layout_shape(
    standard: Callable[[ShapeSite], None], is_always_last: bool = False
) -> Callable[[ShapeSite], None]:
    """The rule of a standard operator, for one whose channels may come last."""

    def rule(site: ShapeSite) -> None:
        shape, is_last = site.shape(0, min_rank=3), is_always_last or site.attribute("channels_last")
        if Role.WEIGHTS not in site.roles:
            _assume_scalars(site, *site.given(Role.DATA_SCALE, Role.DATA_ZERO, *QUANTIZED_RESULT))
        if is_last:
            site.inputs[0] = site.info(0)._replace(shape=(shape[0], shape[-1], *shape[1:-1]), contents=None)
        standard(site)
        batch, channels, *image = site.outputs[0][1] or ()
        site.outputs = []
        result = (batch, *image, channels) if is_last else (batch, channels, *image)
        (typed_as,) = site.given(Role.RESULT_ZERO) or [0]
        site.output(result, dtype=site.info(typed_as).dtype)

    return rule


operator(
    "QLinearAveragePool",
    MICROSOFT,
    kernels={1: _unary(pooling.average_pool)},
    attributes={"window": WindowAttributes},
    inputs=(*QUANTIZED_DATA, *QUANTIZED_RESULT),
    traits=Trait.WINDOW | Trait.ROUNDING,
    shape=_in_layout_shape(pooling.pool_shape),
    batch_axes=first_axis,
)
operator(
    "QLinearGlobalAveragePool",
    MICROSOFT,
    kernels={1: _unary(pooling.global_average_pool)},
    inputs=(*QUANTIZED_DATA, *QUANTIZED_RESULT),
    traits=Trait.WINDOW | Trait.ROUNDING,
    shape=_in_layout_shape(pooling.global_pool_shape),
    batch_axes=first_axis,
)
operator(
    "QLinearConv",
    MICROSOFT,
    kernels={1: qlinear_conv_in_layout},
    attributes={"window": WindowAttributes},
    inputs=(*QUANTIZED_DATA, *QUANTIZED_WEIGHTS, *QUANTIZED_RESULT, Role.BIAS),
    traits=Trait.PRODUCT | Trait.WINDOW | Trait.ROUNDING,
    shape=_in_layout_shape(conv_shape),
    batch_axes=first_axis,
    cost=conv_cost,
)
operator(
    "NhwcMaxPool",
    MICROSOFT,
    kernels={1: channels_last_max_pool},
    attributes={"window": WindowAttributes},
    traits=Trait.WINDOW | Trait.MAXIMUM,
    shape=_in_layout_shape(pooling.pool_shape, is_always_last=True),
    batch_axes=first_axis,
)


def quantized_gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    check_rank("A", a, 2)
    check_rank("B", b, 2)
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    for name, each in (("C", c), ("b_scale", b_scale)):
        check_broadcasts_to(name, each, sums.shape)
    y = (sums if c is None else sums + c).astype(np.float32) * (alpha * a_scale.reshape(()) * b_scale)
    return y if y_scale is None else _quantized_like(a, y, y_scale, y_zero)


def _quantized_gemm_shape(site: ShapeSite) -> None:
    a, b = (
        transposed(site.shape(0, 2), site.attribute("transA")),
        transposed(site.shape(3, 2), site.attribute("transB")),
    )
    shape = product_shape(site, a, b)
    _assume_scalars(site, 1, 2, 7, 8)
    for index in filter(site.has, (4, 5, 6)):
        site.broadcast_to(site.shape(index), shape)
    site.output(shape, dtype=site.info(8 if site.has(8) else 0).dtype if site.has(7) else ir.DataType.FLOAT)


operator(
    "QGemm",
    MICROSOFT,
    kernels={1: quantized_gemm},
    inputs=(*QUANTIZED_DATA, *QUANTIZED_WEIGHTS, Role.BIAS, *QUANTIZED_RESULT),
    traits=Trait.PRODUCT | Trait.ROUNDING,
    shape=_quantized_gemm_shape,
    cost=matrix_product_cost,
)


def dynamic_product(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    check_type("A", a, "uint8", "int8")
    check_type("B", b, "uint8", "int8")
    y = matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    for name, each in (("a_scale", a_scale), ("b_scale", b_scale), ("bias", bias)):
        check_broadcasts_to(name, each, y.shape)
    y *= widen(a_scale) * widen(b_scale)
    if bias is not None:
        y += bias
    return y.astype(a_scale.dtype, copy=False)


def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    codes, scale, zero = dynamic_quantize_linear(a)
    return dynamic_product(codes, b, scale, b_scale, zero, b_zero, bias)


def _dynamic_product_shape(site: ShapeSite) -> None:
    shape, is_float = product_shape(site, site.shape(0), site.shape(1)), site.node.op_type == "DynamicQuantizeMatMul"
    for index in filter(site.has, (2, 4) if is_float else (2, 3, 6)):
        site.broadcast_to(site.shape(index), shape)
    if site.has(zero_at := 3 if is_float else 5) and product(site.shape(zero_at)) != 1:
        site.broadcast_to(site.shape(zero_at), (*site.shape(1)[:-2], 1, site.shape(1)[-1]))
    site.output(shape, dtype=ir.DataType.FLOAT if is_float else site.info(2).dtype)
    if not is_float and site.has(4) and product(site.shape(4)) != 1:
        site.mark_incomplete()


operator(
    "MatMulIntegerToFloat",
    MICROSOFT,
    kernels={1: dynamic_product},
    inputs=(Role.DATA, Role.WEIGHTS, Role.DATA_SCALE, Role.WEIGHT_SCALE, Role.DATA_ZERO, Role.WEIGHT_ZERO, Role.BIAS),
    traits=Trait.PRODUCT,
    shape=_dynamic_product_shape,
    batch_axes=matmul_axes,
    cost=matrix_product_cost,
)
operator(
    "DynamicQuantizeMatMul",
    MICROSOFT,
    kernels={1: dynamic_quantize_matmul},
    inputs=(Role.DATA, *QUANTIZED_WEIGHTS, Role.BIAS),
    traits=Trait.PRODUCT | Trait.ROUNDING,
    shape=_dynamic_product_shape,
    cost=matrix_product_cost,
)


def dynamic_quantize_lstm(x: Array, w: Array, r: Array, *inputs: Any, **attributes: Any) -> tuple[Array, ...]:
    """W and R are transposed, and their scales and zero points follow LSTM's inputs. Each product quantizes afresh."""
    *states, w_scale, w_zero, r_scale, r_zero = inputs

    def product(rows: Array, side: int, recurrent: bool) -> Array:
        codes, scale, zero = (r, r_scale, r_zero) if recurrent else (w, w_scale, w_zero)
        return dynamic_quantize_matmul(rows, codes[side], np.asarray(scale[side]), np.asarray(zero[side]))

    return lstm_over(product, x, w.swapaxes(-1, -2), r.swapaxes(-1, -2), *states, **attributes)


operator(
    "DynamicQuantizeLSTM",
    MICROSOFT,
    kernels={1: dynamic_quantize_lstm},
    inputs=(Role.DATA, Role.WEIGHTS, Role.WEIGHTS, Role.BIAS),
    traits=Trait.ROUNDING,
    shape=recurrent_shape(gate_count=4, is_transposed=True),
    cost=recurrent_cost,
)
