"""Matrix products and attention against the interpreter."""

import ml_dtypes
import numpy as np
import pytest

from foxfire import Trace, TraceLevel
from foxfire.context import RunContext
from tests.support.cpu import Compiled, codes, normal, spoiled
from tests.support.graphs import node_model, parse_model

SIZES = [(1, 1), (37, 65), (5, 130), (401, 17), (64, 64)]
ROWS = [1, 2, 5, 7, 0, 151]


def test_weights_with_an_epilogue(target, rng):
    for depth, columns in SIZES:
        text = f"""g (float[B,M,{depth}] x, float[B,M,{columns}] r) => (float[B,M,{columns}] y) {{
            p = MatMul(x, w) q = Add(b, p) s = Relu(q) y = Add(s, r) }}"""
        compiled = Compiled(parse_model(text, w=normal(rng, depth, columns), b=normal(rng, columns)), target)
        for rows in ROWS:
            compiled.check({"x": spoiled(rng, normal(rng, 2, rows, depth)), "r": normal(rng, 2, rows, columns)})


@pytest.mark.parametrize("ranks", [(1, 1), (1, 3), (3, 1), (2, 2), (4, 3)], ids=str)
def test_two_computed_operands(target, rng, ranks):
    def operands(rows, depth, columns):
        a = normal(rng, *(2, 1, rows, depth)[-ranks[0] :])
        return [spoiled(rng, a), normal(rng, *(3, depth, columns)[-ranks[1] :]) if ranks[1] > 1 else normal(rng, depth)]

    compiled = Compiled(node_model("MatMul", operands(1, 1, 1), dynamic=True)[0], target)
    for sizes in [(1, 1, 1), (7, 37, 65), (3, 0, 4), (0, 3, 4), (3, 4, 0), (140, 401, 130)]:
        compiled.check(dict(zip(("in0", "in1"), operands(*sizes), strict=True)))


@pytest.mark.parametrize("constants", [(), (1, 2)], ids=["computed", "constant"])
@pytest.mark.parametrize("turned", [0, 1])
def test_gemm(target, rng, turned, constants):
    for depth, columns in SIZES:
        a, b = normal(rng, 9, depth), normal(rng, depth, columns)
        inputs = [a.T.copy() if turned else a, b if turned else b.T.copy(), normal(rng, 9, 1)]
        attributes = {"transA": turned, "transB": 1 - turned, "alpha": 0.5, "beta": 2.0}
        model, feed = node_model("Gemm", inputs, attributes, constants=constants)
        Compiled(model, target).check(feed)


@pytest.mark.parametrize(
    ("left", "right"), [("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8"), ("int8", "int8")]
)
@pytest.mark.parametrize("largest", [255, 63], ids=["all codes", "small codes"])
def test_integer_products_are_exact(target, rng, left, right, largest):
    for depth, columns in [*SIZES, (1027, 3)]:
        a, b = codes(rng, left, 2, 7, depth), codes(rng, right, depth, columns)
        a[0, 0], b[:, 0] = np.iinfo(left).max, np.iinfo(right).max  # These overflow a sum of two in int16.
        b = b.astype(int).clip(-largest, largest).astype(right)
        zeros = codes(rng, left), codes(rng, right, columns) * (depth != 37)
        model, feed = node_model("MatMulInteger", [a, b, *zeros], constants=(1, 3))
        Compiled(model, target).check(feed)
        scales = np.float32(0.02), rng.random(columns, np.float32), np.float32(depth)
        inputs = [a, scales[0], zeros[0], b, scales[1], zeros[1], scales[2], codes(rng, left)]
        model, feed = node_model("QLinearMatMul", inputs, constants=range(1, 8))
        Compiled(model, target).check(feed)


NARROW = {
    "int8 by column": (np.int8, "<axis=1>", (70,), 1.2),
    "uint8 as a whole": (np.uint8, "", (), 1.2),
    "int4 in blocks": (ml_dtypes.int4, "<axis=0, block_size=32>", (13, 70), 0.75),
    "uint4 in odd blocks": (ml_dtypes.uint4, "<axis=0, block_size=7>", (58, 70), 1.4),
    "int8 in one block": (np.int8, "<axis=0, block_size=100000>", (1, 70), 1.2),
    "uint4 by column": (ml_dtypes.uint4, "<axis=1>", (70,), 0.6),
}


