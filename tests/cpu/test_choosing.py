"""Operators that rank, scan, scatter and sample, against the interpreter."""

import numpy as np
import pytest

from foxfire import Status
from tests.support.cpu import Compiled, normal, spoiled
from tests.support.graphs import node_model, parse_model, refused

SHAPES = [(2, 37, 3), (1, 5, 70), (0, 6, 4), (3, 131, 1)]


def with_ties(rng, dtype, *shape):
    """Few distinct numbers, both zeros and the type's extremes among them."""
    if np.dtype(dtype).kind != "f":
        return rng.choice(np.array([np.iinfo(dtype).min, 0, 1, 2, np.iinfo(dtype).max], dtype), shape)
    return spoiled(rng, normal(rng, *shape, dtype=dtype).round())


def compile_node(target, op_type, inputs, attributes, constants=(), outputs=1):
    model, feed = node_model(op_type, inputs, attributes, constants=constants, dynamic=True, outputs=outputs)
    return Compiled(model, target), feed


@pytest.mark.parametrize(
    ("op_type", "dtype", "attributes"),
    [
        ("ArgMax", np.float32, {"axis": 1}),
        ("ArgMax", np.float32, {"axis": -1, "keepdims": 0, "select_last_index": 1}),
        ("ArgMin", np.float32, {"axis": -1}),
        ("ArgMin", np.int64, {"axis": 1, "keepdims": 0}),
        ("ArgMax", np.uint8, {"axis": -1}),
    ],
)
def test_arg_extreme(target, rng, op_type, dtype, attributes):
    compiled, _ = compile_node(target, op_type, [np.zeros((1, 1, 1), dtype)], attributes)
    for shape in SHAPES:
        compiled.check({"in0": with_ties(rng, dtype, *shape)})


@pytest.mark.parametrize(
    ("dtype", "count", "largest"), [(np.float32, 5, 1), (np.float32, 1, 0), (np.int32, 4, 0), (np.uint8, 0, 1)]
)
def test_top_k(target, rng, dtype, count, largest):
    inputs = [np.zeros((1, 5, 1), dtype), np.array([count])]
    compiled, _ = compile_node(target, "TopK", inputs, {"axis": 1, "largest": largest}, [1], outputs=2)
    for shape in SHAPES:
        compiled.check({"in0": with_ties(rng, dtype, *shape)}, tolerance=0)
        compiled.check({"in0": (50 * rng.random(shape)).astype(dtype)}, tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "axis", "attributes"),
    [(np.float32, 1, {"exclusive": 1, "reverse": 1}), (np.float32, -1, {}), (np.int64, 1, {"exclusive": 1})],
)
def test_cumulative_sum(target, rng, dtype, axis, attributes):
    compiled, _ = compile_node(target, "CumSum", [np.zeros((1, 1, 1), dtype), np.array(axis)], attributes, [1])
    for shape in [*SHAPES, (2, 3, 300), (2, 0, 3)]:
        compiled.check({"in0": with_ties(rng, dtype, *shape)})


@pytest.mark.parametrize(
    ("element", "dtype", "reduction"), [("float", "f4", "none"), ("float", "f4", "max"), ("int8", "i1", "add")]
)
def test_scatter(target, rng, element, dtype, reduction):
    text = f"""g ({element}[A,B,C] x, int64[N,2] at, {element}[N,C] new) => ({element}[A,B,C] y) {{
        y = ScatterND<reduction="{reduction}">(x, at, new) }}"""
    compiled = Compiled(parse_model(text), target)
    for count, size in (0, 3), (9, 1), (30, 37):
        feed = {"x": with_ties(rng, dtype, 3, 3, size), "new": with_ties(rng, dtype, count, size)}
        compiled.check(feed | {"at": rng.integers(-3, 3, (count, 2))})
    with refused(Status.INVALID_VALUE, "ScatterND"):
        compiled.run(feed | {"at": np.full((count, 2), 3)})


@pytest.mark.parametrize(
    ("mode", "padding", "corners", "channels"),
    [
        ("linear", "zeros", 0, 19),
        ("linear", "reflection", 1, 2),
        ("nearest", "border", 0, 3),
        ("cubic", "reflection", 0, 9),
    ],
)
def test_grid_sample(target, rng, mode, padding, corners, channels):
    text = f"""g (float[N,{channels},H,W] x, float[N,P,Q,2] grid) => (float[N,{channels},P,Q] y) {{
        y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, grid) }}"""
    compiled = Compiled(parse_model(text), target)
    for batch, image, points in (2, (5, 7), (3, 19)), (1, (1, 2), (4, 1)), (0, (2, 2), (2, 2)):
        grid = spoiled(rng, normal(rng, batch, *points, 2))
        compiled.check({"x": normal(rng, batch, channels, *image), "grid": grid})


def test_a_nan_at_the_edge_does_not_reach_the_padding_of_zeros(target):
    text = "g (float[1,1,2,2] x, float[1,1,3,2] grid) => (float[1,1,1,3] y) { y = GridSample(x, grid) }"
    compiled = Compiled(parse_model(text), target)
    feed = {"x": np.float32([[[[1, np.inf], [3, np.nan]]]]), "grid": np.float32([[[[5, 5], [5, -5], [-1, 0]]]])}
    for (y,) in compiled.run(feed), compiled.expected(feed):
        assert y.ravel().tolist() == [0, 0, 1]


@pytest.mark.parametrize(("centred", "limits"), [(0, ", most, overlap, least"), (1, ", most, overlap"), (0, "")])
def test_suppression_and_what_reads_it(target, rng, centred, limits):
    text = f"""g (float[N,B,4] boxes, float[N,C,B] scores, int64 most, float least) => (int64[K,3] kept, float[K] y) {{
        kept = NonMaxSuppression<center_point_box={centred}>(boxes, scores{limits})  y = GatherND(scores, kept) }}"""
    compiled = Compiled(parse_model(text, overlap=np.float32(0.3)), target)
    for batch, classes, size, most in (2, 3, 90, 2**62), (1, 1, 41, 3), (1, 2, 0, 5), (1, 2, 1, -1), (0, 1, 4, 2):
        feed = {
            "boxes": spoiled(rng, normal(rng, batch, size, 4)),
            "scores": with_ties(rng, "f4", batch, classes, size),
        }
        compiled.check(feed | {"most": np.array(most), "least": np.array(-1, np.float32)})
    with refused(Status.MISMATCHING_SHAPE, "NonMaxSuppression"):
        compiled.run(feed | {"boxes": normal(rng, 0, 3, 4), "most": np.array(1), "least": np.array(0, np.float32)})


def test_a_range_of_floats_up_to_a_size(target, rng):
    text = """g (float[N] x) => (float[M] y) {
        size = Size(x)  limit = Cast<to=1>(size)  y = Range(start, limit, delta) }"""
    compiled = Compiled(parse_model(text, start=np.float32(-3), delta=np.float32(2)), target)
    for size in 0, 1, 38:
        compiled.check({"x": normal(rng, size)}, tolerance=0)
