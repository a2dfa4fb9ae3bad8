"""The modes that need no ranges: dynamic and weight-only."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import foxfire
from foxfire import Status
from foxfire.quantization import profile, quantize
from foxfire.quantization.edits.blocks import in_blocks
from foxfire_server.checking.comparison import relative_error
from tests.support.graphs import parse_model, refused, run_model
from tests.support.oracle import integers, normal

# The options, an operator that only this mode writes, the greatest error, and the greatest share of the size.
MODES = {
    "dynamic": ({"mode": "dynamic"}, "MatMulInteger", 0.03, 0.36),
    "weight-only": ({"mode": "weight-only"}, "DequantizeLinear", 0.02, 0.34),
    "8 bits in blocks": ({"block_size": 32}, "MatMulNBits", 0.02, 0.36),
    "4 bits": ({"precision": "int4"}, "MatMulNBits", 0.2, 0.25),
}
each_mode = pytest.mark.parametrize(("options", "op_type", "tolerance", "share"), MODES.values(), ids=MODES)
TOKENS = {"i": integers(40, 3, 5)}


def encoder(opset):
    text = """g (int64[N,T] i) => (float[M,64] y) {
        e = Gather(table, i)  h = MatMul(e, w)  f = Flatten<axis=2>(h)  t = Transpose(f)
        y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(t, v, b) }"""
    return parse_model(text, opset, table=normal(40, 64), w=normal(64, 90), v=normal(64, 90, seed=1), b=normal(64))


def size(model):
    return sum(numpy_helper.to_array(each).nbytes for each in model.graph.initializer)


@each_mode
@pytest.mark.parametrize("opset", [9, 21])
def test_a_mode_is_small_and_close_in_every_runtime(opset, options, op_type, tolerance, share):
    model = encoder(opset)
    small = quantize(model, **options)
    onnx.checker.check_model(small, full_check=True)
    assert op_type in {node.op_type for node in small.graph.node}
    assert size(small) < share * size(model)
    assert {node.support for node in foxfire.check(small).nodes} == {foxfire.Support.NATIVE}
    expected = run_model(model, TOKENS)
    for backend in ("interpreter", "oracle", "cpu") if opset == 21 else ("oracle",):
        assert 0 < relative_error(run_model(small, TOKENS, backend), expected) < tolerance


@pytest.mark.parametrize("mode", ["dynamic", "weight-only"])
def test_filters_and_a_matrix_on_the_left_are_stored_as_codes(mode):
    text = "g (float[N,8,6,6] x) => (y) { c = Conv(x, w)  f = Flatten<axis=2>(c)  t = Transpose(f)  y = MatMul(v, t) }"
    model, feed = parse_model(text, w=normal(16, 8, 3, 3), v=normal(80, 16)), {"x": normal(2, 8, 6, 6)}
    small = quantize(model, mode=mode)
    assert size(small) < 0.31 * size(model)
    assert relative_error(run_model(small, feed, "oracle"), run_model(model, feed)) < 0.02


TIES = {
    "a table and its transpose": "e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t)",
    "a table and a Gemm": "e = Gather(w, i)  y = Gemm<transB=1>(e, w)",
    "there and back": "e = Gather(w, i)  h = Gemm<transB=1>(e, w)  y = MatMul(h, w)",
}


@pytest.mark.parametrize("options", [{"mode": "static"}, *(each[0] for each in MODES.values())], ids=["static", *MODES])
@pytest.mark.parametrize("body", TIES.values(), ids=TIES)
def test_a_shared_matrix_is_stored_once(body, options):
    model, feed = parse_model(f"g (int64[N] i) => (y) {{ {body} }}", w=normal(96, 128)), {"i": integers(96, 12)}
    small = quantize(model, profile(model, feed), **options)
    assert size(small) < 0.3 * size(model)
    assert relative_error(run_model(small, feed, "oracle"), run_model(model, feed)) < 0.05


def test_each_row_of_a_dynamic_product_has_its_own_range():
    model = parse_model("g (float[N,32] x) => (y) { y = MatMul(x, w) }", w=normal(32, 16))
    x = normal(4, 32) * np.float32([[1e6], [1], [1e-6], [0]])
    small = quantize(model, mode="dynamic")
    (got,), (expected,) = run_model(small, {"x": x}), run_model(model, {"x": x})
    assert (np.linalg.norm(got - expected, axis=1) <= 0.02 * np.linalg.norm(expected, axis=1)).all()
    np.testing.assert_array_equal(run_model(small, {"x": x[1:2]})[0], got[1:2])


def test_blocks_are_packed_with_the_first_code_low():
    codes, scales, zero_points = in_blocks(np.float32([np.arange(-3, 13)]), 4, 16)
    assert codes.tolist() == [[[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]]]
    assert (scales.tolist(), zero_points.tolist()) == ([pytest.approx(1)], [3])


WRONG_OPTIONS = {
    "mode must be": {"mode": "fast"},
    "precision of dynamic": {"mode": "dynamic", "precision": "int4"},
    "are for static": {"mode": "weight-only", "schema": "symmetric"},
    "block_size is for": {"mode": "dynamic", "block_size": 32},
    "block_size must be": {"block_size": 20},
}


@pytest.mark.parametrize("cause", WRONG_OPTIONS)
def test_a_wrong_option_is_refused(cause):
    with refused(Status.INVALID_PROPERTY, cause):
        quantize(encoder(21), **WRONG_OPTIONS[cause])
