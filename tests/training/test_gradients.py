import numpy as np
import pytest
from onnx import helper

import foxfire
from foxfire import Status
from foxfire.operators.record import all_operators
from tests.support.graphs import make_model, parse_model, refused, run_model

TRAINING = "ai.onnx.preview.training"
OURS = {"domain": "ai.foxfire"}
IMAGE = (2, 4, 6, 5)


class Positive(tuple):
    """The shape of an input that must stay above zero."""


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


SEGMENTS = [ints(4, 0, 4, 2, 1, 99), ints(2, 0, 3, dtype=np.int32)]
STATISTICS = [(4,), (4,), (4,), Positive((4,))]
POOL = {"kernel_shape": [3, 2], "strides": [2, 3]}

# The operator, its inputs (a shape is differentiated, an array is not) and its attributes.
CASES = [
    *((name, [(3, 4)], {}) for name in ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Identity", "Neg", "Relu")),
    *((name, [(3, 4)], {}) for name in ("Round", "Sigmoid", "Sign", "Sin", "Tanh", "Flatten", "Transpose")),
    *((name, [Positive((3, 4))], {}) for name in ("Log", "Reciprocal", "Sqrt")),
    *((name, [(2, 1, 4), (3, 1)], {}) for name in ("Add", "Max", "Min", "Mul", "Sub")),
    ("Add", [(), (2, 3)], {}),
    ("Sum", [(2, 3), (3,), (2, 3)], {}),
    ("Div", [(3, 1), Positive((2, 3, 4))], {}),
    ("Pow", [Positive((2, 3)), (3,)], {}),
    ("Pow", [(2, 3), ints(3)], {}),
    ("Clip", [(4, 5), (), np.array(9.0)], {}),
    ("Clip", [(4, 5), None, ()], {}),
    ("Where", [np.array([True, False, True]), (2, 3), (2, 1)], {}),
    ("Cast", [(3,)], {"to": 1}),
    ("CastLike", [(3,), np.zeros(1, np.float32)], {}),
    ("Expand", [(3, 1), ints(2, 3, 4)], {}),
    ("ReduceSum", [(2, 3, 4), ints(1)], {"keepdims": 0}),
    ("ReduceSum", [(2, 3, 4)], {"axes": [0], "opset": 11}),
    ("ReduceMean", [(2, 3, 4), ints(-1, 0)], {"keepdims": 0}),
    ("ReduceMean", [(2, 3)], {}),
    ("Softmax", [(2, 3, 4)], {"axis": 1}),
    ("Softmax", [(2, 3, 4)], {"opset": 11}),
    ("LogSoftmax", [(2, 3, 4)], {}),
    *(("MatMul", [a, b], {}) for a, b in [((2, 3), (3, 4)), ((2, 5, 3), (3, 4)), ((2, 1, 2, 3), (3, 3, 4))]),
    *(("MatMul", [a, b], {}) for a, b in [((3,), (2, 3, 4)), ((2, 4, 3), (3,)), ((3,), (3,)), ((2, 3), (2, 3, 4))]),
    ("Gemm", [(2, 3), (3, 4), (4,)], {"alpha": 0.5, "beta": 2.0}),
    ("Gemm", [(3, 2), (3, 4), (2, 1)], {"transA": 1}),
    ("Gemm", [(2, 3), (4, 3)], {"transB": 1}),
    ("Gemm", [(3, 2), (4, 3), ()], {"transA": 1, "transB": 1}),
    ("Reshape", [(2, 6), ints(3, -1)], {}),
    ("Squeeze", [(2, 1, 3)], {}),
    ("Unsqueeze", [(2, 3), ints(1)], {}),
    ("Transpose", [(2, 3, 4)], {"perm": [1, 2, 0]}),
    ("Concat", [(2, 3), (2, 1), (2, 2)], {"axis": -1}),
    ("Split", [(2, 5), ints(2, 3)], {"axis": 1, "outputs": 2}),
    ("Slice", [(4, 6), ints(-1, 1), ints(0, 99), ints(1, 0), ints(-2, 1)], {}),
    ("Slice", [(4, 6)], {"starts": [1], "ends": [3], "opset": 9}),
    ("Tile", [(2, 3), ints(2, 3)], {}),
    ("Gather", [(3, 4, 2), np.array([[0, -1], [3, 1]])], {"axis": 1}),
    ("GatherElements", [(2, 3), np.array([[0, 0], [2, 1]])], {"axis": 1}),
    ("GatherND", [(2, 3, 2), np.array([[0, 1], [0, 1], [1, 2]])], {}),
    ("DepthToSpace", [(1, 4, 2, 2)], {"blocksize": 2}),
    ("SpaceToDepth", [(1, 1, 4, 2)], {"blocksize": 2}),
    ("Conv", [IMAGE, (3, 4, 3, 2), (3,)], {"strides": [2, 2], "pads": [2, 0, 1, 3]}),
    ("Conv", [IMAGE, (6, 2, 2, 2)], {"group": 2, "dilations": [2, 3], "strides": [3, 1]}),
    ("Conv", [IMAGE, (4, 1, 3, 2)], {"group": 4, "auto_pad": "SAME_UPPER", "strides": [2, 1]}),
    ("Conv", [(2, 2, 7), (3, 2, 4), (3,)], {"auto_pad": "SAME_LOWER"}),
    ("Conv", [(1, 2, 3, 4, 3), (2, 2, 2, 2, 2)], {"pads": [1, 0, 0, 0, 1, 0]}),
    ("MaxPool", [IMAGE], {**POOL, "pads": [1, 0, 2, 1], "storage_order": 1}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "opset": 7}),
    ("AveragePool", [IMAGE], {**POOL, "pads": [1, 0, 2, 1], "count_include_pad": 1}),
    ("AveragePool", [IMAGE], {**POOL, "pads": [1, 1, 0, 0], "ceil_mode": 1}),
    ("AveragePool", [IMAGE], {"kernel_shape": [2, 2], "dilations": [2, 1], "auto_pad": "SAME_UPPER"}),
    ("AveragePool", [(1, 2, 3, 4, 5)], {"kernel_shape": [2, 2, 2], "strides": [1, 2, 2]}),
    ("GlobalAveragePool", [IMAGE], {}),
    ("LRN", [IMAGE], {"size": 3, "alpha": 2.0, "beta": 0.5, "bias": 1.5}),
    ("LRN", [IMAGE], {"size": 4, "alpha": 1.0}),
    ("BatchNormalization", [IMAGE, *STATISTICS], {}),
    ("BatchNormalization", [(3, 4), *STATISTICS], {"training_mode": 1, "outputs": 3}),
    ("LayerNormalization", [(2, 3, 4), (4,), (4,)], {"stash_type": 11}),
    ("Gelu", [(3, 4)], {}),
    ("LeakyRelu", [(3, 4)], {"alpha": 0.25}),
    ("SoftmaxCrossEntropyLoss", [(3, 4), ints(1, 0, 3)], {}),
    ("FullyConnected", [(2, 3, 2), (6, 4), (4,)], OURS),
    ("BatchMatMul", [(2, 3, 4), (2, 4, 2)], OURS),
    ("BatchedAdd", [(2, 3), (3,)], OURS),
    ("BatchedPairwiseDotProduct", [(2, 3)] * 5, OURS),
    ("CrossEntropyLoss", [Positive((3, 4)), ints(1, 0, 3)], OURS),
    ("AdaptiveAvgPool", [(2, 7, 5, 2)], {**OURS, "output_size": [3, 2]}),
    ("SparseLengthsSum", [(5, 2, 2), *SEGMENTS], OURS),
    ("SparseLengthsWeightedSum", [(5, 3), (6,), *SEGMENTS], OURS),
]


