"""Nodes for every operator that has a rule for its axes. Most sizes are 3, so that a wrong axis would fit."""

import random
from typing import NamedTuple

import numpy as np
from onnx.defs import has

from foxfire.operators.elementwise.rules import broadcasting_axes
from foxfire.operators.kit.axes import every_axis
from foxfire.operators.record import all_operators
from tests.kernels import test_ml
from tests.kernels.random_nodes import FAMILIES
from tests.kernels.test_microsoft import MICROSOFT, ZERO, codes, int32, scale
from tests.passes import test_decompose
from tests.support import forests
from tests.support.oracle import integers, normal

ML, FOXFIRE = "ai.onnx.ml", "ai.foxfire"


class Case(NamedTuple):
    op_type: str
    inputs: list
    attributes: dict | None = None
    outputs: int = 1
    domain: str = ""
    opset: int | None = None


def each(op_types, *arguments, **options):
    return [Case(op_type, *arguments, **options) for op_type in op_types.split()]


def int64(*values):
    return np.array(values, np.int64)


ROW, MATRIX, CUBE, IMAGE = normal(3), normal(3, 3), normal(3, 3, 3), normal(3, 4, 4, 4)
OTHER, COLUMN, CODING = normal(3, 3, seed=1), normal(3, 1), [scale(0.05), ZERO]
SCALES, RANDOM = np.abs(ROW) / 9 + 0.1, np.random.default_rng(0)

_ELEMENTS = {
    "And Or Xor Not": CUBE > 0,
    "BitwiseAnd BitwiseOr BitwiseXor BitwiseNot BitShift Mod": integers(7, 3, 3, 3, dtype=np.uint8) + 1,
    "StringConcat RegexFullMatch": integers(20, 3, 3, 3).astype(str).astype(object),
    "Acosh": np.abs(CUBE) + 1,
    "IsNaN IsInf": np.choose(integers(3, 3, 3, 3), np.float32([0, np.nan, np.inf])),
    "Equal": integers(2, 3, 3, 3),
}
_ATTRIBUTES = {
    "BitShift": {"direction": "LEFT"},
    "BitCast": {"to": 6},
    "Cast": {"to": 11},
    "RegexFullMatch": {"pattern": "1."},
}


def _standard(chosen):
    return " ".join(each.op_type for each in all_operators() if not each.domain and has(each.op_type) and chosen(each))


UNARY = _standard(lambda each: each.batch_axes is every_axis and not each.inputs and each.op_type != "Clip")
BROADCASTING = _standard(lambda each: each.batch_axes is broadcasting_axes and each.op_type != "PRelu")
REDUCTIONS = _standard(lambda each: each.op_type.startswith("Reduce"))


def elementwise():
    for op_type in f"{UNARY} {BROADCASTING}".split():
        x = next((x for op_types, x in _ELEMENTS.items() if op_type in op_types.split()), CUBE)
        for other in [[x[::-1, :1]], [x[1]]] if op_type in BROADCASTING.split() else [[]]:
            inputs = [*[MATRIX > 0] * (op_type == "Where"), x, *other]
            yield Case(op_type, inputs, _ATTRIBUTES.get(op_type), opset=29)
    yield Case("Add", [CUBE, ROW], {"broadcast": 1, "axis": 1}, opset=6)
    yield from each("PRelu", [CUBE, ROW], opset=6) + each("PRelu", [CUBE, COLUMN])
    yield from each("MemcpyFromHost MemcpyToHost Affine Scale", [CUBE]) + each("Dropout", [CUBE], outputs=2)
    yield from each("ScaledTanh ParametricSoftplus", [CUBE], {"alpha": 0.5, "beta": 2.0})
    yield from each("CastLike", [CUBE, MATRIX.astype(np.float64)]) + each("Clip", [CUBE, scale(0), scale(1)])


