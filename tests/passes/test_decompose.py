"""A decomposed node against its own kernel, which tests/kernels holds against ONNX Runtime."""

import numpy as np
import pytest

from foxfire.analysis.shapes import analyze
from foxfire.graph.function import origins
from foxfire.graph.loader import load
from foxfire.graph.writer import to_proto
from foxfire.operators.record import PRIVATE
from foxfire.passes.decompose import decompose
from tests.kernels.test_microsoft import MICROSOFT, NODES, PROJECTION, ZERO, X, codes, int32, scale
from tests.shapes.random_models import interpret
from tests.shapes.soundness import disagreements
from tests.support.graphs import node_model
from tests.support.oracle import assert_same, integers, normal

KEPT = {"MatMulNBits", "GatherBlockQuantized", "QEmbedLayerNormalization"} | {
    *("Tokenizer", "MurmurHash3", "CDist", "MoE", "QMoE", "CausalConvWithState", "Inverse", "CropAndResize")
}
CODING, IMAGE, GAIN = [scale(0.05), ZERO], codes(2, 3, 4, 5), normal(32)
FUSED = NODES | {
    "BiasGelu": ("BiasGelu", [X, GAIN], {}, 1),
    "SkipLayerNormalization": ("SkipLayerNormalization", [X, X[0], GAIN, -GAIN, GAIN / 2], {}, 1),
    "SkipSimplifiedLayerNormalization": ("SkipSimplifiedLayerNormalization", [X, X * X, GAIN], {}, 1),
    "FusedGemm": ("FusedGemm", [X[0], X[1]], {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.2}, 1),
    "DynamicQuantizeMatMul": ("DynamicQuantizeMatMul", [X, codes(32, 5), normal(5), codes(5), normal(5)], {}, 1),
    "MatMulIntegerToFloat": ("MatMulIntegerToFloat", [codes(3, 4), codes(4, 5), scale(0.1), normal(5), ZERO], {}, 1),
    "QLinearAdd": ("QLinearAdd", [IMAGE, *CODING, codes(5), scale([0.02]), None, *CODING], {}, 1),
    "QLinearMul": ("QLinearMul", [IMAGE, *CODING, IMAGE, *CODING, scale(0.2)], {}, 1),
    "QLinearLeakyRelu": ("QLinearLeakyRelu", [IMAGE, *CODING, *CODING], {"alpha": 0.3}, 1),
    "QLinearSoftmax": ("QLinearSoftmax", [IMAGE, *CODING, scale(1 / 256)], {"opset": 13, "axis": 1}, 1),
    "QLinearConcat": ("QLinearConcat", [*CODING, IMAGE, scale(0.1), ZERO, IMAGE, *CODING], {"axis": 1}, 1),
    "QLinearGlobalAveragePool": ("QLinearGlobalAveragePool", [IMAGE, *CODING, *CODING], {"channels_last": 1}, 1),
    "QLinearAveragePool": ("QLinearAveragePool", [IMAGE, *CODING, *CODING], {"kernel_shape": [2, 2]}, 1),
}
Q, K, V, PAST = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6), [normal(2, 2, 2, 8), normal(2, 2, 2, 6)]
SEEN = np.array([[True, False, True, True, False], [False] * 5, [True] * 5])
STANDARD = {
    "grouped attention": ("Attention", [Q, K, V, normal(2, 4, 3, 5)], {"scale": 0.3, "softcap": 2.0}, 1),
    "a query that sees nothing": ("Attention", [Q[:, :2], K, V, SEEN], {}, 1),
    "a short mask and a past": ("Attention", [Q, K, V, SEEN[None, None], *PAST], {"is_causal": 1}, 3),
    "joined heads": ("Attention", [X, X[..., :16], X[..., 16:]], {"q_num_heads": 4, "kv_num_heads": 2}, 1),
    "rotation": ("RotaryEmbedding", [Q, normal(9, 4), normal(9, 4, seed=1), integers(9, 2, 3)], {}, 1),
    "interleaved rotation in part": (
        *("RotaryEmbedding", [X, normal(2, 3, 2), normal(2, 3, 2, seed=1)]),
        *({"interleaved": 1, "num_heads": 4, "rotary_embedding_dim": 4}, 1),
    ),
}
SIZES = dict(zip("bhqkdij", (2, 3, 4, 5, 6, 7, 2), strict=True))
EQUATIONS = "bhqd,bhkd->bhqk bqhd,hdi->bqi bqd,dhi->bhqi i,j->ji bi,bi->b i,ij ij->ji bij->j bqi,kij->kb"
for equation in EQUATIONS.split():
    operands = [normal(*map(SIZES.get, term)) for term in equation.partition("->")[0].split(",")]
    STANDARD[equation] = "Einsum", operands, {"equation": equation}, 1
CASES = {name: (MICROSOFT, 1, *case) for name, case in FUSED.items()} | {n: ("", 23, *c) for n, c in STANDARD.items()}


@pytest.mark.parametrize(("domain", "opset", "op_type", "inputs", "attributes", "outputs"), CASES.values(), ids=CASES)
def test_the_answer_stays_the_same(domain, opset, op_type, inputs, attributes, outputs):
    model, feed = node_model(op_type, inputs, attributes, domain=domain, opset=opset, outputs=outputs)
    function = load(model)
    assert not list(disagreements(function, analyze(function), feed, strict=True))
    before, basic = to_proto(function), decompose(function)
    assert to_proto(function) == before
    has_fixed_cache = op_type == "MultiHeadAttention" and len(inputs) > 8
    has_special_cache = attributes.keys() & {"kv_cache_bit_width", "sliding_window_cache"} or len(inputs) > 16
    has_no_keys = op_type == "GroupQueryAttention" and inputs[1] is not None and not inputs[1].size
    if op_type in KEPT or has_fixed_cache or has_special_cache or has_no_keys:
        assert basic is function
        return
    shapes = analyze(basic)
    assert all(node.domain in ("", PRIVATE) and origins(node) == ("node",) for node in basic.graph)
    assert op_type == "GroupQueryAttention" or all(map(shapes.has_rule, basic.graph))  # Its total length is an input.
    assert op_type not in [node.op_type for node in basic.graph]
    assert_same(interpret(basic, feed), interpret(function, feed))


def test_no_large_weight_is_read():
    model, _ = node_model("FusedMatMul", [X, normal(96, 32)], {"transB": 1}, domain=MICROSOFT, constants=[1])
    assert [node.op_type for node in decompose(load(model, weights=False)).graph] == ["MatMul"]


def test_a_negative_id_is_still_an_error():
    inputs = [int32([1, -1]), None, normal(6, 8), normal(5, 8), None, normal(8), normal(8)]
    model, feed = node_model("EmbedLayerNormalization", inputs, domain=MICROSOFT)
    basic = decompose(load(model))
    assert len(basic.graph) > 1
    assert interpret(basic, feed) is None


STAYING = {
    "half precision": ("BiasGelu", [X.astype(np.float16), GAIN.astype(np.float16)], {}),
    "shapes that do not fit": ("BiasGelu", [X, GAIN[:1]], {}),
    "an attribute that the kernel refuses": ("Attention", PROJECTION, {"num_heads": 2, "do_rotary": 1}),
    "an unknown attribute": ("QuickGelu", [X], {"beta": 1.0}),
}


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), STAYING.values(), ids=STAYING)
def test_a_doubtful_node_is_left_to_its_kernel(op_type, inputs, attributes):
    function = load(node_model(op_type, inputs, attributes, domain=MICROSOFT)[0])
    assert decompose(function) is function
