"""Inputs for which an assumption of the shape analysis fails. They are emulated, and get the model's answer."""

import numpy as np
import onnx
import pytest

import foxfire
from foxfire import Status
from tests.support.graphs import parse_model, refused


def ones(*shape):
    return np.ones(shape, np.float32)


# The last entry of the new shape is the length of `n` less 2. The analysis assumes that it is a size, and not -1.
RESHAPE = "s = Shape(n) last = Sub(s, two) to = Concat<axis=0>(two, last) r = Reshape(x, to)"
SIGNATURE = "g (float[L] x, float[M] n) => (y) <int64[1] two={2}, int64 one={1}, bool yes={1}>"
BODIES = {
    "alone": (f"{RESHAPE} y = Neg(r)", -ones(2, 40)),
    "before packed weights": (f"{RESHAPE} y = MatMul(r, w)", 40 * ones(2, 50)),
    "read back as a size": (f"{RESHAPE} t = Shape(r) y = Cast<to=1>(t)", np.float32([2, 40])),
    "after an emulated node": (f"{RESHAPE} c = CumSum(r, one) y = ReduceMax<keepdims=0>(c)", np.float32(40)),
    "in a body": (
        f"""y = Loop(one, yes) <body = b (int64 i, bool c) => (bool d, float[] m) {{
            d = Identity(c) {RESHAPE} m = MatMul(r, w) }}>""",
        40 * ones(1, 2, 50),
    ),
}


@pytest.mark.parametrize(("body", "expected"), BODIES.values(), ids=BODIES)
def test_a_failed_assumption_is_emulated_for_that_input(body, expected):
    session = foxfire.Session(parse_model(f"{SIGNATURE} {{ {body} }}", w=ones(40, 50)), threads=1)
    for length in (42, 1, 42):
        (y,) = session.run(None, {"x": ones(80), "n": ones(length)})
        np.testing.assert_array_equal(y, expected, strict=True)


def test_the_weights_for_it_come_from_the_file_that_was_loaded(tmp_path):
    body, expected = BODIES["before packed weights"]
    feed, paths = {"x": ones(80), "n": ones(1)}, [tmp_path / "removed.onnx", tmp_path / "overwritten.onnx"]
    for path in paths:
        onnx.save(parse_model(f"{SIGNATURE} {{ {body} }}", w=ones(40, 50)), path)
    removed, overwritten = (foxfire.Session(path, threads=1) for path in paths)
    paths[0].unlink()
    paths[1].write_bytes(bytes(20_000))
    np.testing.assert_array_equal(removed.run(None, feed)[0], expected)
    with refused(Status.INVALID_MODEL, "overwritten.onnx", "changed"):
        overwritten.run(None, feed)
    np.testing.assert_array_equal(overwritten.run(None, feed | {"n": ones(42)})[0], expected)


def test_what_no_kernel_accepts_is_still_refused():
    session = foxfire.Session(parse_model("g (float[1,1,L] x) => (y) { y = Conv(x, w) }", w=ones(1, 1, 5)), threads=1)
    with refused(Status.MISMATCHING_SHAPE, "does not fit"):
        session.run(None, {"x": ones(1, 1, 2)})


@pytest.mark.parametrize("nodes", [1, 20])
def test_sums_of_very_many_inputs_load(nodes):
    sums = " ".join(f"s{index + 1} = Sum(s{index}{', x' * (2000 // nodes)})" for index in range(nodes))
    model = parse_model(f"g (float[3] x) => (y) {{ s0 = Sub(x, x) {sums} y = Abs(s{nodes}) }}")
    np.testing.assert_array_equal(foxfire.Session(model, threads=1).run(None, {"x": ones(3)})[0], 2000 * ones(3))
