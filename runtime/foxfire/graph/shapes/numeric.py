"""Rules for products, reductions, normalisations and losses."""

import onnx_ir as ir

from foxfire.graph.shapes.facts import Shape
from foxfire.graph.shapes.site import Site, rule, static
from foxfire.graph.symbolic import Dim, maximum, minimum, product

REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
_FOLDS = {
    "ReduceProd": product,
    "ReduceSum": sum,
    "ReduceMax": lambda x: maximum(*x),
    "ReduceMin": lambda x: minimum(*x),
}


def matmul_shape(site: Site, a: Shape, b: Shape) -> Shape:
    if not a or not b:
        site.refuse("a scalar has no matrix product")
    site.equal(a[-1], b[-2] if len(b) > 1 else b[0], "the inner dimensions")
    return site.broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


@rule("MatMul MatMulInteger QLinearMatMul")
def matmul(site: Site) -> None:
    quantized = site.node.op_type == "QLinearMatMul"
    a, b = site.shape(0), site.shape(3 if quantized else 1)
    site.output(matmul_shape(site, a, b))
    for index in filter(site.has, (1, 2) if quantized else (2,)):  # One for all, or one for each row.
        shape = site.shape(index)
        if product(shape) != 1:
            site.broadcast_to((*shape, 1) if len(shape) == 1 else shape, (*a[:-1], 1))
    for index in filter(site.has, (6, 7)):
        site.broadcast_to((product(site.shape(index)),), a[-2:-1] or (1,))
    for index in filter(site.has, (4, 5) if quantized else (3,)):  # One for all, or one for each column.
        if product(site.shape(index)) != 1:
            site.broadcast_to(site.shape(index), (*b[:-2], 1, b[-1]))


def transposed(shape: Shape, swap: int | None) -> Shape:
    return shape[:-2] + shape[-2:][::-1] if swap else shape


@rule("Gemm")
@rule("FusedGemm", "com.microsoft")
def gemm(site: Site) -> None:
    a, b = site.shape(0, 2 if site.opset < 29 else None), site.shape(1, 2)
    shape = matmul_shape(site, transposed(a, site.attribute("transA")), transposed(b, site.attribute("transB")))
    if site.has(2):
        site.broadcast_to(site.shape(2), shape)
    site.output(shape, dtype=site.info(0).dtype)


