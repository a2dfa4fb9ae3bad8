"""Rules for com.microsoft. FusedConv and FusedGemm share those of Conv and Gemm."""

import onnx_ir as ir

from foxfire.graph.shapes.elementwise import quantize, require_scalars
from foxfire.graph.shapes.facts import Shape
from foxfire.graph.shapes.numeric import matmul_shape, transposed
from foxfire.graph.shapes.series import by_head, cached_length
from foxfire.graph.shapes.site import RULES, Site, UnknownError, replaced, rule
from foxfire.graph.symbolic import Dim, ceil_div, if_zero, product

_DOMAIN = "com.microsoft"
_FLOAT = ir.DataType.FLOAT

rule("QuantizeLinear DequantizeLinear", _DOMAIN)(quantize)


def _like(site: Site, index: int, shape: Shape) -> None:
    site.output(shape, dtype=site.info(index).dtype)


@rule("Gelu BiasGelu FastGelu QuickGelu", _DOMAIN)
def gelu(site: Site) -> None:
    site.expect(1, *site.shape(0)[-1:])
    _like(site, 0, site.shape(0))


@rule("FusedMatMul TransposeMatMul", _DOMAIN)
def fused_matmul(site: Site) -> None:
    operands = []
    for index, side in enumerate("AB"):
        shape = site.shape(index)
        if site.attribute(f"transBatch{side}"):
            shape = (*site.shape(index, min_rank=2)[1:-1], shape[0], shape[-1])
        operands.append(transposed(shape, site.attribute(f"trans{side}")))
    _like(site, 0, matmul_shape(site, *operands))


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", _DOMAIN)
def skip_layer_norm(site: Site) -> None:
    shape, bias_at = site.shape(0, min_rank=1), 4 if site.node.op_type == "SkipLayerNormalization" else 3
    for index in filter(site.has, range(1, bias_at)):
        site.broadcast_to(site.shape(index), shape)
    site.expect(bias_at, shape[-1])
    _like(site, 0, shape)
    for _ in range(2):
        site.output((*shape[:-1], 1), dtype=_FLOAT if site.info(0).dtype != ir.DataType.DOUBLE else None)
    _like(site, 0, shape)


@rule("EmbedLayerNormalization QEmbedLayerNormalization", _DOMAIN)
def embed_layer_norm(site: Site) -> None:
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
    _like(site, 5 if is_float else 8, (*ids, hidden))
    site.output(ids[:1], dtype=ir.DataType.INT32)
    _like(site, 5, (*ids, hidden))


def _require_masks(site: Site, scores: Shape, mask_at: int, bias_at: int | None) -> None:
    if bias_at is not None and site.has(bias_at):
        site.broadcast_to(site.shape(bias_at), scores)
    if site.has(mask_at):
        first, *rest = site.shape(mask_at, min_rank=1)
        if rest:
            site.broadcast_to((first, 1, *[1] * (2 - len(rest)), *rest), scores)
        else:  # The ends of the sequences, perhaps followed by their starts.
            message = "a mask of {} lengths does not fit a batch of {}"
            site.require_zero(if_zero(first - scores[0], 0, first - 2 * scores[0]), message, first, scores[0])


@rule("Attention QAttention", _DOMAIN)
def self_attention(site: Site) -> None:
    is_float, heads = site.node.op_type == "Attention", site.attribute("num_heads")
    mask_at, past_at = (3, 4) if is_float else (5, 8)
    batch, length, width = matmul_shape(site, site.shape(0, 3), site.shape(1, 2))
    site.expect(2, width)
    sizes = site.attribute("qkv_hidden_sizes") or [site.divide(width, 3, "the weights' columns")] * 3
    site.equal(sum(sizes), width, "the sum of qkv_hidden_sizes and the weights' columns")
    query, key, value = (site.divide(site.size(size), heads, "a hidden size") for size in sizes)
    site.equal(query, key, "the query's and the key's head sizes")
    site.expect(past_at, 2, batch, heads, None, key)
    total = length + (site.shape(past_at)[3] if site.has(past_at) else 0)
    _require_masks(site, (batch, heads, length, total), mask_at, 5 if is_float else None)
    _like(site, 0 if is_float else 3, (batch, length, sizes[2]))
    if key == value:
        _like(site, 0 if is_float else 3, (2, batch, heads, total, key))
    elif site.has(past_at):
        raise UnknownError