def example(shape, random):
    return random.uniform(0.5, 2, shape) if isinstance(shape, Positive) else random.standard_normal(shape)


def differentiated(op_type, inputs, attributes, dynamic):
    """A model that gives the operator's first output times `probe`, and the gradients of the sum of that."""
    random, attributes = np.random.default_rng(0), dict(attributes)
    opset, outputs = attributes.pop("opset", 21), ["y", *(f"y{i}" for i in range(1, attributes.pop("outputs", 1)))]
    names = ["" if each is None else f"x{index}" for index, each in enumerate(inputs)]
    given = dict(zip(names, inputs, strict=True))
    feed = {name: example(each, random) for name, each in given.items() if isinstance(each, tuple)}
    fixed = {name: each for name, each in given.items() if isinstance(each, np.ndarray)}
    forward = helper.make_node(op_type, names, outputs, **attributes)
    (y,) = run_model(make_model([forward], feed, ["y"], fixed, opset=opset), feed)
    fixed["probe"] = random.standard_normal(y.shape).astype(y.dtype)
    results = [f"d{name}" for name in feed]
    nodes = [
        forward,
        helper.make_node("Mul", ["y", "probe"], ["probed"]),
        helper.make_node("Gradient", list(feed), results, domain=TRAINING, xs=list(feed), y="probed"),
    ]
    return make_model(nodes, feed, ["probed", *results], fixed, opset=opset, dynamic=dynamic), feed


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_a_gradient_matches_finite_differences(op_type, inputs, attributes, dynamic):
    model, feed = differentiated(op_type, inputs, attributes, dynamic)
    session, random = foxfire.Session(model, "interpreter"), np.random.default_rng(1)
    probed, *gradients = session.run(None, feed)
    step, tolerance = (1e-6, 1e-6) if probed.dtype == np.float64 else (1e-2, 1e-3)
    for (name, x), gradient in zip(feed.items(), gradients, strict=True):
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        # The slope along a random direction depends on every element of the gradient.
        for direction in random.standard_normal((3, *x.shape)):
            high, low = (session.run(["probed"], feed | {name: x + h * direction})[0].sum() for h in (step, -step))
            assert (gradient * direction).sum() == pytest.approx((high - low) / (2 * step), tolerance, tolerance)


