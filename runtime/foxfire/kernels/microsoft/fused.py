"""Activations, products and normalisations that the optimiser has joined into one node."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels import activations
from foxfire.kernels.checks import check_broadcasts_to, check_range, check_rank, check_shape
from foxfire.kernels.common import check_choice, in_float32, mismatch, normalize_axis, widen
from foxfire.kernels.convolution import conv
from foxfire.kernels.linalg import gemm, matmul
from foxfire.kernels.microsoft import microsoft_kernel
from foxfire.kernels.normalization import layer_normalization
from foxfire.kernels.quantization import dequantize_linear
from foxfire.kernels.recurrent import activation_functions
from foxfire.kernels.registry import kernel
from foxfire.kernels.sums import mean_along
from foxfire.limits import check_tensor_size


def _biased(x: Array, bias: Array | None) -> Array:
    check_shape("the bias", bias, *x.shape[-1:])
    return x if bias is None else x + bias


@microsoft_kernel("Gelu")
@microsoft_kernel("BiasGelu")
@in_float32
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return activations.gelu(_biased(x, bias))


@microsoft_kernel("FastGelu")
@in_float32
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return activations.gelu(_biased(x, bias), approximate="tanh")


@microsoft_kernel("QuickGelu")
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return activations.swish(x, alpha=alpha)


def _activation(name: str, parameters: Sequence[float]) -> Callable[[Array], Array]:
    """The parameters are the operator's own attributes, or Clip's bounds, in order."""
    match name:
        case "":
            return lambda x: x
        case "Clip":
            low, high = parameters
            return lambda x: np.clip(x, low, high)
        case "HardSwish":
            return activations.hard_swish
        case "Selu":
            return lambda x: activations.selu(x, **dict(zip(("alpha", "gamma"), parameters, strict=False)))
    return activation_functions([name], parameters[:1], parameters[1:])[0]


@microsoft_kernel("FusedConv")
@in_float32
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Array:
    y = conv(x, w, bias, **window)
    check_shape("Z", residual, *y.shape)
    return _activation(activation, activation_params)(y if residual is None else y + residual)


@microsoft_kernel("FusedGemm")
@in_float32
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **product: Any,
) -> Array:
    parameters = [each for each in (activation_alpha, activation_beta, activation_gamma) if each is not None]
    return _activation(activation, parameters)(gemm(a, b, c, **product))


def _operand(x: Array, transposed: int, batch_inside: int) -> Array:
    x = np.moveaxis(x, 0, -2) if batch_inside else x
    return x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x


@microsoft_kernel("FusedMatMul")
@microsoft_kernel("TransposeMatMul")
@in_float32
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    y = matmul(_operand(a, transA, transBatchA), _operand(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha


# The optimiser writes these two into the default domain, in opsets whose standard does not have them.
kernel("LayerNormalization", since=1)(layer_normalization)


@kernel("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    check_broadcasts_to("the scale", scale, x.shape)
    x, axes = widen(x), tuple(range(normalize_axis(axis, x.ndim), x.ndim))
    inverse = 1 / np.sqrt(mean_along(np.square(x), axes) + epsilon)
    return (x * inverse * scale).astype(scale.dtype, copy=False), inverse


def _residual_sum(x: Array, skip: Array, bias: Array | None) -> Array:
    check_broadcasts_to("skip", skip, x.shape)
    return _biased(x + skip, bias)


@microsoft_kernel("SkipLayerNormalization")
def skip_layer_normalization(
    x: Array, skip: Array, gamma: Array, beta: Array | None = None, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, Array, Array, Array]:
    total = _residual_sum(widen(x), skip, bias)
    y, mean, inverse = layer_normalization(total, gamma, beta, epsilon=epsilon)
    return y.astype(x.dtype, copy=False), mean, inverse, total.astype(x.dtype, copy=False)


@microsoft_kernel("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, Array, Array, Array]:
    total = _residual_sum(widen(x), skip, bias)
    y, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return y.astype(x.dtype, copy=False), np.zeros_like(inverse), inverse, total.astype(x.dtype, copy=False)


def _embedded(name: str, table: Array, ids: Array) -> Array:
    check_rank(f"the {name} embedding", table, 2)
    check_tensor_size((*ids.shape, table.shape[1]), 4)
    return table[check_range(f"{name} ID", ids, len(table))]


def _embeddings(
    ids: Array, segments: Array | None, positions: Array | None, tables: Sequence[Array | None]
) -> list[Array]:
    """The rows of the word, position and, if there is one, segment table."""
    check_rank("input_ids", ids, 2)
    check_shape("segment_ids", segments, *ids.shape)
    check_broadcasts_to("position_ids", positions, ids.shape)
    if (segments is None) != (tables[2] is None):
        raise mismatch("segment_ids and segment_embedding must be given together")
    lookups = {
        "word": ids,
        "position": np.arange(ids.shape[1]) if positions is None else positions,
        "segment": segments,
    }
    pairs = zip(lookups.items(), tables, strict=True)
    return [_embedded(name, table, each) for (name, each), table in pairs if each is not None and table is not None]


def _mask_lengths(mask: Array | None, ids: Array) -> Array:
    check_shape("mask", mask, *ids.shape)
    return np.zeros(len(ids), np.int32) if mask is None else (mask == 1).sum(1, np.int32)


@microsoft_kernel("EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Array,
    segments: Array | None,
    word_table: Array,
    position_table: Array,
    segment_table: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    positions: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, Array, Array]:
    first, *others = map(widen, _embeddings(ids, segments, positions, (word_table, position_table, segment_table)))
    total = sum(others, first)
    y = layer_normalization(total, gamma, beta, epsilon=epsilon)[0]
    return y.astype(gamma.dtype, copy=False), _mask_lengths(mask, ids), total.astype(gamma.dtype, copy=False)


@microsoft_kernel("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    ids: Array, segments: Array | None, *inputs: Any, epsilon: float = 1e-12
) -> tuple[Array, Array]:
    """The inputs are the three tables, gamma and beta; the mask; their five scales; and their five zero points."""
    check_choice("the number of inputs", len(inputs) + 2, [18])
    codes, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    first, *others = map(dequantize_linear, _embeddings(ids, segments, None, codes[:3]), scales, zeros)
    gamma, beta = map(dequantize_linear, codes[3:], scales[3:], zeros[3:])
    return layer_normalization(sum(others, first), gamma, beta, epsilon=epsilon)[0], _mask_lengths(mask, ids)