def along_an_axis():
    for axis in 0, 1, -1:
        named = {"axis": axis}
        for opset in 11, 21:
            yield from each("Softmax LogSoftmax Hardmax LpNormalization", [CUBE], named, opset=opset)
        for keepdims in 0, 1:
            yield from each(REDUCTIONS, [np.abs(CUBE), int64(axis)], {"keepdims": keepdims})
            yield from each("ArgMax ArgMin", [CUBE], named | {"keepdims": keepdims})
        yield from each("CumSum CumProd", [CUBE, np.array(axis)], opset=26)
        yield Case("MeanVarianceNormalization", [CUBE], {"axes": [axis]})
        yield Case("Split", [CUBE, int64(1, 2)], named, 2)
        yield Case("TopK", [CUBE, int64(3)], named, 2)
        yield Case("Concat", [CUBE, -CUBE], named)
        yield Case("Unsqueeze", [CUBE, int64(axis)])
        yield Case("Squeeze", [np.expand_dims(CUBE, axis), int64(axis)])
        yield Case("OneHot", [integers(3, 3, 3), np.array(3), np.float32([0, 1])], named)
        yield Case("Gather", [CUBE, integers(3, 3, 3)], named)
        yield Case("GatherElements", [CUBE, integers(3, 3, 3, 2)], named)
        yield Case("QuantizeLinear", [CUBE, SCALES], named)
        yield Case("DequantizeLinear", [codes(3, 3, 3), SCALES, codes(3)], named)
        yield Case("DequantizeLinear", [codes(3, 3), np.take(OTHER, [0, 1], axis)], named | {"block_size": 2})
        yield Case("Slice", [CUBE, int64(2), int64(-9), int64(axis), int64(-1)])
        yield Case("Pad", [CUBE, int64(1, -1), None, int64(axis)], {"mode": "edge"})
        yield Case("CenterCropPad", [CUBE, int64(2)], {"axes": [axis]})
        for resized in [None, np.float32([2])], [None, np.float32([1.3])], [None, None, int64(5)]:
            yield Case("Resize", [CUBE, *resized], {"axes": [axis], "mode": "linear"})
        for gain in ROW, COLUMN:
            yield Case("LayerNormalization", [CUBE, gain, gain], named, 3)
            yield from each("RMSNormalization SimplifiedLayerNormalization", [CUBE, gain], named, opset=23)


def layout():
    yield Case("Expand", [COLUMN, int64(3, 1, 3)])
    yield Case("Transpose", [CUBE], {"perm": [1, 2, 0]})
    yield Case("Tile", [CUBE, int64(1, 2, 1)])
    yield Case("Upsample", [CUBE, np.float32([1, 1, 2])], opset=9)
    yield Case("Resize", [CUBE, np.float32([0.3, 0, 0, 1, 1, 1]), None, int64(3, 3, 3)], _CROPPING)
    yield Case("Trilu", [CUBE])
    yield Case("GatherND", [CUBE, integers(3, 3, 1)])
    yield Case("GatherND", [CUBE, integers(3, 3, 3, 1)], {"batch_dims": 1})


_CROPPING = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}


def products():
    for left, right in (CUBE, OTHER), (MATRIX, CUBE), (ROW, CUBE), (CUBE, ROW), (CUBE, -CUBE[::-1]):
        yield Case("MatMul", [left, right])
    for swap in 0, 1:
        yield Case("Gemm", [MATRIX, OTHER, COLUMN], {"transA": swap, "transB": 1 - swap})
        yield Case("FusedMatMul", [CUBE, CUBE[::-1]], {"transA": swap}, domain=MICROSOFT)
    a, b = codes(3, 3), codes(3, 3).T
    yield Case("MatMulInteger", [a, b, ZERO, codes(3)])
    yield Case("MatMulInteger", [a, b, codes(3)])
    for coding in [scale(0.5), ZERO], [SCALES * 4, codes(3)]:
        yield Case("QLinearMatMul", [a, *CODING, b, *CODING, *coding])
    for bias in ROW, MATRIX * 999:
        yield Case("MatMulIntegerToFloat", [a, b, scale(0.1), SCALES, ZERO, None, bias], domain=MICROSOFT)
    yield Case("Einsum", [CUBE, MATRIX], {"equation": "iij,kj->ikj"})
    for gain in ROW, MATRIX:
        yield Case("SkipLayerNormalization", [CUBE, MATRIX, gain, gain], domain=MICROSOFT)


