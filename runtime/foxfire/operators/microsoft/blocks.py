"""Weights that are quantized in blocks, to a few bits each. They are widened a slice at a time."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim, ceil_div, product
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import check_choice, full, in_float32, index_on, mismatch, normalize_axis
from foxfire.operators.kit.axes import AxesSite, Flow, all_but_last_axis
from foxfire.operators.kit.checks import check_positive, check_range, check_shape, check_type
from foxfire.operators.kit.costs import matrix_product_cost
from foxfire.operators.kit.shapes import ShapeSite, UnknownError, replaced
from foxfire.operators.numeric.linalg import matmul
from foxfire.operators.record import MICROSOFT, operator
from foxfire.operators.traits import QUANTIZED_WEIGHTS, Role, Trait

_WEIGHTS_AT_ONCE = 1 << 18

# The sixteen values of bitsandbytes' FP4 and NF4 codes.
_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4], np.float32)
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]
_CODEBOOKS = (np.concatenate([_FP4, -_FP4]), np.array(_NF4, np.float32))


def unpacked(packed: Array, bits: int) -> Array:
    """The codes along the last axis as float32, from the low bits of each byte upwards."""
    codes = (np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1).astype(np.float32)
    return codes.take(packed, 0).reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _in_rows(name: str, x: Array, rows: int, columns: int) -> Array:
    if x.size != rows * columns:
        raise mismatch(f"{name} must have {rows} rows of {columns} elements, got shape {list(x.shape)}")
    return x.reshape(rows, columns)


def sliced_product(a: Array, weights: Callable[[slice], Array], depth: int, outputs: int) -> Array:
    """`weights` gives the rows [output, depth] of some outputs."""
    check_shape("A", a, *a.shape[:-1], depth)
    y, at_once = full((*a.shape[:-1], outputs), 0, a.dtype), max(1, _WEIGHTS_AT_ONCE // depth)
    for start in range(0, outputs, at_once):
        chosen = slice(start, min(start + at_once, outputs))
        y[..., chosen] = matmul(a, weights(chosen).T)
    return y


@in_float32
def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Array:
    """`accuracy_level` only permits less precision, so this product is always in A's."""
    check_choice("bits", bits, (2, 4, 8))
    check_choice("weight_prepacked", weight_prepacked, [0])
    check_type("B", b, "uint8")
    check_shape("g_idx", None if groups is None else groups[:K], K)
    check_shape("bias", bias, N)
    blocks = -(-check_positive("K", K) // check_positive("block_size", block_size))
    packed, scales = _in_rows("B", b, N, blocks * block_size * bits // 8), _in_rows("scales", scales, N, blocks)
    if zeros is None:
        zeros = np.broadcast_to(np.float32(1 << bits - 1), scales.shape)
    elif zeros.dtype == np.uint8:
        zeros = unpacked(_in_rows("zero_points", zeros, N, -(-blocks * bits // 8)), bits)[:, :blocks]
    zeros = _in_rows("zero_points", zeros, N, blocks)

    def weights(rows: slice) -> Array:
        codes = unpacked(packed[rows], bits)
        if groups is not None:
            owners = check_range("group", groups[:K], blocks)
            return (codes[:, :K] - zeros[rows, owners]) * scales[rows, owners]
        by_block = codes.reshape(len(codes), blocks, block_size)
        by_block -= zeros[rows, :, None]
        by_block *= scales[rows, :, None]
        return codes[:, :K]

    y = sliced_product(a, weights, K, N)
    return y if bias is None else y + bias


def asks_for_8_bit_input(node: ir.Node) -> bool:
    """Whether it is a MatMulNBits that lets a backend round its input to 8 bits."""
    return (node.domain, node.op_type) == (MICROSOFT, "MatMulNBits") and node.attributes.get_int("accuracy_level") == 4


def _expect_size(site: ShapeSite, index: int, size: Dim) -> None:
    if site.has(index):
        site.equal(product(site.shape(index)), size, f"the elements of input {index} and those that it needs")


def _matmul_n_bits_shape(site: ShapeSite) -> None:
    shape, (depth, width, block) = site.shape(0, min_rank=1), map(site.attribute, ("K", "N", "block_size"))
    blocks, bits = ceil_div(depth, block), site.attribute("bits", 4)
    if min(depth, block) < 1 or (site.has(3) and site.info(3).dtype is None):
        raise UnknownError
    site.equal(shape[-1], depth, "the inner dimensions")
    _expect_size(site, 1, width * (blocks * block * bits // 8))
    _expect_size(site, 2, width * blocks)
    _expect_size(site, 3, width * (ceil_div(blocks * bits, 8) if site.info(3).dtype == ir.DataType.UINT8 else blocks))
    if site.has(4):
        site.require_nonnegative(site.shape(4, 1)[0] - depth, "g_idx is too short")
    site.expect(5, width)
    site.output_like(0, (*shape[:-1], site.size(width)))


operator(
    "MatMulNBits",
    MICROSOFT,
    kernels={1: matmul_n_bits},
    inputs=(Role.DATA, *QUANTIZED_WEIGHTS, Role.INDICES, Role.BIAS),
    traits=Trait.PRODUCT,
    shape=_matmul_n_bits_shape,
    batch_axes=all_but_last_axis,
    cost=matrix_product_cost,
)


@in_float32
def matmul_bnb4(
    a: Array,
    b: Array,
    scales: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Array:
    """Blocks run through the flattened matrix [N, K], and the high half of a byte comes first."""
    check_choice("quant_type", quant_type, (0, 1))
    check_choice("transB", transB, [1])
    check_type("B", b, "uint8")
    count = N * check_positive("K", K)
    packed = _in_rows("B", b, 1, -(-count // 2))[0]
    scales = _in_rows("absmax", scales, 1, -(-count // check_positive("block_size", block_size)))[0]

    def weights(rows: slice) -> Array:
        places = np.arange(rows.start * K, rows.stop * K)
        codes = packed[places >> 1] >> (~places & 1) * 4 & 15
        return (_CODEBOOKS[quant_type][codes] * scales[places // block_size]).reshape(-1, K)

    return sliced_product(a, weights, K, N)


def _matmul_bnb4_shape(site: ShapeSite) -> None:
    shape, depth, width = site.shape(0, min_rank=1), site.attribute("K"), site.attribute("N")
    site.equal(shape[-1], depth, "the inner dimensions")
    _expect_size(site, 1, ceil_div(depth * width, 2))
    _expect_size(site, 2, ceil_div(depth * width, site.attribute("block_size")))
    site.output_like(0, (*shape[:-1], site.size(width)))


operator(
    "MatMulBnb4",
    MICROSOFT,
    kernels={1: matmul_bnb4},
    inputs=(Role.DATA, Role.WEIGHTS, Role.WEIGHT_SCALE),
    traits=Trait.PRODUCT,
    shape=_matmul_bnb4_shape,
    cost=matrix_product_cost,
)


def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Unlike Gather, it gives zeros for an index that is out of range."""
    check_choice("bits", bits, (2, 4, 8))
    gathered, blocked = normalize_axis(gather_axis, data.ndim), normalize_axis(quantize_axis, data.ndim)
    is_packed, size = data.dtype == np.uint8, data.shape[gathered]
    if is_packed and gathered == data.ndim - 1:
        raise mismatch("uint8 data is packed along its last axis, which cannot be gathered")
    if indices.size and not size:
        raise mismatch("the axis to gather from is empty")
    check_tensor_size((indices.size, data.size // max(size, 1)), 4 * (8 // bits if is_packed else 1))
    check_positive("block_size", block_size)
    wanted = indices.ravel() % max(size, 1)

    def taken(x: Array, places: Array) -> Array:
        x = x.take(places, gathered)
        return unpacked(x, bits) if x.dtype == np.uint8 else x.astype(np.float32)

    codes = taken(data, wanted)
    blocks = -(-(size if blocked == gathered else codes.shape[blocked]) // block_size)
    check_shape("scales", scales, *(blocks if axis == blocked else None for axis in range(data.ndim)))

    def spread(x: Array) -> Array:
        if blocked == gathered:
            return taken(x, wanted // block_size)
        return taken(x, wanted).take(np.arange(codes.shape[blocked]) // block_size, blocked)

    codes -= (1 << bits - 1) * is_packed if zeros is None else spread(zeros)[..., : codes.shape[-1]]
    codes *= spread(scales)
    codes[index_on(gathered, ((indices < -size) | (indices >= size)).ravel())] = 0
    return codes.reshape(*codes.shape[:gathered], *indices.shape, *codes.shape[gathered + 1 :]).astype(scales.dtype)


def _gather_block_quantized_axes(site: AxesSite) -> Flow:
    first = site.flag("gather_axis") % site.ranks[0]
    picked = range(first, first + site.ranks[1])
    return Flow([(), picked], [[axis if axis in picked else None for axis in range(site.rank)]])


def _gather_block_quantized_shape(site: ShapeSite) -> None:
    shape, dtype = site.shape(0, min_rank=1), site.info(0).dtype
    (axis,) = site.axes([site.attribute("gather_axis", 0)], len(shape))
    site.axes([site.attribute("quantize_axis", 1)], len(shape))
    bits, is_packed = site.attribute("bits", 4), dtype == ir.DataType.UINT8
    if bits not in (2, 4, 8) or site.attribute("block_size", 128) < 1 or (is_packed and axis == len(shape) - 1):
        raise UnknownError
    if is_packed:
        shape = (*shape[:-1], shape[-1] * (8 // bits))
    site.output(replaced(shape, axis, *site.shape(1)) if dtype else None, dtype=site.info(2).dtype)


operator(
    "GatherBlockQuantized",
    MICROSOFT,
    kernels={1: gather_block_quantized},
    inputs=(Role.DATA, Role.INDICES, Role.DATA_SCALE, Role.DATA_ZERO),
    traits=Trait.LOOKUP,
    shape=_gather_block_quantized_shape,
    batch_axes=_gather_block_quantized_axes,
)
