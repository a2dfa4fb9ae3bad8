"""Weights that are quantized in blocks: MatMulNBits and GatherBlockQuantized."""

import ml_dtypes
import numpy as np
import pytest

from foxfire import Trace, TraceLevel
from foxfire.context import RunContext
from foxfire.graph.loader import load
from foxfire_server.checking.divergence import default_tolerance, verify
from tests.support.cpu import OTHER_TARGETS, Compiled, assert_compiles, codes, normal, spoiled
from tests.support.graphs import node_model, oracle_session, parse_model

MICROSOFT = "com.microsoft"
ROWS = [1, 2, 3, 4, 5, 7, 12, 0, 131]
# Bits, the type of the zero points, and the (depth, columns, block) of each product.
FORMATS = {
    "4 bits": (4, None, [(401, 70, 32), (64, 64, 32), (1, 1, 32), (300, 130, 128), (100, 17, 24), (130, 3, 50)]),
    "4 bits, packed zeros": (4, np.uint8, [(401, 70, 16), (37, 5, 2)]),
    "4 bits, float zeros": pytest.param(4, np.float32, [(401, 70, 64)], marks=pytest.mark.slow),
    "8 bits": pytest.param(8, None, [(401, 70, 32), (100, 17, 33)], marks=pytest.mark.slow),
    "8 bits, packed zeros": (8, np.uint8, [(401, 70, 256)]),
    "2 bits, packed zeros": pytest.param(2, np.uint8, [(401, 70, 16)], marks=pytest.mark.slow),
}


