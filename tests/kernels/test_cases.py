"""Answers worked out by hand, for the corners where runtimes go wrong."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import foxfire
from foxfire import Status
from tests.support.graphs import node_model, parse_model, refused, run_model, run_node

NAN, INF, INT_MIN = np.nan, np.inf, -(2**31)
TEXTS = np.array(["abc\0def\0", "ž", ""], object)


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


def text(values):
    return np.array(values, object)


# Operator, opset, inputs, attributes, expected output.
CASES = {
    "Resize rounds a tie up": (
        *("Resize", 19, [f32(range(20)), None, None, i64([6])]),
        *({"nearest_mode": "round_prefer_ceil"}, f32([1, 5, 8, 11, 15, 18])),
    ),
    "Resize rounds a tie down": ("Resize", 19, [f32(range(20)), None, None, i64([6])], {}, f32([1, 4, 8, 11, 14, 18])),
    "Resize takes 0.7 of 10 as 7": ("Resize", 19, [f32([2] * 10), None, f32([0.7])], {}, f32([2] * 7)),
    "Resize rounds integers": ("Resize", 19, [i32([0, 3]), None, f32([2])], {"mode": "linear"}, i32([0, 1, 2, 3])),
    "Resize of opset 11 has empty inputs": (
        "Resize",
        11,
        [f32([1, 2]), f32([]), f32([]), i64([4])],
        {},
        f32([1, 1, 2, 2]),
    ),
    "Resize has tf_half_pixel_for_nn": (
        *("Resize", 11, [f32([0, 1, 2, 3]), f32([]), f32([0.5])]),
        *({"coordinate_transformation_mode": "tf_half_pixel_for_nn"}, f32([1, 3])),
    ),
    "Upsample of opset 1": (
        *("Upsample", 1, [f32([[[[0, 2]]]])]),
        *({"height_scale": 1.0, "width_scale": 2.0, "mode": "bilinear"}, f32([[[[0, 1, 2, 2]]]])),
    ),
    "AveragePool never counts what ceil_mode adds": (
        *("AveragePool", 19, [f32([[[1, 2, 3, 4]]])]),
        *({"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}, f32([[[2, 3.5]]])),
    ),
    "MatMul over nothing": ("MatMul", 13, [f32(np.ones((4, 0))), f32(np.ones((0, 4)))], {}, f32(np.zeros((4, 4)))),
    "Gather from the end": ("Gather", 13, [f32([1, 2, 3, 4, 5]), i64([-1, -3, 0])], {}, f32([5, 3, 1])),
    "Div truncates": ("Div", 14, [i32([8, -8, 7, -7]), i32([-3, 3, -2, 2])], {}, i32([-2, -2, -3, -3])),
    "Div wraps": ("Div", 14, [i32([INT_MIN]), i32([-1])], {}, i32([INT_MIN])),
    "Mod survives INT_MIN": ("Mod", 13, [i32([INT_MIN, -7]), i32([-1, 3])], {}, i32([0, 2])),
    "Relu keeps NaN": ("Relu", 14, [f32([NAN, 20, -1] * 11)], {}, f32([NAN, 20, 0] * 11)),
    "Clip keeps NaN": ("Clip", 13, [f32([NAN, 20, -1]), f32(0), f32(6)], {}, f32([NAN, 6, 0])),
    "Clip with crossed bounds": ("Clip", 13, [f32([-5, 5]), f32(2), f32(1)], {}, f32([1, 1])),
    "Max keeps NaN": ("Max", 13, [f32([NAN, 1]), f32([1, NAN])], {}, f32([NAN, NAN])),
    "ReduceMax keeps NaN": ("ReduceMax", 18, [f32([1, NAN, 2])], {}, f32([NAN])),
    "ReduceMax of nothing": ("ReduceMax", 18, [f32([])], {}, f32([-INF])),
    "ReduceSum of float16 rounds once": ("ReduceSum", 13, [np.ones(4096, np.float16)], {}, np.float16([4096])),
    "Softmax of opset 11 flattens": ("Softmax", 11, [f32(np.zeros((1, 2, 2)))], {}, f32(np.full((1, 2, 2), 0.25))),
    "Softmax of opset 13 does not": ("Softmax", 13, [f32(np.zeros((1, 2, 2)))], {}, f32(np.full((1, 2, 2), 0.5))),
    "Softmax of large logits": ("Softmax", 13, [f32([1e4, 1e4, -INF])], {}, f32([0.5, 0.5, 0])),
    "LogSoftmax near zero": ("LogSoftmax", 13, [f32([0, -20])], {}, f32([-np.exp(-20), -20])),
    "LogSoftmax of equals": ("LogSoftmax", 13, [f32([3, 3])], {}, f32([-np.log(2)] * 2)),
    "Erf saturates": ("Erf", 13, [f32([-INF, -1e30, 6, 0, NAN])], {}, f32([-1, -1, 1, 0, NAN])),
    "Gelu of a scalar": ("Gelu", 20, [f32(1)], {}, f32(0.84134475)),
    "Identity keeps every byte": ("Identity", 19, [TEXTS], {}, TEXTS),
    "Gather of one string": ("Gather", 13, [TEXTS, i64(0)], {}, text("abc\0def\0")),
    "Equal sees a last zero byte": ("Equal", 19, [text(["a\0", "a"]), text("a")], {}, np.array([False, True])),
    "Pad of strings": ("Pad", 13, [text(["a"]), i64([1, 0])], {}, text(["", "a"])),
    "Pad keeps a last zero byte": ("Pad", 13, [text(["a"]), i64([1, 0]), text("b\0")], {}, text(["b\0", "a"])),
    "Pad reflects repeatedly": (
        "Pad",
        13,
        [f32([1, 2, 3]), i64([5, 0])],
        {"mode": "reflect"},
        f32([2, 1, 2, 3, 2, 1, 2, 3]),
    ),
    "Pad crops more than there is": ("Pad", 13, [f32([1, 2]), i64([-3, 2])], {}, f32([0])),
    "Pad of opset 1": ("Pad", 1, [f32([1])], {"paddings": [0, 1], "value": 5.0}, f32([1, 5])),
    "Mul by a scalar": ("Mul", 14, [f32([1, 2]), f32(3)], {}, f32([3, 6])),
    "Add of opset 6 broadcasts from an axis": (
        *("Add", 6, [f32(np.zeros((2, 2))), f32([1, 2])]),
        *({"broadcast": 1, "axis": 0}, f32([[1, 1], [2, 2]])),
    ),
    "PRelu of opset 6 has a slope for each channel": (
        "PRelu",
        6,
        [-f32(np.ones((1, 2, 2))), f32([1, 2])],
        {},
        -f32([[[1, 1], [2, 2]]]),
    ),
    "Cast of opset 1 names its type": ("Cast", 1, [f32([1.5])], {"to": "INT32"}, i32([1])),
    "Cast parses large integers exactly": ("Cast", 13, [text(["9007199254740993"])], {"to": 7}, i64([2**53 + 1])),
    "Cast wraps to four bits": ("Cast", 21, [i32([9, -9])], {"to": 22}, np.array([-7, 7], ml_dtypes.int4)),
    "Reshape of opset 1": ("Reshape", 1, [f32([1, 2])], {"shape": [2, 1]}, f32([[1], [2]])),
    "Tile of opset 1": ("Tile", 1, [f32([[1], [2]]), f32(2), f32(1)], {}, f32([[1, 1], [2, 2]])),
    "TopK of opset 1": ("TopK", 1, [f32([1, 3, 2])], {"k": 2}, f32([3, 2])),
    "TopK puts NaN first": ("TopK", 11, [f32([1, NAN, 2, *[0] * 20]), i64([2])], {}, f32([NAN, 2])),
    "OneHot of opset 9 has no negative index": ("OneHot", 9, [i64([-1]), i64(2), f32([0, 1])], {}, f32([[0, 0]])),
    "GroupNormalization of opset 18 scales by group": (
        *("GroupNormalization", 18, [f32([[[1], [3]]]), f32([2]), f32([10])]),
        *({"num_groups": 1, "epsilon": 0.0}, f32([[[8], [12]]])),
    ),
    "Pow of integers is exact": ("Pow", 15, [i64([3, 2, -1]), i64([39, -1, -3])], {}, i64([3**39, 0, -1])),
    "MatMulInteger is exact beyond float32": (
        *("MatMulInteger", 10, [np.full((1, 1001), 255, np.uint8), np.full((1001, 1), 127, np.int8)]),
        *({}, i32([[1001 * 255 * 127]])),
    ),
}


@pytest.mark.parametrize(("op_type", "opset", "inputs", "attributes", "expected"), CASES.values(), ids=CASES)
def test_one_node(backend, op_type, opset, inputs, attributes, expected):
    (got,) = run_node(op_type, inputs, attributes, opset=opset, backend=backend, outputs=1 + (op_type == "TopK"))[:1]
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=1e-6, strict=True)
    else:
        assert (got.dtype, got.tolist()) == (expected.dtype, expected.tolist())


def test_padding_before_a_pool_counts_in_the_average(backend):
    model = parse_model(
        "g (float[1,1,2,2] x) => (y) { p = Pad(x, pads) y = AveragePool<kernel_shape=[2,2]>(p) }",
        pads=i64([0, 0, 0, 0, 0, 0, 1, 1]),
    )
    (y,) = run_model(model, {"x": np.ones((1, 1, 2, 2), np.float32)}, backend)
    assert y.tolist() == [[[[1, 0.5], [0.5, 0.25]]]]


def test_two_normalised_convolutions_share_a_weight(backend):
    graph = """g (float[1,1,1,1] x) => (y, z) {
        a = Conv(x, w)  y = BatchNormalization<epsilon=0.0>(a, three, one, zero, one)
        b = Conv(x, w)  z = BatchNormalization<epsilon=0.0>(b, five, one, zero, one)
    }"""
    model = parse_model(graph, w=f32([[[[2]]]]), zero=f32([0]), one=f32([1]), three=f32([3]), five=f32([5]))
    assert [each.item() for each in run_model(model, {"x": f32([[[[1]]]])}, backend)] == [7, 11]


def test_a_value_before_an_activation_is_also_an_output(backend):
    model = parse_model("g (float[1,1,1,2] x) => (c, y) { c = Conv(x, w) y = Relu(c) }", w=f32([[[[2]]]]))
    assert [each.ravel().tolist() for each in run_model(model, {"x": f32([[[[-1, 1]]]])}, backend)] == [[-2, 2], [0, 2]]


def test_an_empty_product_after_a_full_one_is_zero(backend):
    model = parse_model("g (float[4,K] a, float[K,4] b) => (y) { p = MatMul(a, b) y = Transpose(p) }")
    with foxfire.Session(model, backend) as session:
        for depth in (3, 0):
            (y,) = session.run(None, {"a": np.ones((4, depth), np.float32), "b": np.ones((depth, 4), np.float32)})
            assert y.tolist() == [[depth] * 4] * 4


def test_results_do_not_change_later(backend):
    model = parse_model(
        "g (float[2] x) => (y, z, same) { y = Neg(x) z = Reshape(y, s) same = Identity(x) }", s=i64([2])
    )
    x, kept = f32([0, 0]), []
    with foxfire.Session(model, backend) as session:
        for value in range(4):
            x[:] = value
            kept.append(session.run(None, {"x": x}))
    kept[0][0][:] = 9
    assert [[each[0] for each in run] for run in kept] == [[9, 0, 0], [-1, -1, 1], [-2, -2, 2], [-3, -3, 3]]


@pytest.mark.parametrize(("op_type", "good", "bad", "word"), [("Gather", 4, 5, "5"), ("Div", 1, 0, "zero")])
def test_a_session_survives_a_bad_value(backend, op_type, good, bad, word):
    model, feed = node_model(op_type, [i64([1, 2, 3, 4, 5]), i64([bad])])
    with foxfire.Session(model, backend) as session:
        with refused(Status.INVALID_VALUE, "'node'", word):
            session.run(None, feed)
        assert session.run(None, feed | {"in1": i64([good])})[0][-1] == 5


def test_erf_is_within_a_few_units_of_the_last_place(backend):
    x = np.concatenate([np.linspace(-6, 6, 100_001), np.logspace(-30, 0, 1000)]).astype(np.float32)
    np.testing.assert_allclose(run_node("Erf", [x], backend=backend)[0], scipy.special.erf(x.astype(float)), rtol=5e-7)
