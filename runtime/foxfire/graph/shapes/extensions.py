"""Rules for ai.foxfire."""

import onnx_ir as ir

from foxfire.graph.shapes.facts import Shape
from foxfire.graph.shapes.numeric import matmul_shape, transposed
from foxfire.graph.shapes.site import Site, rule
from foxfire.graph.symbolic import Dim, product

_DOMAIN = "ai.foxfire"
# The bits of a code, and the type of the scale and the offset that end each row.
_FUSED_KINDS = {
    "ui8fused": (8, ir.DataType.FLOAT),
    "ui8fusedfp16": (8, ir.DataType.FLOAT16),
    "ui4fused": (4, ir.DataType.FLOAT),
    "ui4fusedfp16": (4, ir.DataType.FLOAT16),
}
_CODES = {"i8": ir.DataType.INT8, "ui8": ir.DataType.UINT8, "i16": ir.DataType.INT16, "i32": ir.DataType.INT32}


def _like_input(site: Site, shape: Shape) -> None:
    site.output(shape, dtype=site.info(0).dtype)


@rule("Engine", _DOMAIN)
def engine(site: Site) -> None:
    for code in site.attribute("output_types"):
        site.output(None, dtype=ir.DataType(code) if code else None)


def _bags(site: Site, weighted: bool) -> Dim:
    """The number of bags. The last inputs are the weights, if the operator has any, the indices and the bags."""
    last = len(site.inputs) - 1
    (indices,), (bags,) = site.shape(last - 1, 1), site.shape(last, 1)
    if weighted:
        site.expect(last - 2, indices)
    return site.size(bags - 1) if site.attribute("has_end_offset") else bags


@rule("SparseLengthsSum SparseLengthsWeightedSum EmbeddingBag", _DOMAIN)
def lookup(site: Site) -> None:
    _like_input(site, (_bags(site, site.node.op_type != "SparseLengthsSum"), *site.shape(0, min_rank=1)[1:]))


@rule("RowwiseQuantizedSparseLengthsWeightedSum", _DOMAIN)
def rowwise_lookup(site: Site) -> None:
    rows, *entry = site.shape(0, min_rank=1)
    site.expect(1, rows)
    site.expect(2, rows)
    site.output([_bags(site, True), *entry], dtype=site.info(3 if site.has(3) else 1).dtype)


@rule("FusedRowwiseQuantizedSparseLengthsSum FusedRowwiseQuantizedSparseLengthsWeightedSum", _DOMAIN)
@rule("EmbeddingBagByteRowwiseOffsets", _DOMAIN)
def fused_lookup(site: Site) -> None:
    bits, real = _FUSED_KINDS[site.attribute("kind", "ui8fused")]
    weighted = site.node.op_type != "FusedRowwiseQuantizedSparseLengthsSum"
    columns = site.size(site.shape(0, 2)[1] - real.bitwidth // 4) * (8 // bits)
    site.output([_bags(site, weighted), columns], dtype=site.info(1).dtype if weighted and site.has(1) else real)


@rule("BatchedPairwiseDotProduct", _DOMAIN)
def pairwise_dot_product(site: Site) -> None:
    shape, count = site.shape(0, 2), len(site.inputs)
    for index in range(1, count):
        shape = site.equal_shapes(shape, site.shape(index), "the inputs' shapes")
    _like_input(site, (shape[0], count * (count - 1) // 2))


@rule("LengthsSum", _DOMAIN)
def lengths_sum(site: Site) -> None:
    _like_input(site, site.shape(1, 1) + site.shape(0, min_rank=1)[1:])


@rule("LengthsToRanges", _DOMAIN)
def lengths_to_ranges(site: Site) -> None:
    site.output([*site.shape(0, 1), 2], dtype=ir.DataType.INT32)


@rule("LengthsRangeFill", _DOMAIN)
def lengths_range_fill(site: Site) -> None:
    site.expect(0, None)
    site.output([site.size(site.attribute("size"))], dtype=ir.DataType.INT32)


@rule("GatherRanges", _DOMAIN)
def gather_ranges(site: Site) -> None:
    site.expect(0, None)
    site.expect(1, None, None, 2)
    _like_input(site, (site.size(site.attribute("maxOutputSize")),))
    site.output(site.shape(1)[:1], dtype=site.info(1).dtype)


@rule("BatchOneHot", _DOMAIN)
def batch_one_hot(site: Site) -> None:
    site.expect(1, site.shape(0, 2)[1])
    _like_input(site, site.shape(0)[:1] + site.shape(2, 1))


@rule("SparseToDense", _DOMAIN)
def sparse_to_dense(site: Site) -> None:
    count, *entry = site.shape(1, min_rank=1)
    site.expect(0, count, *[1] * (len(site.shape(0)) == 2))
    site.output([site.shape(2, min_rank=1)[0], *entry], dtype=site.info(1).dtype)


@rule("SparseToDenseMask", _DOMAIN)
def sparse_to_dense_mask(site: Site) -> None:
    count, *entry = site.shape(1, min_rank=1)
    site.expect(0, count)
    site.expect(2, *entry)
    segments = site.shape(3, 1) if site.has(3) and site.shape(3) else ()
    site.output([*segments, len(site.attribute("mask")), *entry], dtype=site.info(1).dtype)


@rule("FullyConnected", _DOMAIN)
def fully_connected(site: Site) -> None:
    shape, axis = site.shape(0), site.attribute("axis", 1)
    site.expect(2, site.shape(1, 2)[1])
    _like_input(site, matmul_shape(site, (product(shape[:axis]), product(shape[axis:])), site.shape(1)))


@rule("RowwiseQuantizedFullyConnected", _DOMAIN)
def rowwise_fully_connected(site: Site) -> None:
    shape = matmul_shape(site, site.shape(0, 2), site.shape(1, 2)[::-1])
    for index in (2, 3):
        site.broadcast_to((product(site.shape(index)),), shape[1:])
    site.expect(4, shape[1])
    _like_input(site, shape)


@rule("BatchMatMul", _DOMAIN)
def batch_matmul(site: Site) -> None:
    a, b = (transposed(site.shape(index, min_rank=2), site.attribute(f"trans_{x}")) for index, x in enumerate("ab"))
    _like_input(site, matmul_shape(site, a, b))


@rule("DotProduct", _DOMAIN)
def dot_product(site: Site) -> None:
    shape = site.shape(0, 1 if len(site.shape(0)) == 1 else 2)
    _like_input(site, site.equal_shapes(shape, site.shape(1), "the inputs' shapes")[:1])


@rule("BatchedAdd BatchBoxCox", _DOMAIN)
def with_each_row(site: Site) -> None:
    shape = site.shape(0, 2 if site.node.op_type == "BatchBoxCox" else None, min_rank=1)
    site.expect(1, *shape[1:])
    site.expect(2, *shape[1:])
    _like_input(site, shape)


@rule("ReplaceNaN Modulo RescaleQuantized", _DOMAIN)
def unary(site: Site) -> None:
    _like_input(site, site.shape(0))


@rule("Quantize Dequantize", _DOMAIN)
def quantize(site: Site) -> None:
    codes = _CODES[site.attribute("elem_kind", "i8")]
    site.output(site.shape(0), dtype=codes if site.node.op_type == "Quantize" else ir.DataType.FLOAT)


@rule("AdaptiveAvgPool", _DOMAIN)
def adaptive_pool(site: Site) -> None:
    (batch, _, _, channels), (height, width) = site.shape(0, 4), site.attribute("output_size")
    _like_input(site, (batch, site.size(height), site.size(width), channels))
