"""Elementwise operators, reductions, normalisations and lookups against the interpreter."""

import numpy as np
import pytest
import scipy.special
from onnx import helper

from foxfire import Status
from tests.support.cpu import Compiled, normal, spoiled
from tests.support.graphs import make_model, node_model, parse_model, refused

UNARY = """Abs Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal
    Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Tanh ThresholdedRelu""".split()  # noqa: SIM905
BINARY = "Add Sub Mul Div Max Min Equal Less LessOrEqual Greater GreaterOrEqual".split()  # noqa: SIM905
EDGES = [0.0, -0.0, 1e-42, -1e-30, 0.5, 1.5, 2.5, -87.5, 88.5, -104.0, 3e38, -3e38, np.nan, np.inf, -np.inf]
SHAPES = [(2, 3, 37), (1, 1, 1), (3, 0, 5), (2, 3, 0), (1, 5, 16), (3, 7, 1100)]


def fan_out(op_types, feed):
    nodes = [helper.make_node(op_type, list(feed), [op_type]) for op_type in op_types]
    return make_model(nodes, feed, op_types, dynamic=True)


def test_unary_operators_keep_each_element_accurate(target, rng):
    x = np.concatenate([np.array(EDGES, np.float32), 4 * normal(rng, 70)])
    compiled = Compiled(fan_out(UNARY, {"x": x}), target)
    for size in (len(x), 3, 0):
        feed = {"x": x[:size]}
        for name, got, expected in zip(UNARY, compiled.run(feed), compiled.expected(feed), strict=True):
            # Where 1 + erf cancels, and where HardSigmoid leaves zero, only an absolute bound can hold.
            atol = 1e-6 if name in ("Gelu", "HardSigmoid", "HardSwish") else 1e-37
            np.testing.assert_allclose(got, expected, rtol=2e-6, atol=atol, strict=True, err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int32", "int8", "uint16"])
def test_binary_operators_broadcast_at_run_time(target, rng, dtype):
    def operand(*shape):
        if "float" in dtype:
            return spoiled(rng, normal(rng, *shape, dtype=dtype))
        bounds = np.iinfo(dtype)
        return rng.choice(np.array([bounds.min or 7, bounds.max, -1 if bounds.min else 2, 1, 3, 100], dtype), shape)

    op_types = BINARY if dtype in ("float32", "int32") else ["Sub", "Mul", "Div", "Max", "Less"]
    compiled = Compiled(fan_out(op_types, {"a": operand(1, 1), "b": operand(1, 1)}), target)
    for a, b in [((3, 37), (3, 37)), ((3, 1), (1, 21)), ((1, 1), (2, 16)), ((0, 5), (1, 5)), ((2, 9000), (2, 1))]:
        compiled.check({"a": operand(*a), "b": operand(*b)}, tolerance=0)


def test_casts(target, rng):
    codes = {"bool": 9, "uint8": 2, "int16": 5, "int64": 7, "float32": 1, "float64": 11}
    codes |= {"float16": 10} if target.converts_float16 else {}
    for source in ("bool", "uint8", "int64", "float32"):
        nodes = [helper.make_node("Cast", ["x"], [name], to=code) for name, code in codes.items()]
        feed = {"x": (rng.random(37) * 200 * rng.integers(0, 2, 37)).astype(source)}
        Compiled(make_model(nodes, feed, list(codes), dynamic=True), target).check(feed, tolerance=0)


@pytest.mark.parametrize("axes", [(2,), (0,), (1, 2), (0, 2), (0, 1, 2)], ids=str)
def test_reductions(target, rng, axes):
    op_types = ["ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceL2", "ReduceLogSumExp"]
    nodes = [helper.make_node(op, ["x", "axes"], [op], keepdims=int(rng.integers(2))) for op in op_types]
    compiled = Compiled(make_model(nodes, {"x": normal(rng, 1, 1, 1)}, op_types, {"axes": axes}, dynamic=True), target)
    for shape in SHAPES:
        compiled.check({"x": 1 + normal(rng, *shape)})
        compiled.check({"x": spoiled(rng, 1 + normal(rng, *shape))})


NORMALISATIONS = {
    "softmax": "y = Softmax(x)",
    "softmax down": "y = Softmax<axis=1>(x)",
    "log softmax": "y = LogSoftmax(x)",
    "layer": "y = LayerNormalization(x, one, one)",
    "layer over two axes": "y = LayerNormalization<axis=1>(x, one)",
    "lp": "y = LpNormalization(x)",
    "spelt out": """m = ReduceMean(x, last) d = Sub(x, m) p = Mul(d, d) v = ReduceMean(p, last) e = Add(v, one)
        s = Sqrt(e) y = Div(d, s)""",
}


@pytest.mark.parametrize("body", NORMALISATIONS.values(), ids=NORMALISATIONS)
def test_normalisations_of_rows(target, rng, body):
    model = parse_model(f"g (float[A,B,C] x) => (float[A,B,C] y) {{ {body} }}", one=np.float32([1]), last=[-1])
    compiled = Compiled(model, target)
    for shape in SHAPES:
        compiled.check({"x": 3 * normal(rng, *shape)})
        compiled.check({"x": spoiled(rng, normal(rng, *shape))})


@pytest.mark.parametrize("body", [
    "y = InstanceNormalization(t, a, b)",
    "y = GroupNormalization<num_groups=3>(t, a, b)",
    "y = BatchNormalization(t, a, b, b, a)",
])  # fmt: skip
@pytest.mark.parametrize("order", ["0,1,2,3", "0,3,1,2"])
def test_normalisations_of_channels_in_either_layout(target, rng, body, order):
    dims = "N,18,H,W" if order == "0,1,2,3" else "N,H,W,18"
    text = f"g (float[{dims}] x) => (float[N,18,H,W] y) {{ t = Transpose<perm=[{order}]>(x) {body} }}"
    compiled = Compiled(parse_model(text, a=1 + rng.random(18, np.float32), b=normal(rng, 18)), target)
    for n, h, w in [(2, 5, 7), (0, 2, 2), (1, 33, 40)]:
        x = normal(rng, n, 18, h, w) if order == "0,1,2,3" else normal(rng, n, h, w, 18)
        compiled.check({"x": x})
        compiled.check({"x": spoiled(rng, x)})


LOOKUPS = {
    "rows": ("Gather", {}, (9, 37), (2, 5), 9),
    "columns": ("Gather", {"axis": 1}, (3, 9), (37,), 9),
    "one row": ("Gather", {"axis": 1}, (2, 9, 17), (), 9),
    "elements": ("GatherElements", {"axis": 1}, (4, 9), (3, 37), 9),
    "tuples": ("GatherND", {}, (5, 5, 19), (3, 4, 2), 5),
    "tuples by batch": ("GatherND", {"batch_dims": 1}, (3, 5, 19), (3, 4, 1), 5),
}


@pytest.mark.parametrize(("op_type", "attributes", "data", "shape", "size"), LOOKUPS.values(), ids=LOOKUPS)
def test_lookups_check_every_index(target, rng, op_type, attributes, data, shape, size):
    indices = np.asarray(rng.integers(-size, size, shape))
    model, feed = node_model(op_type, [spoiled(rng, normal(rng, *data)), indices], attributes)
    compiled = Compiled(model, target)
    compiled.check(feed, tolerance=0)
    for bad in (size, -size - 1, 2**63 - 1, -(2**63)):
        indices.reshape(-1)[-1] = bad
        with refused(Status.INVALID_VALUE, "'node'", f"index {bad} ", f"size {size}"):
            compiled.run(feed)


def test_integer_division_by_zero_is_refused(target):
    model, feed = node_model("Div", [np.arange(40), np.arange(40) - 33])
    with refused(Status.INVALID_VALUE, "'node' (Div)", "division by zero"):
        Compiled(model, target).run(feed)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(target, rng, mode):
    pads = np.array([0, 2, -1, 1, 0, 19])
    model, _ = node_model(
        "Pad", [normal(rng, 1, 1, 1), pads, np.float32(7)], {"mode": mode}, constants=(1, 2), dynamic=True
    )
    compiled = Compiled(model, target)
    for shape in [(2, 3, 37), (1, 1, 2)]:
        compiled.check({"in0": spoiled(rng, normal(rng, *shape))}, tolerance=0)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", ["half_pixel", "align_corners"])
def test_resize(target, rng, mode, transformation):
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
    inputs = [normal(rng, 1, 1, 1, 1), None, np.float32([1, 1, 0.75, 2.5])]
    compiled = Compiled(node_model("Resize", inputs, attributes, constants=(2,), dynamic=True)[0], target)
    for shape in [(2, 3, 9, 15), (1, 1, 2, 1), (0, 2, 4, 4)]:
        compiled.check({"in0": normal(rng, *shape)})


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_quantizers_are_exact(target, rng, dtype):
    text = """g (float[A,3,B] x) => (float[A,3,B] y, uint8[A,3,B] d, float s, uint8 z) {
        q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero) d, s, z = DynamicQuantizeLinear(x) }"""
    compiled = Compiled(parse_model(text, scale=np.float32([0.5, 0.01, 0.3]), zero=np.array([0, 5, 99], dtype)), target)
    for x in (np.round(8 * normal(rng, 2, 3, 37)) / 4, normal(rng, 0, 3, 4), np.zeros((1, 3, 5), np.float32)):
        compiled.check({"x": x}, tolerance=0)
        compiled.check({"x": spoiled(rng, x)}, tolerance=0)


@pytest.mark.parametrize(
    ("op_type", "exact"), [("Exp", np.exp), ("Log", np.log), ("Erf", scipy.special.erf), ("Tanh", np.tanh)]
)
def test_the_stated_error_of_the_vector_functions(target, op_type, exact):
    x = np.arange(0x00800000, 0x7F800000, 4099, dtype=np.uint32).view(np.float32)  # Across all normal numbers.
    x = x if op_type == "Log" else np.concatenate([x[x < 87], -x[x < 87]])
    (got,) = Compiled(fan_out([op_type], {"x": x}), target).run({"x": x})
    np.testing.assert_allclose(got, exact(x.astype(np.float64)), rtol=5e-7)


def test_the_mean_of_a_very_long_row_does_not_drift(target):
    model = parse_model("g (float[N] x) => (y) { y = ReduceMean(x) }")
    (mean,) = Compiled(model, target).run({"x": np.full(8_000_000, 0.1, np.float32)})
    np.testing.assert_allclose(mean, [0.1], rtol=5e-6)
