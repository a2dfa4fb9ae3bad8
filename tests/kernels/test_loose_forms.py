"""Files that exporters write and ONNX Runtime runs, although the standard refuses them or makes them useless."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from foxfire import Status
from foxfire.graph.loader import load
from foxfire.graph.weights import split_weights
from tests.support.graphs import make_model, node_model, parse_model, refused, run_model, run_node
from tests.support.oracle import assert_node_matches, assert_same, integers, normal


def f32(values):
    return np.array(values, np.float32)


def empty(*shape):
    return np.zeros(shape, np.float32)


ROW, SQUARE = f32([[[1, 5, 3]]]), f32([[1, 2], [3, 4]])
VAST = {"kernel_shape": [10**12], "strides": [10**12]}
# The operator, its inputs and attributes, and its outputs.
NODES = {
    "Concat skips what is empty": ("Concat", [empty(0, 0), SQUARE, empty(7, 0)], {"axis": 1}, SQUARE),
    "Concat of nothing": ("Concat", [empty(0, 3), empty(0, 2)], {"axis": 0}, empty(0, 3)),
    "Reshape to no boxes": ("Reshape", [empty(0, 4), np.array([1, 0, 4])], {}, empty(1, 0, 4)),
    "Reshape with a zero beyond the rank": ("Reshape", [empty(0), np.array([2, 0])], {}, empty(2, 0)),
    "Reshape of an empty batch": ("Reshape", [empty(0, 6), np.array([0, 2, -1])], {"allowzero": 1}, empty(0, 2, 3)),
    "the sum of a scalar": ("ReduceSum", [f32(2), np.array([-1])], {}, f32(2)),
    "AveragePool in a vast window": ("AveragePool", [ROW], VAST, f32([[[3]]])),
    "LpPool in a vast window": ("LpPool", [ROW], VAST | {"p": 1, "ceil_mode": 1}, f32([[[9]]])),
    "MaxPool in a vast window": ("MaxPool", [ROW], VAST, f32([[[5]]]), np.array([[[1]]])),
    "stash_type 0": (
        *("LayerNormalization", [SQUARE, f32([1, 2])], {"stash_type": 0, "epsilon": 0.0}),
        f32([[-1, 2], [-1, 2]]),
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", NODES)
def test_nodes(backend, name, dynamic):
    op_type, inputs, attributes, *expected = NODES[name]
    options = {"outputs": len(expected), "dynamic": dynamic, "constants": () if op_type == "Concat" else (1,)}
    assert_same(run_node(op_type, inputs, attributes, backend=backend, **options), expected)


@pytest.mark.parametrize(("opset", "mean"), [(17, 2.25), (19, 3)])
def test_what_counts_as_padding_in_a_window_that_is_too_long(backend, opset, mean):
    attributes = {"kernel_shape": [4], "strides": [4], "count_include_pad": 1}
    assert_same(run_node("AveragePool", [ROW], attributes, opset=opset, backend=backend), [f32([[[mean]]])])


def test_concat_refuses_to_lose_columns(backend):
    with refused(Status.MISMATCHING_SHAPE, "Concat"):
        run_node("Concat", [empty(0, 4), SQUARE], {"axis": 1}, backend=backend, dynamic=True)


@pytest.mark.parametrize(
    ("op_type", "outputs", "more"),
    [("MaxPool", 2, {}), ("MaxPool", 2, {"storage_order": 1}), ("AveragePool", 1, {}), ("LpPool", 1, {})],
)
def test_windows_that_are_mostly_padding(op_type, outputs, more):
    attributes = {"kernel_shape": [20, 30], "pads": [15, 17, 16, 20], "strides": [3, 2]} | more
    x = integers(5, 2, 2, 3, 4, dtype=np.float32)  # Many windows have their maximum twice.
    assert_node_matches(op_type, [x], attributes, outputs=outputs)


IMAGE, SLOPES = normal(2, 2, 4, 5), {"alpha": 0.5, "beta": 3.0}
RETIRED = {
    "Affine": SLOPES,
    "Crop": {"border": [1, 2, 0, 1]},
    "ImageScaler": {"scale": 0.5, "bias": [1.0, -2.0]},
    "MeanVarianceNormalization": {"across_channels": 1},
    "ParametricSoftplus": SLOPES,
    "Scale": {"scale": 3.0},
    "ScaledTanh": SLOPES,
}


@pytest.mark.parametrize("op_type", RETIRED)
def test_retired_operators(backend, op_type):
    assert_node_matches(op_type, [IMAGE], RETIRED[op_type], opset=8, backend=backend, dynamic=True)


def loop(body, *, counter="int64", condition="go"):
    return parse_model(f"""g (float[3] x, int64 trips) => (y) <bool go = {{1}}, int64 two = {{2}}> {{
        y = Loop(trips, {condition}) <body = b ({counter} i, bool c) => (again, row) {{ {body} }}> }}""")


LOOPS = {
    "a break": (loop("again = Less(i, two) row = Neg(i)", condition='""'), 9, np.array([0, -1, -2])),
    "no iteration": (loop("again = Identity(c) row = Cast<to = 7>(x)"), 0, np.zeros((0, 3), np.int64)),
    "a counter of rank 1": (loop("again = Identity(c) row = Shape(i)", counter="int64[1]"), 2, np.array([[1], [1]])),
}


@pytest.mark.parametrize(("model", "trips", "expected"), LOOPS.values(), ids=LOOPS)
def test_loops(backend, model, trips, expected):
    assert_same(run_model(model, {"x": f32([1, 2, 3]), "trips": np.array(trips)}, backend), [expected])


def test_a_scan_of_nothing_keeps_its_shape(backend):
    model = parse_model("""g (float[N, 3] x) => (y) {
        y = Scan<num_scan_inputs = 1, scan_output_axes = [1], body = b (a) => (c) { c = Neg(a) }>(x) }""")
    assert_same(run_model(model, {"x": empty(0, 3)}, backend), [empty(3, 0)])


@pytest.mark.parametrize("node", ["com.microsoft.Inverse", "ai.onnx.ml.Binarizer"])
def test_a_known_domain_needs_no_import(node):
    (y,) = run_model(parse_model(f"g (float[2, 2] x) => (y) {{ y = {node}(x) }}"), {"x": np.eye(2, dtype="f")})
    assert_same(y, np.eye(2, dtype="f"))


@pytest.mark.parametrize("size", [2, 2000])
def test_an_initializer_may_be_repeated_but_not_contradicted(size):
    weight = np.arange(size, dtype=np.float32)
    model = parse_model("g (float x) => (y) { y = Add(x, w) }", w=weight)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    assert_same(run_model(model.SerializeToString(), {"x": f32(1)}), [weight + 1])
    assert list(split_weights(model)[1]) == ["w"] * (size > 1024)
    model.graph.initializer.append(numpy_helper.from_array(weight + 1, "w"))
    with refused(Status.INVALID_MODEL, "'w' is defined twice, with different data"):
        load(model.SerializeToString())


@pytest.mark.parametrize(("small", "defaults"), [(1, 1), (16, 16), (17, 0)])
def test_a_few_small_initializers_stay_defaults_beside_a_large_one(small, defaults):
    weights = {"large": empty(2000)} | {f"k{index}": f32(1) for index in range(small)}
    model = make_model([helper.make_node("Sum", list(weights), ["y"])], weights, ["y"], weights)
    assert len(load(model).defaults) == defaults
    assert run_model(model, {"k0": f32(5)} if defaults else {})[0][0] == small + (4 if defaults else 0)


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_regressor_of_float64_data_may_give_float64(backend, goes_on):
    x = np.array([[1.0, 2.0]])
    model, feed = node_model("LinearRegressor", [x], {"coefficients": [3.0, 4.0]}, domain="ai.onnx.ml")
    if goes_on:
        model.graph.node[0].output[0] = "score"
        model.graph.node.append(helper.make_node("Mul", ["score", "in0"], ["out0"]))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    assert_same(run_model(model, feed, backend), [11 * x if goes_on else np.array([[11.0]])])
