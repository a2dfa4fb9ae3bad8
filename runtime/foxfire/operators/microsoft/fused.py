"""Activations, products and normalisations that the optimiser has joined into one node."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.limits import check_tensor_size
from foxfire.operators.elementwise import activations
from foxfire.operators.kit.arrays import check_choice, in_float32, mismatch, normalize_axis, widen
from foxfire.operators.kit.axes import OPAQUE, AxesSite, Flow, aligned, all_but_last_axis, every_axis
from foxfire.operators.kit.checks import check_broadcasts_to, check_range, check_rank, check_shape
from foxfire.operators.kit.costs import matrix_product_cost
from foxfire.operators.kit.shapes import ShapeSite, UnknownError
from foxfire.operators.kit.sums import mean_along
from foxfire.operators.kit.windows import WindowAttributes
from foxfire.operators.layers.convolution import conv, conv_cost, convolved_shape
from foxfire.operators.layers.normalization import layer_norm_axes, layer_norm_shape, layer_normalization
from foxfire.operators.layers.recurrent import activation_functions
from foxfire.operators.numeric.linalg import gemm, gemm_axes, gemm_shape, matmul, product_shape, transposed
from foxfire.operators.quantized.linear import dequantize_linear
from foxfire.operators.record import MICROSOFT, operator
from foxfire.operators.traits import Role, Trait


def _biased(x: Array, bias: Array | None) -> Array:
    check_shape("the bias", bias, *x.shape[-1:])
    return x if bias is None else x + bias


@in_float32
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return activations.gelu(_biased(x, bias))


@in_float32
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return activations.gelu(_biased(x, bias), approximate="tanh")


def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return activations.swish(x, alpha=alpha)


def _gelu_shape(site: ShapeSite) -> None:
    site.expect(1, *site.shape(0)[-1:])
    site.output_like(0, site.shape(0))


operator("Gelu", MICROSOFT, kernels={1: bias_gelu}, traits=Trait.ELEMENTWISE, shape=_gelu_shape, batch_axes=every_axis)
operator(
    "BiasGelu",
    MICROSOFT,
    kernels={1: bias_gelu},
    traits=Trait.ELEMENTWISE,
    shape=_gelu_shape,
    batch_axes=all_but_last_axis,
)
operator(
    "FastGelu",
    MICROSOFT,
    kernels={1: fast_gelu},
    traits=Trait.ELEMENTWISE,
    shape=_gelu_shape,
    batch_axes=all_but_last_axis,
)
operator(
    "QuickGelu", MICROSOFT, kernels={1: quick_gelu}, traits=Trait.ELEMENTWISE, shape=_gelu_shape, batch_axes=every_axis
)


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


@in_float32
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Array:
    y = conv(x, w, bias, **attributes)
    check_shape("Z", residual, *y.shape)
    return _activation(activation, activation_params)(y if residual is None else y + residual)


def _fused_conv_shape(site: ShapeSite) -> None:
    shape = convolved_shape(site)
    if site.has(3):
        site.equal_shapes(site.shape(3), shape, "the addend's and the result's shapes")
    site.output_like(0, shape)


def _fused_conv_axes(site: AxesSite) -> Flow:
    return Flow([[0], (), (), [0]], [[0]])


operator(
    "FusedConv",
    MICROSOFT,
    kernels={1: fused_conv},
    attributes={"window": WindowAttributes},
    inputs=(Role.DATA, Role.WEIGHTS, Role.BIAS),
    traits=Trait.PRODUCT | Trait.WINDOW,
    shape=_fused_conv_shape,
    batch_axes=_fused_conv_axes,
    cost=conv_cost,
)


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


operator(
    "FusedGemm",
    MICROSOFT,
    kernels={1: fused_gemm},
    inputs=(Role.DATA, Role.WEIGHTS, Role.BIAS),
    traits=Trait.PRODUCT,
    shape=gemm_shape,
    batch_axes=gemm_axes,
    cost=matrix_product_cost,
)


def _operand(x: Array, transposed: int, batch_inside: int) -> Array:
    x = np.moveaxis(x, 0, -2) if batch_inside else x
    return x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x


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


def _fused_matmul_axes(site: AxesSite) -> Flow:
    if min(site.ranks) < 2 or site.flag("transBatchA") or site.flag("transBatchB"):
        return OPAQUE
    batch = range(site.rank - 2)
    return Flow([aligned(batch, rank - 2) for rank in site.ranks], [batch])


def _fused_matmul_shape(site: ShapeSite) -> None:
    operands = []
    for index, side in enumerate("AB"):
        shape = site.shape(index)
        if site.attribute(f"transBatch{side}"):
            shape = (*site.shape(index, min_rank=2)[1:-1], shape[0], shape[-1])
        operands.append(transposed(shape, site.attribute(f"trans{side}")))
    site.output_like(0, product_shape(site, *operands))


operator(
    "FusedMatMul",
    MICROSOFT,
    kernels={1: fused_matmul},
    inputs=(Role.DATA, Role.WEIGHTS),
    traits=Trait.PRODUCT,
    shape=_fused_matmul_shape,
    batch_axes=_fused_matmul_axes,
    cost=matrix_product_cost,
)
operator(
    "TransposeMatMul",
    MICROSOFT,
    kernels={1: fused_matmul},
    inputs=(Role.DATA, Role.WEIGHTS),
    traits=Trait.PRODUCT,
    shape=_fused_matmul_shape,
    cost=matrix_product_cost,
)


def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    check_broadcasts_to("the scale", scale, x.shape)
    x, axes = widen(x), tuple(range(normalize_axis(axis, x.ndim), x.ndim))
    inverse = 1 / np.sqrt(mean_along(np.square(x), axes) + epsilon)
    return (x * inverse * scale).astype(scale.dtype, copy=False), inverse


operator(
    "SimplifiedLayerNormalization",
    kernels={1: simplified_layer_normalization},
    inputs=(Role.DATA, Role.WEIGHTS),
    traits=Trait.NORMALIZATION,
    shape=layer_norm_shape,
    batch_axes=layer_norm_axes,
)


def _residual_sum(x: Array, skip: Array, bias: Array | None) -> Array:
    check_broadcasts_to("skip", skip, x.shape)
    return _biased(x + skip, bias)


def skip_layer_normalization(
    x: Array, skip: Array, gamma: Array, beta: Array | None = None, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, Array, Array, Array]:
    total = _residual_sum(widen(x), skip, bias)
    y, mean, inverse = layer_normalization(total, gamma, beta, epsilon=epsilon)
    return y.astype(x.dtype, copy=False), mean, inverse, total.astype(x.dtype, copy=False)


def skip_simplified_layer_normalization(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, Array, Array, Array]:
    total = _residual_sum(widen(x), skip, bias)
    y, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return y.astype(x.dtype, copy=False), np.zeros_like(inverse), inverse, total.astype(x.dtype, copy=False)


def _skip_layer_norm_axes(site: AxesSite) -> Flow:
    labels = site.all_but([site.rank - 1])
    return Flow([aligned(labels, rank) for rank in site.ranks], [labels] * 4)


def _skip_layer_norm_shape(site: ShapeSite) -> None:
    shape, bias_at = site.shape(0, min_rank=1), 4 if site.node.op_type == "SkipLayerNormalization" else 3
    for index in filter(site.has, range(1, bias_at)):
        site.broadcast_to(site.shape(index), shape)
    site.expect(bias_at, shape[-1])
    site.output_like(0, shape)
    for _ in range(2):
        site.output((*shape[:-1], 1), dtype=ir.DataType.FLOAT if site.info(0).dtype != ir.DataType.DOUBLE else None)
    site.output_like(0, shape)


operator(
    "SkipLayerNormalization",
    MICROSOFT,
    kernels={1: skip_layer_normalization},
    traits=Trait.NORMALIZATION,
    shape=_skip_layer_norm_shape,
    batch_axes=_skip_layer_norm_axes,
)
operator(
    "SkipSimplifiedLayerNormalization",
    MICROSOFT,
    kernels={1: skip_simplified_layer_normalization},
    traits=Trait.NORMALIZATION,
    shape=_skip_layer_norm_shape,
    batch_axes=_skip_layer_norm_axes,
)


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


def quantized_embed_layer_normalization(
    ids: Array, segments: Array | None, *inputs: Any, epsilon: float = 1e-12
) -> tuple[Array, Array]:
    """The inputs are the three tables, gamma and beta; the mask; their five scales; and their five zero points."""
    check_choice("the number of inputs", len(inputs) + 2, [18])
    codes, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    first, *others = map(dequantize_linear, _embeddings(ids, segments, None, codes[:3]), scales, zeros)
    gamma, beta = map(dequantize_linear, codes[3:], scales[3:], zeros[3:])
    return layer_normalization(sum(others, first), gamma, beta, epsilon=epsilon)[0], _mask_lengths(mask, ids)


def _embed_layer_norm_axes(site: AxesSite) -> Flow:
    gamma, beta = (aligned([0, None, None], rank) for rank in site.ranks[5:7])
    return Flow([[0], [0], (), (), (), gamma, beta, [0], [0] * (site.ranks[8:] == [2])], [[0]] * 3)


def _embed_layer_norm_shape(site: ShapeSite) -> None:
    ids, hidden, is_float = site.shape(0, 2), site.shape(2, 2)[1], site.node.op_type == "EmbedLayerNormalization"
    if site.has(1) != site.has(4):
        raise UnknownError
    for index in (1, 7):
        site.expect(index, *ids)
    for index in (3, 4):
        if site.has(index):
            site.assume_equal(site.shape(index, 2)[1], hidden, "the tables' widths")
    for index in (5, 6):
        site.broadcast_to(site.shape(index), (*ids, hidden))
    if is_float and site.has(8):
        site.broadcast_to(site.shape(8), ids)
    site.output_like(5 if is_float else 8, (*ids, hidden))
    site.output(ids[:1], dtype=ir.DataType.INT32)
    site.output_like(5, (*ids, hidden))


operator(
    "EmbedLayerNormalization",
    MICROSOFT,
    kernels={1: embed_layer_normalization},
    shape=_embed_layer_norm_shape,
    batch_axes=_embed_layer_norm_axes,
)
operator(
    "QEmbedLayerNormalization",
    MICROSOFT,
    kernels={1: quantized_embed_layer_normalization},
    shape=_embed_layer_norm_shape,
)