@rule("MultiHeadAttention", _DOMAIN)
def multi_head_attention(site: Site) -> None:
    heads = site.attribute("num_heads")
    if not (site.has(1) and site.has(2)) or site.has(8):  # They are packed into one input, or the cache is fixed.
        raise UnknownError
    query, key, value = (by_head(site, index, heads) for index in range(3))
    batch, _, length, size = query
    site.equal_shapes((*query[:2], size), (*key[:2], key[3]), "the query's and the key's shapes")
    site.assume_equal(query[1], heads, "the query's heads and num_heads")
    site.expect(3, heads * (2 * size + value[3]))
    total = cached_length(site, key, value, 6)
    _require_masks(site, (batch, heads, length, total), 4, 5)
    _like(site, 0, (batch, length, heads * value[3]))
    _like(site, 0, (*key[:2], total, key[3]))
    _like(site, 0, (*value[:2], total, value[3]))
    _like(site, 0, (batch, heads, length, total))


@rule("GroupQueryAttention", _DOMAIN)
def group_query_attention(site: Site) -> None:
    """The caches' length is in the data, so the node is described but has no rule."""
    heads, shared = site.attribute("num_heads"), site.attribute("kv_num_heads")
    batch, _, length, size = by_head(site, 0, heads if site.has(1) else heads + 2 * shared)
    value = by_head(site, 2, shared)[3] if site.has(2) else size
    _like(site, 0, (batch, length, heads * value))
    for width, past_at, side in ((size, 3, "k"), (value, 4, "v")):
        if site.attribute(f"{side}_quant_type", "NONE") == "NONE":
            site.output((batch, shared, None, width), dtype=site.info(0).dtype)
        else:
            site.output((batch, shared, None, None), dtype=site.info(past_at).dtype)
    site.mark_incomplete()