@pytest.mark.parametrize(("dtype", "attributes", "shape", "bytes_each"), NARROW.values(), ids=NARROW)
def test_quantized_weights_stay_narrow(target, rng, dtype, attributes, shape, bytes_each):
    text = f"g (float[M,401] x) => (float[M,70] y) {{ w = DequantizeLinear{attributes}(q, s, z) y = MatMul(x, w) }}"
    weights = {"q": codes(rng, dtype, 401, 70), "s": normal(rng, *shape), "z": codes(rng, dtype, *shape)}
    compiled = Compiled(parse_model(text, **weights), target)
    assert compiled.assessment.weight_bytes < 401 * 128 * bytes_each
    for rows in ROWS:
        compiled.check({"x": normal(rng, rows, 401)})


def test_float16_weights_stay_narrow_where_the_processor_widens_them(target, rng):
    text = "g (float[M,401] x) => (float[M,128] y) { w = Cast<to=1>(h) y = MatMul(x, w) }"
    model = parse_model(text, h=normal(rng, 401, 128, dtype=np.float16))
    compiled = Compiled(model, target, emulated=() if target.converts_float16 else ("Cast", "MatMul"))
    assert compiled.assessment.weight_bytes < 401 * 128 * 2.1
    compiled.check({"x": normal(rng, 7, 401)})


def test_dequantized_operands_are_multiplied_as_integers(target, rng):
    text = """g (uint8[M,37] x) => (float[M,65] y) {
        a = DequantizeLinear(x, s, z) w = DequantizeLinear<axis=0>(q, t) y = Gemm<transB=1>(a, w, t) }"""
    weights = {"s": np.float32(0.1), "z": np.uint8(9), "q": codes(rng, np.int8, 65, 37), "t": normal(rng, 65)}
    compiled = Compiled(parse_model(text, **weights), target)
    for rows in ROWS:
        compiled.check({"x": codes(rng, np.uint8, rows, 37)})


MASKS = {
    "added": "s = Div(p, root) m = Add(s, mask) w = Softmax(m)",
    "chosen": "keep = Equal(mask, zero) m = Where(keep, p, low) s = Softmax(m) n = IsNaN(s) w = Where(n, zero, s)",
}


@pytest.mark.parametrize("weighing", MASKS.values(), ids=MASKS)
def test_attention_is_one_step(target, rng, weighing):
    text = f"""g (float[B,S,3,20] q, float[B,T,3,20] k, float[B,T,3,17] v, float[B,1,1,T] mask)
        => (float[B,S,3,17] y) {{
        qh = Transpose<perm=[0,2,1,3]>(q) kh = Transpose<perm=[0,2,3,1]>(k) vh = Transpose<perm=[0,2,1,3]>(v)
        p = MatMul(qh, kh) {weighing} o = MatMul(w, vh) y = Transpose<perm=[0,2,1,3]>(o) }}"""
    scalars = {"root": np.float32(4), "zero": np.float32(0), "low": np.float32(-np.inf)}
    compiled = Compiled(parse_model(text, **scalars), target)
    for batch, queries, keys in [(0, 2, 2), (2, 0, 3), (1, 2, 0), (1, 1, 1), (1, 1, 70), (1, 150, 411), (2, 7, 37)]:
        mask = np.where(rng.random((batch, 1, 1, keys)) < 0.3, -np.inf, 0).astype(np.float32)
        mask[1:] = -np.inf
        q, k, v = (normal(rng, batch, count, 3, size) for count, size in ((queries, 20), (keys, 20), (keys, 17)))
        feed = {"q": q, "k": k, "v": v, "mask": mask}
        compiled.check(feed)
        compiled.check(feed | {"q": spoiled(rng, q), "mask": mask[:1, ..., :1] if keys else mask})
    compiled.run(feed, RunContext(trace := Trace(TraceLevel.OPERATOR)))
    assert [span.args["op_type"] for span in trace.spans if span.args["op_type"] != "Equal"] == ["MatMul"]