def test_every_rule_has_a_case():
    assert {each.op_type for each in all_operators() if each.gradient or each.definition} <= {case[0] for case in CASES}


def gradient_model(body, outputs="float[2] g", functions=""):
    model = parse_model(
        f"g (float[2] a, float[2] b) => ({outputs}) {{ {body} }}{functions}".replace("@G", f"{TRAINING}.Gradient")
    )
    model.opset_import.add(domain=TRAINING, version=1)
    return model


FEED = {"a": np.array([1, 2], np.float32), "b": np.array([3, 5], np.float32)}
MEANINGS = {
    "a value with two readers": ('s = Mul(a, a) y = Add(s, a) g = @G<xs=["a"], y="y">(a)', [3, 5]),
    "other inputs than the names": ('y = Mul(a, a) g = @G<xs=["a"], y="y">(b)', [6, 10]),
    "zs are held still": ('y = Mul(a, b) g = @G<xs=["a"], zs=["b"], y="y">(a, a)', [1, 2]),
    "an x inside the graph": ('h = Neg(a) y = Mul(h, h) g = @G<xs=["h"], y="y">(b)', [6, 10]),
    "a y that comes later": ('g = @G<xs=["a"], zs=["b"], y="y">(a, b) y = Mul(a, b)', [3, 5]),
    "an x that y ignores": ('y = Neg(b) g = @G<xs=["a"], zs=["b"], y="y">(a, b)', [0, 0]),
    "a skipped output": ('y = Mul(a, b) "", g = @G<xs=["a", "b"], y="y">(a, b)', [1, 2]),
    "a constant": (
        's = Shape(a) c = ConstantOfShape<value=float[1] {4}>(s) y = Mul(a, c) g = @G<xs=["a"], y="y">(a)',
        [4, 4],
    ),
    "the second order": (
        's = Mul(a, a) y = Mul(s, a) d = @G<xs=["a"], y="y">(a) g = @G<xs=["a"], y="d">(a)',
        [6, 12],
    ),
}


@pytest.mark.parametrize(("body", "expected"), MEANINGS.values(), ids=MEANINGS)
def test_what_gradient_means(backend, body, expected):
    np.testing.assert_array_equal(run_model(gradient_model(body), FEED, backend)[0], expected)


def test_a_gradient_passes_through_a_function():
    square = '<domain: "test", opset_import: ["": 21]> Square(x) => (y) { y = Mul(x, x) }'
    model = gradient_model('y = test.Square(a) g = @G<xs=["a"], y="y">(a)', functions=square)
    np.testing.assert_array_equal(run_model(model, FEED)[0], [2, 4])


REFUSALS = {
    "no derivative": ('[tan] y = Tan(a) g = @G<xs=["a"], y="y">(a)', Status.UNSUPPORTED_OPERATOR, "'tan' (Tan)"),
    "an unknown name": ('g = @G<xs=["a"], y="z">(a)', Status.INVALID_MODEL, "no value named 'z'"),
    "too few inputs": ('y = Neg(a) g = @G<xs=["a", "b"], y="y">(a)', Status.INVALID_MODEL, "an input for each"),
    "its own output": ('g = @G<xs=["a"], y="g">(a)', Status.INVALID_MODEL, "does not precede"),
    "an integer y": ('y = Shape(a) g = @G<xs=["a"], y="y">(a)', Status.UNSUPPORTED_DATATYPE, "floating-point"),
}


@pytest.mark.parametrize(("body", "status", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_a_gradient_that_cannot_be_made_is_refused(body, status, cause):
    with refused(status, "(Gradient)", cause):
        foxfire.Session(gradient_model(body), "interpreter")