def layers():
    channels, filters = normal(4), codes(4, 4, 2, 2)
    yield from each("AveragePool LpPool", [IMAGE], {"kernel_shape": [2, 2]})
    yield Case("MaxPool", [IMAGE], {"kernel_shape": [2, 2]}, 2)
    yield from each("GlobalAveragePool GlobalMaxPool GlobalLpPool ImageScaler", [IMAGE])
    yield from each("SpaceToDepth DepthToSpace", [IMAGE], {"blocksize": 2})
    yield from each("Conv ConvTranspose", [IMAGE, normal(4, 4, 2, 2)])
    yield Case("NhwcMaxPool", [codes(3, 4, 4, 4)], {"kernel_shape": [2, 2]}, domain=MICROSOFT)
    yield Case("ConvInteger", [codes(3, 4, 4, 4), filters])
    for domain in "", MICROSOFT:
        yield Case("QLinearConv", [codes(3, 4, 4, 4), *CODING, filters, *CODING, scale(1), ZERO], domain=domain)
    yield Case("FusedConv", [IMAGE, normal(4, 4, 1, 1), None, -IMAGE[::-1]], {"activation": "Relu"}, domain=MICROSOFT)
    yield Case("InstanceNormalization", [IMAGE, channels, channels])
    yield Case("GroupNormalization", [IMAGE, channels, channels], {"num_groups": 2})
    for training in 0, 1:
        yield Case("BatchNormalization", [CUBE, ROW, ROW, ROW, SCALES], {"training_mode": training}, 1 + 2 * training)
    yield Case("LRN", [IMAGE], {"size": 3, "alpha": 1.0})
    yield Case("Crop", [IMAGE], {"border": [1, 0, 0, 1]})
    yield Case("Col2Im", [normal(3, 4, 4), int64(3, 3), int64(2, 2)])
    yield Case("STFT", [normal(3, 8, 1), np.array(2), None, np.array(4)])
    yield Case("GridSample", [IMAGE, normal(3, 3, 3, 2)])
    for op_type, gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
        weights, states = normal(1, 3 * gates, 3), 1 + (op_type == "LSTM")
        for batch_first in 0, 1:
            initial = [np.expand_dims(OTHER, batch_first)] * states
            inputs = [CUBE, weights, -weights, None, int32(3, 1, 2), *initial]
            yield Case(op_type, inputs, {"hidden_size": 3, "layout": batch_first}, 1 + states)
    yield Case("Gelu", [CUBE], domain=MICROSOFT)
    yield Case("QLinearSigmoid", [codes(3, 3), *CODING, scale(1 / 256)], domain=MICROSOFT)
    tables = [integers(3, 3, 3, dtype=np.int32), None, MATRIX, OTHER, None]
    for gain in ROW, CUBE:
        yield Case("EmbedLayerNormalization", [*tables, gain, gain], outputs=2, domain=MICROSOFT)


def classical():
    for op_type, inputs, attributes in test_ml.NODES.values():
        yield Case(op_type, inputs, attributes, 1 + op_type.endswith("Classifier"), ML)
    yield Case("Binarizer", [MATRIX], domain=ML)
    yield Case("ArrayFeatureExtractor", [MATRIX, integers(3, 3, 1)], domain=ML)
    features = [forests.rows(RANDOM, 5)]
    voters = forests.labelled_trees(RANDOM, "class", 3) | {"classlabels_int64s": [0, 1, 2]}
    yield Case("TreeEnsembleClassifier", features, voters, 2, ML)
    yield Case("TreeEnsembleRegressor", features, forests.labelled_trees(RANDOM, "target", 1) | {"n_targets": 1}, 1, ML)
    yield Case("TreeEnsemble", features, forests.indexed_tree([0], [0], [~0], [~1], [1, 2]), 1, ML, 5)
    grams = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "mode": "TF", "ngram_counts": [0]}
    yield Case("TfIdfVectorizer", [integers(3, 3, 3)], grams | {"ngram_indexes": [0, 1, 2], "pool_int64s": [0, 1, 2]})


def extensions():
    signed = codes(3, 3, dtype=np.int8)
    nodes = [
        ("ReplaceNaN", [MATRIX], {}),
        ("Modulo", [integers(9, 3, 3)], {"divisor": 4}),
        ("Quantize", [MATRIX], {"scale": 0.1}),
        ("Dequantize", [signed], {"input_scale": 0.1}),
        ("RescaleQuantized", [signed], {"input_scale": 0.1, "scale": 0.2}),
        ("FullyConnected", [MATRIX, OTHER, ROW], {}),
        ("FullyConnected", [CUBE, OTHER, ROW], {"axis": 2}),
        (
            "RowwiseQuantizedFullyConnected",
            [signed, signed, SCALES, int32(0, 1, 2)],
            {"input_scale": 0.1, "out_scale": 9.0},
        ),
        ("AdaptiveAvgPool", [IMAGE], {"output_size": [2, 2]}),
        ("BatchedAdd", [CUBE, OTHER], {}),
        ("BatchBoxCox", [np.abs(MATRIX), SCALES, SCALES], {}),
        ("BatchOneHot", [integers(2, 3, 3), int32(1, 1, 1), int64(0, 1, 1)], {}),
        ("BatchedPairwiseDotProduct", [MATRIX, OTHER, MATRIX.T], {}),
        ("DotProduct", [MATRIX, OTHER], {}),
    ]
    return [Case(*node, domain=FOXFIRE) for node in nodes]


def fused():
    for domain, opset, op_type, inputs, attributes, outputs in test_decompose.CASES.values():
        yield Case(op_type, inputs, attributes, outputs, domain, opset)


def drawn():
    rng = random.Random(0)
    for node in (family(rng) for family in FAMILIES for _ in range(6)):
        yield Case(node.op_type, node.inputs, node.attributes, node.outputs, opset=node.opset)


GROUPS = [elementwise, along_an_axis, layout, products, layers, classical, extensions, fused, drawn]