def einsum_terms(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The label of every axis of the inputs and the output. An ellipsis becomes numbers, counted from its end."""
    left, arrow, right = equation.replace(" ", "").replace("...", "*").partition("->")
    terms = left.split(",")
    if not (left + right).replace(",", "").replace("*", "").isalpha() and (left + right).strip(",*"):
        raise ValueError(f"{equation!r} is not an equation")
    spans = [rank - len(term) + 1 if "*" in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        right = "*" + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))

    def labels(term: str, span: int) -> list[str]:
        before, star, after = term.partition("*")
        return [*before, *(str(index) for index in reversed(range(span)) if star), *after]

    inputs, output = list(map(labels, terms, spans)), labels(right, max(spans))
    if list(map(len, inputs)) != ranks or len(set(output)) < len(output) or any("*" in each for each in inputs):
        raise ValueError(f"{equation!r} does not fit inputs of ranks {ranks}")
    return inputs, output


@rule("Einsum")
def einsum(site: Site) -> None:
    shapes = [site.shape(index) for index in range(len(site.inputs))]
    terms, output = einsum_terms(site.attribute("equation"), list(map(len, shapes)))
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, shapes, strict=True):
        own: dict[str, Dim] = {}
        for label, dim in zip(term, shape, strict=True):
            own[label] = site.equal(own.get(label, dim), dim, "the dimensions of a diagonal")
        for label, dim in own.items():
            (sizes[label],) = site.broadcast((sizes.get(label, 1),), (dim,))
    site.output([sizes[label] for label in output])


def _reduced(site: Site, shape: Shape, axes: tuple[int, ...]) -> list[Dim]:
    site.parameters["axes"] = tuple(sorted(axes))
    keep = site.attribute("keepdims", 1)
    return [1 if axis in axes else dim for axis, dim in enumerate(shape) if keep or axis not in axes]


@rule(REDUCTIONS)
def reduction(site: Site) -> None:
    shape = site.shape(0)
    if site.is_dynamic(1):
        (count,) = static(site.shape(1))
        if count:
            return site.output_of_rank(max(len(shape) - (0 if site.attribute("keepdims", 1) else count), 0))
    given = () if site.is_dynamic(1) else site.listed("axes", 1)
    if not shape and given in ((0,), (-1,)):
        given = ()
    axes = site.axes(given or (() if site.attribute("noop_with_empty_axes") else range(len(shape))), len(shape))
    dtype, _, contents = site.info(0)
    fold = _FOLDS.get(site.node.op_type) if len(axes) == len(shape) else None
    site.output(_reduced(site, shape, axes), site.representable([fold(contents)], dtype) if fold and contents else None)  # type: ignore[operator]


@rule("ArgMax ArgMin")
def arg_extreme(site: Site) -> None:
    shape = site.shape(0)
    axis = site.axis(len(shape), 0)
    site.require_nonnegative(shape[axis] - 1, f"axis {axis} is empty")
    site.output(_reduced(site, shape, (axis,)))


@rule("Softmax LogSoftmax Hardmax")
def softmax(site: Site) -> None:
    shape = site.shape(0)
    axis = site.axis(len(shape), 1 if site.opset < 13 else -1)
    if site.opset < 13:
        site.parameters["axes"] = tuple(range(axis, len(shape)))
    site.output(shape)


@rule("LpNormalization LogCumSumExp")
def along_axis(site: Site) -> None:
    site.axis(len(site.shape(0)), -1)
    site.output(site.shape(0))


@rule("CumSum CumProd")
def cumulative(site: Site) -> None:
    shape, axis = site.shape(0), site.scalar(1)
    if not isinstance(axis, int):
        site.output(shape)
        return site.mark_incomplete()
    site.parameters["axes"] = site.axes([axis], len(shape))
    site.output(shape)


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_norm(site: Site) -> None:
    shape = site.shape(0)
    axis = site.axis(len(shape), -1)
    site.parameters["axes"] = tuple(range(axis, len(shape)))
    for index in filter(site.has, (1, 2)):
        site.broadcast_to(site.shape(index), shape)
    site.output(shape, dtype=site.info(0 if site.node.op_type == "LayerNormalization" else 1).dtype)
    for _ in range(2):
        site.output(shape[:axis] + (1,) * (len(shape) - axis), dtype=ir.DataType(site.attribute("stash_type", 1)))


def _require_per_channel(site: Site, shape: Shape) -> None:
    for index in filter(site.has, range(1, len(site.inputs))):
        site.equal_shapes(site.shape(index), shape, f"the channels and the size of input {index}")


@rule("BatchNormalization")
def batch_norm(site: Site) -> None:
    shape = site.shape(0, min_rank=1)
    site.output(shape)
    if not site.attribute("spatial", 1):
        return site.mark_incomplete()
    _require_per_channel(site, shape[1:2] or (1,))
    for _ in range(4):
        site.output(shape[1:2] or (1,))


@rule("InstanceNormalization GroupNormalization")
def instance_norm(site: Site) -> None:
    shape, groups = site.shape(0, min_rank=2), site.attribute("num_groups")
    if groups is not None:
        site.divide(shape[1], groups, "the channels")
    _require_per_channel(site, (groups,) if groups and site.opset < 21 else shape[1:2])
    site.parameters["axes"] = tuple(range(2, len(shape)))
    site.output(shape)


@rule("LRN")
def local_response_norm(site: Site) -> None:
    site.output(site.shape(0, min_rank=2))


@rule("MeanVarianceNormalization")
def mean_variance_norm(site: Site) -> None:
    default = (0, 1, 2, 3) if site.attribute("across_channels") else (0, 2, 3)
    site.parameters["axes"] = tuple(sorted(site.axes(site.attribute("axes", default), len(site.shape(0)))))
    site.output(site.shape(0))


@rule("Det")
def determinant(site: Site) -> None:
    *batch, rows, columns = site.shape(0, min_rank=2)
    site.equal(rows, columns, "the rows and columns")
    site.output(batch)


@rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(site: Site) -> None:
    shape = site.shape(0, min_rank=2)
    labels = site.equal_shapes(shape[:1] + shape[2:], site.shape(1), "the scores' and the labels' shapes")
    site.expect(2, shape[1])
    site.output(labels if site.attribute("reduction") == "none" else ())
    site.output(shape)


@rule("SwiGLU GeGLU")
def gated(site: Site) -> None:
    site.output(site.equal_shapes(site.shape(0), site.shape(1), "the gate's and the value's shapes"))


@rule("GroupedMatMul")
def grouped_matmul(site: Site) -> None:
    (rows, depth), weights = site.shape(0, 2), transposed(site.shape(1, 3), site.attribute("transB"))
    site.equal(depth, weights[1], "the inner dimensions")
    site.expect(2, rows, None)
    site.expect(3, weights[0], weights[2])
    site.output([*site.shape(2), weights[2]])
