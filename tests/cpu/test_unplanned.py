"""Inputs for which an assumption of the shape analysis fails. They are emulated, and get the model's answer."""

import gc
import tracemalloc

import ml_dtypes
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


def codes(dtype, low, high, *shape):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


AS_IMAGE = "i = Constant<value_ints=[2, 32, 3, 3]>() image = Reshape(r, i)"
AS_CODES = "q = Cast<to=2>(r)"
DEQUANTIZED = "d = DequantizeLinear(w, scale) y = MatMul(r, d)"
PACKINGS = {
    "panels": ("y = MatMul(r, w)", normal(288, 150)),
    "transposed": ("y = Gemm<transB=1>(r, w)", normal(150, 288)),
    "folded": ("t = Transpose(w) y = MatMul(r, t)", normal(150, 288)),
    "float16": ("d = Cast<to=1>(w) y = MatMul(r, d)", normal(288, 150).astype(np.float16)),
    "table": ("i = Cast<to=7>(r) y = Gather(w, i)", normal(9000, 5)),
    "winograd": (f"{AS_IMAGE} y = Conv(image, w)", normal(150, 32, 3, 3)),
    "groups": (f"{AS_IMAGE} y = Conv<group=2>(image, w)", normal(300, 16, 3, 3)),
    "transposed convolution": (f"{AS_IMAGE} y = ConvTranspose(image, w)", normal(32, 150, 3, 3)),
    "8-bit weights": (DEQUANTIZED, codes(np.int8, -128, 128, 288, 150)),
    "4-bit weights": (DEQUANTIZED, codes(ml_dtypes.int4, -8, 8, 288, 150)),
    "words of two": (f"{AS_CODES} y = MatMulInteger(q, w)", codes(np.uint8, 0, 256, 288, 150)),
    "words of four": (f"{AS_CODES} y = MatMulInteger(q, w, zero, point)", codes(np.uint8, 100, 160, 288, 150)),
}
RECURRENT = "u = Unsqueeze(r, axes) y = RNN<hidden_size=150>(u, w, again)"
UNPLANNED = {"x": codes(np.float32, 0, 9, 576), "n": ones(1)}


def model_with(body, w, **more):
    small = {"scale": np.float32(0.5), "zero": np.uint8(0), "point": np.uint8(130), "axes": np.int64([0])}
    return parse_model(f"{SIGNATURE} {{ {RESHAPE} {body} }}", w=w, **small, **more)


def recurrent_model():
    return model_with(RECURRENT, normal(1, 150, 288) / 99, again=normal(1, 150, 150))


def assert_needs_no_file(model, folder):
    path = folder / "model.onnx"
    onnx.save(model, path)
    session = foxfire.Session(path, threads=1)
    path.write_bytes(b"")
    (expected,) = foxfire.Session(model, "interpreter", threads=1).run(None, UNPLANNED)
    np.testing.assert_allclose(session.run(None, UNPLANNED)[0], expected, rtol=0, atol=1e-3, strict=True)


@pytest.mark.parametrize(("body", "w"), PACKINGS.values(), ids=PACKINGS)
def test_packed_weights_give_their_values_back(body, w, tmp_path):
    assert_needs_no_file(model_with(body, w), tmp_path)


@pytest.mark.parametrize(("block", "dtype"), [(16, np.float32), (32, np.float16)])
def test_so_do_blocks_of_codes(block, dtype, tmp_path):
    product = f"com.microsoft.MatMulNBits<K=288, N=150, block_size={block}>(h, w, scales)"
    body = f"h = CastLike(r, like) y = {product}"
    scales = (normal(150, 288 // block) / 99).astype(dtype)
    model = model_with(body, codes(np.uint8, 0, 256, 150, 288 // block, block // 2), scales=scales, like=dtype(0))
    assert_needs_no_file(model, tmp_path)


def test_so_does_a_table_of_nibbles(tmp_path):
    body = "i = Cast<to=7>(r) y = com.microsoft.GatherBlockQuantized<block_size=16>(w, i, scales)"
    assert_needs_no_file(model_with(body, codes(ml_dtypes.int4, -8, 8, 99, 201), scales=normal(99, 13)), tmp_path)


def test_other_weights_come_from_the_file_that_was_loaded(tmp_path):
    model, paths = recurrent_model(), [tmp_path / "removed.onnx", tmp_path / "overwritten.onnx"]
    (expected,) = foxfire.Session(model, "interpreter", threads=1).run(None, UNPLANNED)
    for path in paths:
        onnx.save(model, path)
    removed, overwritten = (foxfire.Session(path, threads=1) for path in paths)
    paths[0].unlink()
    paths[1].write_bytes(bytes(20_000))
    np.testing.assert_array_equal(removed.run(None, UNPLANNED)[0], expected)
    with refused(Status.INVALID_MODEL, "overwritten.onnx", "changed"):
        overwritten.run(None, UNPLANNED)
    np.testing.assert_allclose(overwritten.run(None, UNPLANNED | {"n": ones(290)})[0], expected, atol=1e-5)


def test_a_copy_of_a_weight_is_counted(tmp_path):
    model, path = recurrent_model(), tmp_path / "model.onnx"
    onnx.save(model, path)
    for source in (model, model.SerializeToString()):
        session = foxfire.Session(source, threads=1)
        assert session.report.memory_bytes == foxfire.check(source, threads=1).memory_bytes
        assert session.report.memory_bytes - foxfire.check(path, threads=1).memory_bytes == 150 * (288 + 150) * 4


def test_both_forms_of_winograds_weights_are_counted():
    w = normal(256, 64, 3, 3)
    model = parse_model("g (float[1,64,12,12] x) => (y) { y = Conv(x, w) }", w=w)
    assert 5 * w.nbytes <= foxfire.check(model, threads=1).memory_bytes < 5.5 * w.nbytes


@pytest.mark.parametrize("as_source", [lambda model: model, lambda model: model.SerializeToString()])
def test_a_model_from_memory_is_not_held_twice(as_source):
    w = normal(288, 8000)
    model = model_with("p = MatMul(r, w) y = Add(p, bias)", w, bias=normal(8000))
    foxfire.Session(model, threads=1).close()  # Imports and caches are not the model's.
    tracemalloc.start()  # It does not see the packed weights, which are mapped.
    try:
        session = foxfire.Session(as_source(model), threads=1)
        session.run(None, UNPLANNED)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < w.nbytes / 4
    finally:
        tracemalloc.stop()


def test_what_no_kernel_accepts_is_still_refused():
    session = foxfire.Session(parse_model("g (float[1,1,L] x) => (y) { y = Conv(x, w) }", w=ones(1, 1, 5)), threads=1)
    with refused(Status.MISMATCHING_SHAPE, "does not fit"):
        session.run(None, {"x": ones(1, 1, 2)})


@pytest.mark.parametrize("nodes", [1, 20])
def test_sums_of_very_many_inputs_load(nodes):
    sums = " ".join(f"s{index + 1} = Sum(s{index}{', x' * (2000 // nodes)})" for index in range(nodes))
    model = parse_model(f"g (float[3] x) => (y) {{ s0 = Sub(x, x) {sums} y = Abs(s{nodes}) }}")
    np.testing.assert_array_equal(foxfire.Session(model, threads=1).run(None, {"x": ones(3)})[0], 2000 * ones(3))