@rule("RotaryEmbedding", _DOMAIN)
def rotary_embedding(site: Site) -> None:
    shape, (_, pairs) = site.shape(0, min_rank=3), site.shape(2, 2)
    _like(site, 0, shape)
    site.expect(3, *site.shape(2))
    heads = site.attribute("num_heads") or shape[-1] // (2 * pairs)
    if len(shape) == 3 and not isinstance(heads, int):
        return site.mark_incomplete()
    batch, _, length, size = by_head(site, 0, heads)  # type: ignore[arg-type]
    turned = site.attribute("rotary_embedding_dim", 0) // 2 or pairs
    site.assume_nonnegative(pairs - turned, "the caches hold {} of {} angles", pairs, turned)
    site.assume_nonnegative(size // 2 - turned, "cannot rotate {} pairs of {} elements", turned, size)
    if len(site.shape(1)) == 2:
        site.broadcast_to(site.shape(1), (batch, length))
    else:
        require_scalars(site, 1)


@rule("MatMulIntegerToFloat DynamicQuantizeMatMul", _DOMAIN)
def dynamic_product(site: Site) -> None:
    shape, is_float = matmul_shape(site, site.shape(0), site.shape(1)), site.node.op_type == "DynamicQuantizeMatMul"
    for index in filter(site.has, (2, 4) if is_float else (2, 3, 6)):
        site.broadcast_to(site.shape(index), shape)
    if site.has(zero_at := 3 if is_float else 5) and product(site.shape(zero_at)) != 1:
        site.broadcast_to(site.shape(zero_at), (*site.shape(1)[:-2], 1, site.shape(1)[-1]))
    site.output(shape, dtype=_FLOAT if is_float else site.info(2).dtype)
    if not is_float and site.has(4) and product(site.shape(4)) != 1:
        site.mark_incomplete()


@rule("QGemm", _DOMAIN)
def quantized_gemm(site: Site) -> None:
    a, b = (
        transposed(site.shape(0, 2), site.attribute("transA")),
        transposed(site.shape(3, 2), site.attribute("transB")),
    )
    shape = matmul_shape(site, a, b)
    _assume_scalars(site, 1, 2, 7, 8)
    for index in filter(site.has, (4, 5, 6)):
        site.broadcast_to(site.shape(index), shape)
    site.output(shape, dtype=site.info(8 if site.has(8) else 0).dtype if site.has(7) else _FLOAT)


def _expect_size(site: Site, index: int, size: Dim) -> None:
    if site.has(index):
        site.equal(product(site.shape(index)), size, f"the elements of input {index} and those that it needs")


@rule("MatMulNBits", _DOMAIN)
def matmul_n_bits(site: Site) -> None:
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
    _like(site, 0, (*shape[:-1], site.size(width)))


@rule("MatMulBnb4", _DOMAIN)
def matmul_bnb4(site: Site) -> None:
    shape, depth, width = site.shape(0, min_rank=1), site.attribute("K"), site.attribute("N")
    site.equal(shape[-1], depth, "the inner dimensions")
    _expect_size(site, 1, ceil_div(depth * width, 2))
    _expect_size(site, 2, ceil_div(depth * width, site.attribute("block_size")))
    _like(site, 0, (*shape[:-1], site.size(width)))


@rule("GatherBlockQuantized", _DOMAIN)
def gather_block_quantized(site: Site) -> None:
    shape, dtype = site.shape(0, min_rank=1), site.info(0).dtype
    (axis,) = site.axes([site.attribute("gather_axis", 0)], len(shape))
    if dtype == ir.DataType.UINT8:
        shape = (*shape[:-1], shape[-1] * (8 // site.attribute("bits", 4)))
    site.output(replaced(shape, axis, *site.shape(1)) if dtype else None, dtype=site.info(2).dtype)
    site.mark_incomplete()


def _assume_scalars(site: Site, *indices: int) -> None:
    for index in filter(site.has, indices):
        site.assume_equal(product(site.shape(index)), 1, f"the elements of input {index} and one")


@rule("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax", _DOMAIN)
def quantized_unary(site: Site) -> None:
    _assume_scalars(site, 1, 2, 3, 4)
    if site.node.op_type == "QLinearSoftmax":
        site.axis(len(site.shape(0)), -1)
    _like(site, 4 if site.has(4) else 0, site.shape(0))


@rule("QLinearAdd QLinearMul QLinearWhere", _DOMAIN)
def quantized_binary(site: Site) -> None:
    first = int(site.node.op_type == "QLinearWhere")
    _assume_scalars(site, *(first + index for index in (1, 2, 4, 5, 6, 7)))
    shape = site.broadcast(site.shape(0), site.shape(first), site.shape(first + 3))
    _like(site, first + 7 if site.has(first + 7) else first, shape)


@rule("QLinearConcat", _DOMAIN)
def quantized_concat(site: Site) -> None:
    _assume_scalars(site, *(index for index in range(len(site.inputs)) if index % 3 != 2))
    dtype, site.inputs = site.info(1).dtype, [each and each._replace(contents=None) for each in site.inputs[2::3]]
    RULES["", "Concat"](site)
    site.outputs = [(dtype, shape, None) for _, shape, _ in site.outputs]


@rule("QLinearAveragePool QLinearGlobalAveragePool QLinearConv NhwcMaxPool", _DOMAIN)
def in_layout(site: Site) -> None:
    """The standard operator, whose channels may come last."""
    op_type, shape = site.node.op_type, site.shape(0, min_rank=3)
    is_last = site.attribute("channels_last") or op_type == "NhwcMaxPool"
    zero_at = 7 if op_type == "QLinearConv" else 4
    if "Average" in op_type:
        _assume_scalars(site, 1, 2, 3, 4)
    if is_last:
        site.inputs[0] = site.info(0)._replace(shape=(shape[0], shape[-1], *shape[1:-1]), contents=None)
    RULES["", op_type if op_type == "QLinearConv" else op_type.removeprefix("QLinear").removeprefix("Nhwc")](site)
    batch, channels, *image = site.outputs[0][1] or ()
    site.outputs = []
    result = (batch, *image, channels) if is_last else (batch, channels, *image)
    site.output(result, dtype=site.info(zero_at if site.has(zero_at) else 0).dtype)


@rule("CDist", _DOMAIN)
def distances(site: Site) -> None:
    _like(site, 0, matmul_shape(site, site.shape(0, 2), site.shape(1, 2)[::-1]))


@rule("MurmurHash3", _DOMAIN)
def murmur_hash(site: Site) -> None:
    site.output(site.shape(0), dtype=ir.DataType.UINT32 if site.attribute("positive", 1) else ir.DataType.INT32)


@rule("Inverse", _DOMAIN)
def inverse(site: Site) -> None:
    *batch, rows, columns = site.shape(0, min_rank=2)
    size = site.equal(rows, columns, "the rows and columns")
    _like(site, 0, (*batch, size, size))


@rule("CropAndResize", _DOMAIN)
def crop_and_resize(site: Site) -> None:
    (boxes,) = site.shape(2, 1)
    site.expect(1, boxes, 4)
    site.expect(3, 2)
    size = (None, None) if site.is_dynamic(3) else site.contents(3)
    for dim in size:
        if dim is not None:
            site.require_nonnegative(dim - 1, "crop_size must be positive, got {}", dim)
    site.output((boxes, site.shape(0, 4)[1], *size), dtype=site.info(0).dtype)


@rule("MoE QMoE", _DOMAIN)
def mixture_of_experts(site: Site) -> None:
    """Only the kernel checks that the experts' layers fit each other."""
    _like(site, 0, site.shape(0))
    site.mark_incomplete()
