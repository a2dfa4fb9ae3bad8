"""Operators on quantized activations. Most dequantize, apply the float operator and quantize."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.kernels import activations, pooling
from foxfire.kernels.checks import check_broadcasts_to, check_rank, check_type
from foxfire.kernels.common import check_broadcast, normalize_axis, widen
from foxfire.kernels.microsoft import microsoft_kernel
from foxfire.kernels.quantization import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    qlinear_conv,
    quantize_linear,
)
from foxfire.kernels.recurrent import lstm_over
from foxfire.limits import check_tensor_size

microsoft_kernel("QuantizeLinear")(quantize_linear)
microsoft_kernel("DequantizeLinear")(dequantize_linear)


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
        return activations.softmax(x, axis=axis)
    return activations.softmax(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)


microsoft_kernel("QLinearSigmoid")(_unary(activations.sigmoid))
microsoft_kernel("QLinearLeakyRelu")(_unary(activations.leaky_relu))
microsoft_kernel("QLinearSoftmax")(_unary(_softmax))
microsoft_kernel("QLinearAveragePool")(_unary(pooling.average_pool))
microsoft_kernel("QLinearGlobalAveragePool")(_unary(pooling.global_average_pool))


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


microsoft_kernel("QLinearAdd")(_binary(np.add))
microsoft_kernel("QLinearMul")(_binary(np.multiply))


@microsoft_kernel("QLinearWhere")
def qlinear_where(condition: Array, *operands: Any) -> Array:
    def choose(a: Array, b: Array) -> Array:
        check_broadcast(condition, a, b)
        return np.where(condition, a, b)

    return _binary(choose)(*operands)


@microsoft_kernel("QLinearConcat")
def qlinear_concat(y_scale: Array, y_zero: Array, *inputs: Array, axis: int) -> Array:
    if not inputs or len(inputs) % 3:
        raise FoxfireError(Status.INVALID_MODEL, "each tensor must be followed by its scale and zero point")
    check_tensor_size([sum(each.size for each in inputs[::3])], 4)
    parts = list(map(dequantize_linear, inputs[::3], inputs[1::3], inputs[2::3]))
    return quantize_linear(np.concatenate(parts, normalize_axis(axis, parts[0].ndim)), y_scale, y_zero)


@microsoft_kernel("QLinearConv")
def qlinear_conv_in_layout(x: Array, *inputs: Any, channels_last: int = 0, **window: Any) -> Array:
    return _in_layout(lambda each: qlinear_conv(each, *inputs, **window), x, channels_last)


@microsoft_kernel("NhwcMaxPool")
def channels_last_max_pool(x: Array, **window: Any) -> Array:
    return _in_layout(lambda each: np.asarray(pooling.max_pool(each, output_count=1, **window)), x, 1)


@microsoft_kernel("QGemm")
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


@microsoft_kernel("MatMulIntegerToFloat")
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


@microsoft_kernel("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    codes, scale, zero = dynamic_quantize_linear(a)
    return dynamic_product(codes, b, scale, b_scale, zero, b_zero, bias)


@microsoft_kernel("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(x: Array, w: Array, r: Array, *inputs: Any, **attributes: Any) -> tuple[Array, ...]:
    """W and R are transposed, and their scales and zero points follow LSTM's inputs. Each product quantizes afresh."""
    *states, w_scale, w_zero, r_scale, r_zero = inputs

    def product(rows: Array, side: int, recurrent: bool) -> Array:
        codes, scale, zero = (r, r_scale, r_zero) if recurrent else (w, w_scale, w_zero)
        return dynamic_quantize_matmul(rows, codes[side], np.asarray(scale[side]), np.asarray(zero[side]))

    return lstm_over(product, x, w.swapaxes(-1, -2), r.swapaxes(-1, -2), *states, **attributes)
