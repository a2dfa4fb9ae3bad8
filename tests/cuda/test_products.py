"""Matrix products against the interpreter."""

import subprocess

import numpy as np
import pytest
import triton

from foxfire.backends.cuda.machine.binaries import binaries_of
from foxfire.report import ROUNDED_TO_TF32
from tests.cuda.support import Compiled, assert_compiles, programs_in
from tests.support.cpu import normal, spoiled
from tests.support.graphs import node_model, parse_model

KINDS = {np.float32: "float", np.float16: "float16"}


def layer(rng, depth, columns, dtype=np.float32):
    kind = KINDS[dtype]
    text = f"""g ({kind}[B,M,{depth}] x) => ({kind}[B,M,{columns}] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{2}}> {{
        p = MatMul(x, w) q = Add(b, p) s = Relu(q) r = Slice(x, zero, one, last) y = Add(s, r) }}"""
    return parse_model(text, w=normal(rng, depth, columns, dtype=dtype), b=normal(rng, columns, dtype=dtype))


def layer_feed(rng, rows, depth, dtype=np.float32):
    return {"x": spoiled(rng, normal(rng, 2, rows, depth, dtype=dtype))}


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (37, 65), (5, 130)])
def test_weights_with_an_epilogue_are_one_step(rng, depth, columns):
    compiled = Compiled(layer(rng, depth, columns))
    assert len(compiled.steps) == 1
    for rows in (0, 1, 37):
        compiled.check(layer_feed(rng, rows, depth))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((3, 301, 67), np.float32), ((3, 601, 67), np.float16), ((147, 19, 67), np.float32)],
    ids=["a split depth", "float16", "several bands"],
)
def test_every_tile(rng, sizes, dtype):
    Compiled(layer(rng, *sizes[1:], dtype)).check_every_tile(layer_feed(rng, *sizes[:2], dtype))


def test_a_long_depth_is_shared_among_programs(rng):
    compiled = Compiled(layer(rng, 401, 17))
    call = compiled.steps[0].call
    sizes = {"matrices": 1, "rows": 2, "columns": 17, "depth": 401}
    assert call.grid(sizes | dict(call.kernel.tiles[-1].constants)) == (1, 3)
    compiled.check(layer_feed(rng, 1, 401))


@pytest.mark.parametrize("ranks", [(1, 1), (1, 3), (3, 1), (2, 2), (4, 3)], ids=str)
def test_two_computed_operands(rng, ranks):
    def operands(rows, depth, columns):
        a = normal(rng, *(2, 1, rows, depth)[-ranks[0] :])
        return [spoiled(rng, a), normal(rng, *(3, depth, columns)[-ranks[1] :]) if ranks[1] > 1 else normal(rng, depth)]

    compiled = Compiled(node_model("MatMul", operands(1, 1, 1), dynamic=True)[0])
    for sizes in [(1, 1, 1), (7, 37, 19), (3, 0, 4), (0, 3, 4), (3, 4, 0)]:
        compiled.check(dict(zip(("in0", "in1"), operands(*sizes), strict=True)))


def test_transposed_and_sliced_operands_are_read_as_they_lie(rng):
    text = """g (float[37,2,M] a, float[3,1,N,74] b) => (float[3,2,M,N] y)
        <int64[1] last = {-1}, int64[1] first = {-75}, int64[1] step = {-2}> {
        left = Transpose<perm=[1,2,0]>(a) backwards = Slice(b, last, first, last, step)
        right = Transpose<perm=[0,1,3,2]>(backwards) y = MatMul(left, right) }"""
    compiled = Compiled(parse_model(text))
    assert len(compiled.steps) == 1
    compiled.check({"a": normal(rng, 37, 2, 5), "b": normal(rng, 3, 1, 9, 74)})


@pytest.mark.parametrize("constants", [(), (1, 2)], ids=["computed", "constant"])
@pytest.mark.parametrize("turned", [0, 1])
def test_gemm(rng, turned, constants):
    a, b = normal(rng, 9, 37), normal(rng, 37, 65)
    inputs = [a.T.copy() if turned else a, b if turned else b.T.copy(), normal(rng, 9, 1)]
    attributes = {"transA": turned, "transB": 1 - turned, "alpha": 0.5, "beta": 2.0}
    model, feed = node_model("Gemm", inputs, attributes, constants=constants)
    Compiled(model).check(feed)


@pytest.mark.parametrize(("shape", "turned"), [((2, 5, 3), 1), ((2, 3, 5), 0), ((5,), 1)])
def test_gemm_with_a_left_operand_of_another_rank(rng, shape, turned):
    inputs = [normal(rng, *shape), normal(rng, 7, 5), normal(rng, 7)]
    model, feed = node_model("Gemm", inputs, {"transA": turned, "transB": 1}, opset=29)
    Compiled(model).check(feed)


def test_float16_weights_stay_narrow(rng):
    text = "g (float[M,101] x) => (float[M,128] y) { w = Cast<to=1>(h) y = MatMul(x, w) }"
    compiled = Compiled(parse_model(text, h=normal(rng, 101, 128, dtype=np.float16)))
    assert (len(compiled.steps), compiled.assessment.weight_bytes < 101 * 128 * 2.1) == (1, True)
    compiled.check({"x": normal(rng, 7, 101)})


@pytest.mark.parametrize(("precision", "arithmetic"), [("exact", "tf32x3"), ("fast", "tf32")])
def test_only_fast_precision_rounds_and_it_says_so(rng, precision, arithmetic):
    compiled = Compiled(layer(rng, 37, 65), precision=precision)
    assert f'input_precision="{arithmetic}"' in compiled.steps[0].call.kernel.source
    assert any(each.reason == ROUNDED_TO_TF32 for each in compiled.assessment.verdicts.values()) == (
        precision == "fast"
    )
    compiled.check(layer_feed(rng, 5, 37), 5e-3 if precision == "fast" else 1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_other_types_are_emulated(dtype):
    model, feed = node_model("MatMul", [np.ones((2, 3), dtype), np.ones((3, 2), dtype)])
    compiled = Compiled(model, emulated=["MatMul"])
    assert not compiled.steps
    compiled.check(feed)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "precision"), [(np.float32, "exact"), (np.float32, "fast"), (np.float16, "exact")])
def test_the_kernel_compiles_for_every_card(rng, dtype, precision):
    assert_compiles(layer(rng, 256, 256, dtype), precision)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", KINDS)
def test_every_tile_uses_tensor_cores_and_wide_asynchronous_loads(rng, dtype, tmp_path):
    for binary in binaries_of(programs_in(layer(rng, 256, 256, dtype)), 80, 1):
        (path := tmp_path / "kernel.cubin").write_bytes(binary.image)
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, path], text=True)
        copies = [line for line in code.splitlines() if "LDGSTS" in line]
        assert "HMMA" in code
        assert copies
        assert all(".128" in line for line in copies)
