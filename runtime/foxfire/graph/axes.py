"""The axes along which an operator treats each position alone.

A Flow labels the axes of a node's inputs and outputs, as Einsum does. Position p of an output along a label depends
only on position p of the inputs along that label (or on position 0, where an input broadcasts), and in the same way
whatever p and the length are. An axis that the operator works along has no label, and an input is read whole along
the labels that it lacks.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from foxfire.graph.shapes import Shapes, axes_of, operand_shapes, pad_amounts, slice_steps
from foxfire.graph.shapes.elementwise import BROADCASTING, UNARY
from foxfire.graph.shapes.numeric import REDUCTIONS, einsum_terms

Labels: TypeAlias = Sequence[Hashable]


class Flow(NamedTuple):
    """None is no label. Inputs, outputs and axes beyond the ends of the lists have none either."""

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]

    def label(self, index: int, axis: int) -> Hashable:
        labels = self.inputs[index] if index < len(self.inputs) else ()
        return labels[axis] if axis < len(labels) else None

    def output_label(self, index: int, axis: int) -> Hashable:
        labels = self.outputs[index] if index < len(self.outputs) else ()
        return labels[axis] if axis < len(labels) else None

    def input_axes(self, index: int, label: Hashable) -> list[int]:
        return _axes_with(self.inputs, index, label)

    def output_axes(self, index: int, label: Hashable) -> list[int]:
        return _axes_with(self.outputs, index, label)


def _axes_with(values: Sequence[Labels], index: int, label: Hashable) -> list[int]:
    labels = values[index] if index < len(values) and label is not None else ()
    return [axis for axis, each in enumerate(labels) if each == label]


class _View:
    def __init__(self, node: ir.Node, shapes: Shapes) -> None:
        self.node, self.shapes = node, shapes
        self.dims = [() if value is None else shapes[value].shape or () for value in node.inputs]
        self.ranks = list(map(len, self.dims))
        self.result = shapes[node.outputs[0]].shape or ()
        self.rank = len(self.result)

    @property
    def axes(self) -> tuple[int, ...]:
        return axes_of(self.node, self.shapes)

    def flag(self, name: str, default: int = 0) -> int:
        return self.node.attributes.get_int(name, default)

    def all_but(self, axes: Collection[int], rank: int | None = None) -> list[int | None]:
        return [None if axis in axes else axis for axis in range(self.rank if rank is None else rank)]

    def shared(self, labels: Labels, inputs: int = 1) -> Flow:
        """Every output and the first inputs have these labels."""
        return Flow([labels] * inputs, [labels] * len(self.node.outputs))


_Rule = Callable[[_View], Flow]
_RULES: dict[tuple[str, str], _Rule] = {}
_OPAQUE = Flow((), ())


def flow(node: ir.Node, shapes: Shapes) -> Flow:
    """An operator of which nothing is known has no labels."""
    apply = _RULES.get((node.domain, node.op_type))
    if apply is None or not shapes.has_rule(node):
        return _OPAQUE
    view = _View(node, shapes)
    inputs, outputs = apply(view)
    ranks = (len(shapes[value].shape or ()) for value in node.outputs)
    # Rules also label the inputs and outputs that a node may leave out.
    return Flow(
        *([each[:rank] for each, rank in zip(*pair, strict=False)] for pair in ((inputs, view.ranks), (outputs, ranks)))
    )


def operators_with_flow() -> set[tuple[str, str]]:
    return set(_RULES)


def _rule(op_types: str, domain: str = "") -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        _RULES.update({(domain, op_type): function for op_type in op_types.split()})
        return function

    return register


def _aligned(labels: Labels, rank: int) -> Labels:
    """The labels of an operand that broadcasts against these."""
    return labels[max(len(labels) - rank, 0) :]


@_rule(f"{UNARY} CastLike Clip Dropout")
@_rule("Affine Scale ScaledTanh ParametricSoftplus MemcpyFromHost MemcpyToHost")
@_rule("Binarizer LabelEncoder CategoryMapper", "ai.onnx.ml")
@_rule("ReplaceNaN Modulo RescaleQuantized Quantize Dequantize", "ai.foxfire")
@_rule("Gelu QuickGelu QLinearSigmoid QLinearLeakyRelu MurmurHash3", "com.microsoft")
def _unary(view: _View) -> Flow:
    return view.shared(range(view.rank))


@_rule(f"{BROADCASTING} PRelu")
def _broadcasting(view: _View) -> Flow:
    operands = zip(view.dims, operand_shapes(view.node, view.shapes), strict=True)
    if any(padded[view.rank - len(dims) :] != dims for dims, padded in operands):  # Old opsets align on an axis.
        return view.shared(range(view.flag("axis", 1)))
    return Flow([_aligned(range(view.rank), rank) for rank in view.ranks], [range(view.rank)])


@_rule("Expand")
def _expand(view: _View) -> Flow:
    return Flow([_aligned(range(view.rank), view.ranks[0])], [range(view.rank)])


@_rule("Softmax LogSoftmax Hardmax LpNormalization CumSum CumProd MeanVarianceNormalization Split TopK")
@_rule("QuantizeLinear DequantizeLinear")
def _along_axes(view: _View) -> Flow:
    return _OPAQUE if view.flag("block_size") else view.shared(view.all_but(view.axes))


@_rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_norm(view: _View) -> Flow:
    labels = view.all_but(view.axes)
    return Flow([_aligned(labels, rank) for rank in view.ranks], [labels] * 3)


@_rule("Concat")
def _concat(view: _View) -> Flow:
    return view.shared(view.all_but(view.axes), len(view.ranks))


@_rule(f"{REDUCTIONS} ArgMax ArgMin Squeeze")
def _reduction(view: _View) -> Flow:
    labels = view.all_but(view.axes, view.ranks[0])
    return Flow([labels], [labels if view.rank == len(labels) else [each for each in labels if each is not None]])


@_rule("Unsqueeze OneHot")
def _unsqueeze(view: _View) -> Flow:
    labels = view.all_but(view.axes)
    return Flow([[each for each in labels if each is not None]], [labels])


@_rule("Transpose")
def _transpose(view: _View) -> Flow:
    return Flow([range(view.rank)], [view.axes])


@_rule("Slice")
def _slice(view: _View) -> Flow:
    axes = zip(slice_steps(view.node, view.shapes), view.dims[0], view.result, strict=True)
    return view.shared(view.all_but([axis for axis, (step, a, b) in enumerate(axes) if step != (0, 1) or a != b]))


@_rule("Pad")
def _pad(view: _View) -> Flow:
    amounts = pad_amounts(view.node, view.shapes)
    return view.shared(view.all_but([axis for axis, amount in enumerate(amounts) if amount != (0, 0)]))


@_rule("Tile CenterCropPad")
def _where_unchanged(view: _View) -> Flow:
    return view.shared(view.all_but([axis for axis, dim in enumerate(view.result) if dim != view.dims[0][axis]]))


@_rule("Resize Upsample")
def _resize(view: _View) -> Flow:
    # Cropping, and this old mode, move the samples of an axis whose length stays.
    mode = view.node.attributes.get_string("coordinate_transformation_mode", "")
    return _OPAQUE if mode.startswith("tf_") else view.shared(view.all_but(view.axes))


@_rule("Trilu")
@_rule("Inverse", "com.microsoft")
def _trilu(view: _View) -> Flow:
    return view.shared(range(view.rank - 2))


@_rule("Gather")
def _gather(view: _View) -> Flow:
    (axis,), depth = view.axes, view.ranks[1]
    data = [*range(axis), None, *range(axis + depth, view.rank)]
    return Flow([data, range(axis, axis + depth)], [range(view.rank)])


@_rule("GatherElements")
def _gather_elements(view: _View) -> Flow:
    pairs = enumerate(zip(view.dims[0], view.result, strict=True))
    labels = view.all_but([axis for axis, (a, b) in pairs if a != b and axis not in view.axes])
    return Flow([[None if each in view.axes else each for each in labels], labels], [labels])


@_rule("GatherND")
def _gather_nd(view: _View) -> Flow:
    batch, lookups = view.flag("batch_dims"), view.ranks[1] - 1
    rest = range(lookups, view.rank)
    data = [*range(batch), *[None] * (view.ranks[0] - batch - len(rest)), *rest]
    return Flow([data, range(lookups)], [range(view.rank)])


@_rule("MatMul MatMulInteger QLinearMatMul")
@_rule("MatMulIntegerToFloat", "com.microsoft")
def _matmul(view: _View) -> Flow:
    right_at = 3 if view.node.op_type == "QLinearMatMul" else 1
    left_scales = {"MatMulInteger": [2], "QLinearMatMul": [1, 2, 6, 7], "MatMulIntegerToFloat": [2, 4]}.get(
        view.node.op_type
    )
    left_rank, right_rank = view.ranks[0], view.ranks[right_at]
    batch = range(max(left_rank, right_rank, 2) - 2)
    rows, columns = ["rows"] * (left_rank > 1), ["columns"] * (right_rank > 1)
    left = [*_aligned(batch, max(left_rank - 2, 0)), *rows]
    if left_scales is None:
        return Flow([left, [*_aligned(batch, max(right_rank - 2, 0)), None, *columns]], [[*batch, *rows, *columns]])
    one_scale = all(dim == 1 for index in left_scales if index < len(view.dims) for dim in view.dims[index])
    if not one_scale or right_rank > 2:
        return _OPAQUE
    inputs: list[Labels] = [left]
    if view.node.op_type == "MatMulIntegerToFloat":  # The right scale and the bias broadcast over the result.
        result = [*batch, *rows, *[None] * len(columns)]
        inputs += [_aligned(result, rank) if index in (3, 6) else () for index, rank in enumerate(view.ranks) if index]
    return Flow(inputs, [[*batch, *rows]])


@_rule("Gemm")
@_rule("FusedGemm", "com.microsoft")
def _gemm(view: _View) -> Flow:
    if view.rank != 2:
        return _OPAQUE
    left, right = [0, None][:: -1 if view.flag("transA") else 1], [None, 1][:: -1 if view.flag("transB") else 1]
    return Flow([left, right, *(_aligned([0, 1], rank) for rank in view.ranks[2:])], [[0, 1]])


@_rule("FusedMatMul", "com.microsoft")
def _fused_matmul(view: _View) -> Flow:
    if min(view.ranks) < 2 or view.flag("transBatchA") or view.flag("transBatchB"):
        return _OPAQUE
    batch = range(view.rank - 2)
    return Flow([_aligned(batch, rank - 2) for rank in view.ranks], [batch])


@_rule("Einsum")
def _einsum(view: _View) -> Flow:
    terms, output = einsum_terms(view.node.attributes["equation"].as_string(), view.ranks)
    kept = {label for label in output if all(term.count(label) < 2 for term in terms)}
    *inputs, result = ([label if label in kept else None for label in term] for term in (*terms, output))
    return Flow(inputs, [result])


@_rule("Conv ConvInteger QLinearConv ConvTranspose InstanceNormalization GroupNormalization LRN DepthToSpace")
@_rule("AveragePool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool SpaceToDepth STFT Col2Im ImageScaler Crop")
@_rule("QLinearGlobalAveragePool QLinearAveragePool QLinearConv NhwcMaxPool", "com.microsoft")
@_rule("FullyConnected RowwiseQuantizedFullyConnected AdaptiveAvgPool BatchedAdd BatchBoxCox BatchOneHot", "ai.foxfire")
def _images(view: _View) -> Flow:
    return view.shared([0]) if view.flag("axis", 1) == 1 else _OPAQUE


@_rule("MaxPool")
def _max_pool(view: _View) -> Flow:
    return Flow([[0]], [[0]])  # The indices count from the start of the batch.


@_rule("BatchNormalization")
def _batch_norm(view: _View) -> Flow:
    training = view.flag("training_mode") or len(view.node.outputs) > 1 or not view.flag("is_test", 1)
    return _OPAQUE if training else view.shared(view.all_but([1]))


@_rule("GridSample")
@_rule("BatchedPairwiseDotProduct DotProduct", "ai.foxfire")
def _all_batched(view: _View) -> Flow:
    return view.shared([0], len(view.ranks))


@_rule("FusedConv", "com.microsoft")
def _fused_conv(view: _View) -> Flow:
    return Flow([[0], (), (), [0]], [[0]])


@_rule("RNN GRU LSTM")
def _recurrent(view: _View) -> Flow:
    state: Labels = [0] if view.flag("layout") else [None, 0]
    return Flow([state, (), (), (), [0], state, state], [[0] if view.flag("layout") else [None, None, 0], state, state])


@_rule("Attention")
def _attention(view: _View) -> Flow:
    mask = [0] * (view.ranks[3:4] == [4])
    return Flow([[0], [0], [0], mask, [0], [0], [0]], [[0]] * 4)


@_rule("RotaryEmbedding")
def _rotary_embedding(view: _View) -> Flow:
    cache = [0] * (view.ranks[1] == 3)
    return Flow([[0], cache, cache, [0]], [[0]])


@_rule("BiasGelu FastGelu MatMulNBits", "com.microsoft")
@_rule("Scaler Imputer", "ai.onnx.ml")
def _along_last(view: _View) -> Flow:
    return view.shared(range(view.rank - 1))


@_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", "com.microsoft")
def _skip_layer_norm(view: _View) -> Flow:
    labels = view.all_but([view.rank - 1])
    return Flow([_aligned(labels, rank) for rank in view.ranks], [labels] * 4)


@_rule("EmbedLayerNormalization", "com.microsoft")
def _embed_layer_norm(view: _View) -> Flow:
    gamma, beta = (_aligned([0, None, None], rank) for rank in view.ranks[5:7])
    return Flow([[0], [0], (), (), (), gamma, beta, [0], [0] * (view.ranks[8:] == [2])], [[0]] * 3)


@_rule("Attention MultiHeadAttention", "com.microsoft")
def _padded_attention(view: _View) -> Flow:
    mask_at = 3 if view.node.op_type == "Attention" else 4
    if view.ranks[mask_at : mask_at + 1] == [1] and view.dims[mask_at] != view.result[:1]:  # Ends, and then starts.
        return _OPAQUE
    bias = [0] * (view.ranks[5:6] == [4])
    if view.node.op_type == "Attention":
        return Flow([[0], (), (), [0], [None, 0], bias], [[0], [None, 0]])
    return Flow([[0], [0], [0], (), [0], bias, [0], [0]], [[0]] * 4)


@_rule("CDist", "com.microsoft")
def _distances(view: _View) -> Flow:
    return Flow([[0], [1]], [[0, 1]])


@_rule("QLinearAdd QLinearMul", "com.microsoft")
def _quantized_binary(view: _View) -> Flow:
    labels = range(view.rank)
    return Flow([_aligned(labels, view.ranks[0]), (), (), _aligned(labels, view.ranks[3])], [labels])


@_rule("LinearClassifier LinearRegressor SVMClassifier SVMRegressor Normalizer", "ai.onnx.ml")
@_rule("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", "ai.onnx.ml")
@_rule("TfIdfVectorizer")
def _examples(view: _View) -> Flow:
    """An input of one axis is a single example."""
    return view.shared([0]) if view.ranks[0] == 2 else _OPAQUE


@_rule("FeatureVectorizer", "ai.onnx.ml")
def _feature_vectorizer(view: _View) -> Flow:
    return _all_batched(view) if min(view.ranks) == 2 else _OPAQUE


@_rule("OneHotEncoder", "ai.onnx.ml")
def _one_hot_encoder(view: _View) -> Flow:
    return view.shared(range(view.ranks[0]))


@_rule("ArrayFeatureExtractor", "ai.onnx.ml")
def _feature_extractor(view: _View) -> Flow:
    # The indices are flattened, which keeps an axis only if the others are 1.
    indices = ["picked" if dim == view.result[-1] != 1 else None for dim in view.dims[1]]
    return Flow([range(view.ranks[0] - 1), indices], [[*range(view.rank - 1), "picked"]])