def product(rng, depth, columns, block, bits=4, zeros=None, level=0, dtype=np.float32):
    blocks = -(-depth // block)
    if zeros is np.uint8:
        zeros = codes(rng, np.uint8, columns * -(-blocks * bits // 8))
    elif zeros is not None:
        zeros = (rng.random(columns * blocks) * 2**bits).astype(dtype)
    packed = codes(rng, np.uint8, columns, blocks, block * bits // 8)
    packed[0] = 255  # With a row of equal numbers, this gives the largest sums.
    scales, bias = normal(rng, columns * blocks, dtype=dtype), normal(rng, columns, dtype=dtype)
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    inputs = [normal(rng, 2, 3, depth, dtype=dtype), packed, scales, zeros, None, bias]
    return node_model("MatMulNBits", inputs, attributes, domain=MICROSOFT, constants=range(1, 6), dynamic=True)[0]


def exact_in_8_bits(rng, rows, depth, block):
    """Whole numbers, with 127 in every group, times a power of two for each row."""
    x = rng.integers(-127, 128, (1, rows, depth)).astype(np.float32)
    x[..., np.arange(depth) % block % 16 == 0] = -127
    x[:, 1:2] = 127
    return x * 2 ** rng.integers(-2, 3, (rows, 1)).astype(np.float32)


@pytest.mark.parametrize(("bits", "zeros", "sizes"), FORMATS.values(), ids=FORMATS)
def test_float_activations(target, rng, bits, zeros, sizes):
    for depth, columns, block in sizes:
        compiled = Compiled(product(rng, depth, columns, block, bits, zeros), target)
        for rows in ROWS:
            compiled.check({"in0": normal(rng, 1, rows, depth)})
        compiled.check({"in0": spoiled(rng, normal(rng, 2, 4, depth))})


@pytest.mark.parametrize(("bits", "zeros", "sizes"), FORMATS.values(), ids=FORMATS)
def test_8_bit_activations(target, rng, bits, zeros, sizes):
    for depth, columns, block in sizes:
        compiled = Compiled(product(rng, depth, columns, block, bits, zeros, level=4), target)
        for rows in ROWS:
            compiled.check({"in0": exact_in_8_bits(rng, rows, depth, block)})
        compiled.check({"in0": normal(rng, 2, 4, depth)}, tolerance=0.02)


def test_activations_are_rounded_as_onnx_runtime_rounds_them(target, rng):
    model, feed = product(rng, 256, 70, 32, level=4), {"in0": normal(rng, 2, 5, 256)}
    compiled = Compiled(model, target)
    (got,), (exact,), (peer,) = compiled.run(feed), compiled.expected(feed), oracle_session(model).run(None, feed)
    assert 1e-4 * exact.std() < (got - exact).std() < 1.1 * max((peer - exact).std(), 0.006 * exact.std())


@pytest.mark.parametrize(("level", "tolerance"), [(0, 1e-4), (4, 0.1)])
def test_verifying_allows_for_the_rounding_that_a_model_asks_for(rng, level, tolerance):
    model, feed = product(rng, 256, 70, 32, level=level), {"in0": normal(rng, 2, 5, 256)}
    assert default_tolerance(load(model)) == tolerance
    verify(load(model), feed, {"out0": Compiled(model).run(feed)[0]})


@pytest.mark.parametrize("level", [0, 4])
def test_a_row_gives_the_same_bits_alone_and_among_others(target, rng, level):
    compiled, x = Compiled(product(rng, 401, 70, 32, level=level), target), normal(rng, 1, 67, 401)
    x[0, 1] *= 1e30
    x[0, 2] *= 1e-42
    x[0, 3], x[0, 4, 400], x[0, 5, 7], x[0, 6, 40] = 0, np.nan, np.inf, -np.inf
    (together,), (exact,) = compiled.run({"in0": x}), compiled.expected({"in0": x})
    for row in (*range(8), 66):
        np.testing.assert_array_equal(compiled.run({"in0": x[:, row : row + 1]})[0][0, 0], together[0, row])
    np.testing.assert_array_equal(together[0, 2:7], exact[0, 2:7])
    np.testing.assert_allclose(together[0, 1], exact[0, 1], atol=0.02 * np.abs(exact[0, 1]).max())


@pytest.mark.parametrize("level", [pytest.param(0, marks=pytest.mark.slow), 4])
def test_float16(target, rng, level):
    model = product(rng, 401, 128, 32, zeros=np.float16, level=level, dtype=np.float16)
    compiled = Compiled(model, target, emulated=() if target.converts_float16 else ("Cast", "MatMulNBits"))
    compiled.check({"in0": exact_in_8_bits(rng, 7, 401, 32).astype(np.float16) / np.float16(64)})


def test_a_gated_layer_rounds_its_input_once_and_keeps_its_weights_packed(target, rng):
    sizes = "<K=64, N=128, block_size=32, accuracy_level=4>"
    text = f"""g (float[64,M] t) => (float[M,128] y) {{ x = Transpose(t)
        gate = com.microsoft.MatMulNBits{sizes}(x, p, s) up = com.microsoft.MatMulNBits{sizes}(x, q, r)
        open = Relu(gate) y = Mul(open, up) }}"""
    weights = {name: codes(rng, np.uint8, 128, 2, 16) for name in "pq"} | {name: normal(rng, 256) for name in "sr"}
    compiled, feed = Compiled(parse_model(text, **weights), target), {"t": exact_in_8_bits(rng, 5, 64, 32)[0].T}
    compiled.check(feed)
    assert compiled.assessment.weight_bytes == sum(each.nbytes for each in weights.values())
    compiled.run(feed, RunContext(trace := Trace(TraceLevel.OPERATOR)))
    assert len(trace.spans) == 4  # The input is transposed and rounded, and then come the two products.


@pytest.mark.slow
@pytest.mark.parametrize("other", OTHER_TARGETS, ids=lambda each: each.cpu)
@pytest.mark.parametrize(("bits", "level"), [(4, 0), (4, 4), (8, 4)])
def test_products_compile_for_other_processors(rng, other, bits, level):
    assert_compiles(product(rng, 64, 70, 32, bits, np.uint8, level), other)


# The codes' type, bits and shape, the axes to gather from and of blocks, and the shapes of scales and zero points.
TABLES = {
    "packed nibbles": (np.uint8, 4, (9, 25), 0, 1, (9, 4), None),
    "packed nibbles and zeros": (np.uint8, 4, (9, 24), 0, -1, (9, 3), (9, 2)),
    "bytes": (np.uint8, 8, (9, 2, 37), 0, 2, (9, 2, 3), (9, 2, 3)),
    "2 bits": (np.uint8, 2, (9, 20), 0, 1, (9, 5), (9, 2)),
    "int4, in blocks along the gathered axis": (ml_dtypes.int4, 4, (3, 37, 5), 1, 1, (3, 3, 5), (3, 3, 5)),
    "uint4, from the last axis": (ml_dtypes.uint4, 4, (35, 9), 1, 0, (3, 9), None),
}


@pytest.mark.parametrize(("dtype", "bits", "shape", "axis", "blocked", "scales", "zeros"), TABLES.values(), ids=TABLES)
def test_gather(target, rng, dtype, bits, shape, axis, blocked, scales, zeros):
    attributes = {"bits": bits, "block_size": 16, "gather_axis": axis, "quantize_axis": blocked}
    table, size = codes(rng, dtype, *shape), shape[axis]
    parameters = [normal(rng, *scales), zeros and codes(rng, dtype, *zeros)]
    for indices in (np.array([[0, size - 1, -1, -size], [size, -size - 1, 2**62, 3]]), np.array(2, np.int32)):
        inputs = [table, indices, *parameters]
        model, feed = node_model("GatherBlockQuantized", inputs, attributes, domain=MICROSOFT, constants=(0, 2, 3))
        compiled = Compiled(model, target)
        compiled.check(feed, tolerance=0)
        assert compiled.assessment.weight_bytes < table.size + 512
