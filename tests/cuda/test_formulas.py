"""Elementwise operators, copies, lookups, reductions and pools against the interpreter."""

import numpy as np
import pytest
from onnx import helper

from foxfire import Status, Support
from foxfire.compiler.run.machine import UnplannedError
from tests.cpu.test_formulas import BINARY, EDGES, LOOKUPS, NORMALISATIONS, UNARY, fan_out
from tests.cpu.test_random_graphs import random_model
from tests.cpu.test_windows import POOLS
from tests.cuda.support import Compiled, assert_compiles
from tests.support.cpu import codes, normal, spoiled
from tests.support.graphs import make_model, node_model, parse_model, refused

slow = pytest.mark.slow
SHAPES = [(2, 3, 37), (1, 1, 1), (3, 0, 5), (2, 3, 0), (1, 5, 300)]
TYPES = {"bool": 9, "uint8": 2, "int8": 3, "uint16": 4, "int32": 6, "int64": 7, "float16": 10, "float32": 1}
REDUCTIONS = ["ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceLogSumExp"]


@pytest.mark.parametrize("dtype", ["float32", *(pytest.param(each, marks=slow) for each in ("float16", "float64"))])
def test_unary_operators_keep_each_element_accurate(rng, dtype):
    with np.errstate(over="ignore"):
        x = np.concatenate([EDGES, [-0.5, -1.5, 8388607.5, 0.02, 0.24, 0.26], 4 * normal(rng, 70)]).astype(dtype)
    op_types = UNARY if dtype == "float32" else ["Round", "Tanh", "Sqrt", "Exp", "IsNaN", "Sign", "Relu", "Neg"]
    compiled = Compiled(fan_out(op_types, {"x": x}))
    # A card's exp loses a little with each doubling of its argument.
    rtol = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-13}[dtype]
    for name, got, expected in zip(op_types, compiled.run({"x": x}), compiled.expected({"x": x}), strict=True):
        atol = 1e-6 if name in ("Gelu", "HardSigmoid", "HardSwish") else 1e-37
        np.testing.assert_allclose(got, expected, rtol=rtol, atol=atol, strict=True, err_msg=name)


@pytest.mark.parametrize(
    "dtype", ["float32", "int64", *(pytest.param(each, marks=slow) for each in ("int8", "uint16"))]
)
def test_binary_operators_broadcast_at_run_time(rng, dtype):
    def operand(*shape):
        if "float" in dtype:
            return spoiled(rng, normal(rng, *shape, dtype=dtype))
        bounds = np.iinfo(dtype)
        return rng.choice(np.array([bounds.min or 7, bounds.max, -1 if bounds.min else 2, 1, 3, 100], dtype), shape)

    op_types = BINARY if dtype == "float32" else ["Sub", "Mul", "Div", "Max", "Less"]
    compiled = Compiled(fan_out(op_types, {"a": operand(1, 1), "b": operand(1, 1)}))
    for a, b in [((3, 137), (3, 137)), ((9, 1), (1, 21)), ((0, 5), (1, 5))]:
        compiled.check({"a": operand(*a), "b": operand(*b)}, tolerance=0)


def test_pow_has_the_special_cases_of_c():
    numbers = np.float32([0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 7, 10, 2**25, np.inf, -np.inf, np.nan])
    feed = {"x": np.repeat(numbers, len(numbers)), "y": np.tile(numbers, len(numbers))}
    (got,) = Compiled(fan_out(["Pow"], feed)).run(feed)
    with np.errstate(all="ignore"):
        expected = (feed["x"].astype(np.float64) ** feed["y"]).astype(np.float32)
    np.testing.assert_array_equal(got, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(got[~np.isnan(got)]), np.signbit(expected[~np.isnan(got)]))


def casts(x):
    nodes = [helper.make_node("Cast", ["x"], [name], to=code) for name, code in TYPES.items()]
    return make_model(nodes, {"x": x}, list(TYPES), dynamic=True)


@pytest.mark.parametrize(
    "source", ["float32", *(pytest.param(each, marks=slow) for each in ("bool", "int64", "float16"))]
)
def test_casts(rng, source):
    x = (rng.random(37) * 127 * rng.integers(0, 2, 37)).astype(source)
    Compiled(casts(x)).check({"x": x}, tolerance=0)


def test_a_float_that_no_integer_holds_becomes_the_lowest():
    x = np.float32([np.nan, np.inf, -np.inf, 3e9, -2.9])
    (got,) = Compiled(node_model("Cast", [x], {"to": TYPES["int32"]})[0]).run({"in0": x})
    assert got.tolist() == [-(2**31)] * 4 + [-2]


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(("shape", "perm"), [((2, 37, 41), (0, 2, 1)), ((5, 3, 7), (2, 0, 1)), ((3, 2, 96), (1, 0, 2))])
def test_transposed_copies(rng, shape, perm, is_dynamic):
    model, feed = node_model("Transpose", [codes(rng, np.int16, *shape)], {"perm": perm}, dynamic=is_dynamic)
    Compiled(model).check(feed)


def reductions(x, axes, op_types=REDUCTIONS, is_dynamic=True):
    nodes = [helper.make_node(op, ["x", "axes"], [op], keepdims=index % 2) for index, op in enumerate(op_types)]
    return make_model(nodes, {"x": x}, op_types, {"axes": axes}, dynamic=is_dynamic)


@pytest.mark.parametrize(
    "axes", [(2,), (0,), *(pytest.param(each, marks=slow) for each in [(0, 2), (0, 1, 2)])], ids=str
)
def test_reductions(rng, axes):
    compiled = Compiled(reductions(normal(rng, 1, 1, 1), axes, REDUCTIONS[:4]))
    for shape in SHAPES[:4]:
        compiled.check({"x": 1 + normal(rng, *shape)})
    compiled.check({"x": spoiled(rng, 1 + normal(rng, 2, 3, 7))})


@slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
@pytest.mark.parametrize(("shape", "axis"), [((2, 9001), 1), ((140001,), 0), ((20001, 3), 0)], ids=str)
def test_long_reductions_of_a_known_size(rng, shape, axis, dtype):
    x = (3 * normal(rng, *shape)).astype(dtype)
    Compiled(reductions(x, [axis], REDUCTIONS[:2], is_dynamic=False)).check({"x": x})


def test_few_deep_rows_are_shared_among_programs(rng):
    compiled = Compiled(parse_model("g (float[N,H,W,3] x) => (y) { y = ReduceSum<keepdims=0>(x, axes) }", axes=[1, 2]))
    assert [step.call.kernel.name for step in compiled.steps].count("rows") == 2
    for shape in [(1, 41, 43, 3), (2, 1, 1, 3), (2, 0, 5, 3), (0, 2, 2, 3)]:
        compiled.check({"x": 1 + normal(rng, *shape)})


def test_a_row_too_long_for_32_bits_has_no_plan():
    text = "g (int8[1] x, int8[A] a, int8[B] b) => (y) { m = Shape(a) n = Shape(b) size = Mul(m, n) "
    compiled = Compiled(parse_model(text + "row = Expand(x, size) y = ArgMax(row) }"))
    with pytest.raises(UnplannedError):
        compiled.run({"x": np.int8([1]), "a": np.zeros(1 << 16, np.int8), "b": np.zeros(1 << 15, np.int8)})


@slow
def test_the_mean_of_a_long_row_does_not_drift():
    model = parse_model("g (float[N] x) => (y) { y = ReduceMean(x) }")
    (mean,) = Compiled(model).run({"x": np.full(1_200_000, 0.1, np.float32)})
    np.testing.assert_allclose(mean, [0.1], rtol=5e-6)


@pytest.mark.parametrize("width", ["C", "37"])
@pytest.mark.parametrize(
    "name", [name if name in ("softmax", "layer") else pytest.param(name, marks=slow) for name in NORMALISATIONS]
)
def test_normalisations_of_rows(rng, name, width):
    text = f"g (float[A,B,{width}] x) => (y) {{ {NORMALISATIONS[name]} }}"
    compiled = Compiled(parse_model(text, one=np.float32([1]), last=[-1]))
    for shape in SHAPES if width == "C" else [(5, 7, 37), (0, 1, 37)]:
        compiled.check({"x": 3 * normal(rng, *shape)})
    compiled.check({"x": spoiled(rng, normal(rng, 2, 3, 37))})


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op_type", ["ArgMax", pytest.param("ArgMin", marks=slow)])
def test_positions_of_extremes(rng, op_type, axis):
    x = spoiled(rng, np.round(normal(rng, 9, 37)))
    model, feed = node_model(op_type, [x], {"axis": axis, "select_last_index": axis}, dynamic=True)
    Compiled(model).check(feed)


def totals(x, axis, flag):
    attributes = {"exclusive": flag, "reverse": flag}
    return node_model("CumSum", [x, np.int64(axis)], attributes, constants=[1], dynamic=True)[0]


@pytest.mark.parametrize(("dtype", "axis", "flag"), [("float32", 1, 0), ("int64", 1, 1), ("float16", 0, 1)])
def test_running_totals(rng, dtype, axis, flag):
    compiled = Compiled(totals(np.zeros((1, 1), dtype), axis, flag))
    for shape in [(3, 300), (70, 3), (1, 1), (0, 2), (2, 0)]:
        compiled.check({"in0": (3 * normal(rng, *shape)).astype(dtype)})


@pytest.mark.parametrize(("op_type", "attributes", "data", "shape", "size"), LOOKUPS.values(), ids=LOOKUPS)
def test_lookups_check_every_index(rng, op_type, attributes, data, shape, size):
    good = np.asarray(rng.integers(-size, size, shape))
    model, feed = node_model(op_type, [spoiled(rng, normal(rng, *data)), good], attributes)
    compiled = Compiled(model)
    for bad in (size, -size - 1, 2**32, -(2**63)):
        indices = good.copy()
        indices.reshape(-1)[-1] = bad
        with refused(Status.INVALID_VALUE, "'node'", f"index {bad} ", f"size {size}"):
            compiled.run(feed | {"in1": indices})
    compiled.check(feed, tolerance=0)


def test_integer_division_by_zero_is_refused():
    model, feed = node_model("Div", [np.arange(40), np.arange(40) - 33])
    with refused(Status.INVALID_VALUE, "'node' (Div)", "division by zero"):
        Compiled(model).run(feed)


def test_positions_are_not_cut_to_32_bits():
    text = """g (float[N] x) => (y) {
        shape = Shape(x) n = Squeeze(shape) limit = Mul(n, step) y = Range(zero, limit, step) }"""
    compiled = Compiled(parse_model(text, zero=np.int64(0), step=np.int64(2**30)))
    assert compiled.run({"x": np.zeros(9, np.float32)})[0].tolist() == [each << 30 for each in range(9)]


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_pad(rng, mode):
    inputs = [normal(rng, 2, 3, 37), np.array([0, 2, -1, 1, 0, 19]), np.float32(7)]
    model, feed = node_model("Pad", inputs, {"mode": mode}, constants=(1, 2), dynamic=True)
    Compiled(model).check(feed, tolerance=0)


@pytest.mark.parametrize("mode", ["nearest", "linear", pytest.param("cubic", marks=slow)])
def test_resize(rng, mode):
    inputs = [normal(rng, 1, 1, 1, 1), None, np.float32([1, 1, 0.75, 2.5])]
    compiled = Compiled(node_model("Resize", inputs, {"mode": mode}, constants=(2,), dynamic=True)[0])
    for shape in [(1, 2, 7, 9), (1, 1, 2, 1), (0, 2, 4, 4)]:
        compiled.check({"in0": normal(rng, *shape)})


def pooled(op_type, attributes, dtype, is_channels_last):
    """In either layout, with an epilogue."""
    rank = len(attributes["kernel_shape"]) + 2
    perm = [0, rank - 1, *range(1, rank - 1)] if is_channels_last else range(rank)
    nodes = [
        helper.make_node("Transpose", ["x"], ["image"], perm=list(perm)),
        helper.make_node(op_type, ["image"], ["pooled"], **attributes),
        helper.make_node("Abs", ["pooled"], ["y"]),
    ]
    return make_model(nodes, {"x": np.zeros([1] * rank, dtype)}, ["y"], dynamic=True)


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("name", [name if name == "padded" else pytest.param(name, marks=slow) for name in POOLS])
def test_pools(rng, name, op_type, is_channels_last):
    attributes = POOLS[name] | ({"count_include_pad": int(is_channels_last)} if op_type == "AveragePool" else {})
    compiled = Compiled(pooled(op_type, attributes, np.float32, is_channels_last))
    sides = (9, 7)[: len(attributes["kernel_shape"])]
    for batch in (1, 0):
        shape = (batch, *sides, 3) if is_channels_last else (2 * batch, 2, *sides)
        compiled.check({"x": spoiled(rng, normal(rng, *shape))})


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_pools_of_narrow_types(rng, dtype):
    x = codes(rng, np.int8, 1, 5, 5, 3).astype(dtype)
    Compiled(pooled("MaxPool", POOLS["padded"], dtype, True)).check({"x": x}, tolerance=0)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "reason"),
    [
        ("Pow", [np.ones(3), np.ones(3)], {}, "float64"),
        ("MaxPool", [np.ones((1, 1, 3), np.float32)], {"kernel_shape": [10**9], "auto_pad": "SAME_UPPER"}, "window"),
    ],
)
def test_what_a_kernel_cannot_do_well_is_declined(op_type, inputs, attributes, reason):
    (verdict,) = Compiled(node_model(op_type, inputs, attributes)[0], [op_type]).assessment.verdicts.values()
    assert verdict.support is not Support.NATIVE
    assert reason in verdict.reason


@slow
@pytest.mark.parametrize("seed", range(4))
def test_random_graph(rng, seed):
    model, shape = random_model(rng)
    Compiled(model).check({"x": normal(rng, 2, *shape)}, tolerance=1e-4)


EVERY_OPERATION = """g (float16[N,5] x, float16[N,5] z, int64[N,5] i, uint8[N,5] u) => (y) {
    a = Pow(x, z) b = Tanh(a) c = Round(b) d = Erf(c) e = Sin(d) f = Cos(e) g = Log(f) h = Sqrt(g) j = Ceil(h)
    k = Max(j, x) l = Min(k, z) m = Clip(l, low, high) n = Div(m, z) o = Cast<to=7>(n) p = Div(o, i)
    q = GatherElements<axis=1>(u, p) r = Div(q, u) s = BitwiseNot(r) t = Less(s, u) v = Not(t) w = IsNaN(x)
    y = Xor(v, w) }"""
COMPILED = {
    "operations": lambda: parse_model(EVERY_OPERATION, low=np.float16(-1), high=np.float16(np.inf)),
    "transposed": lambda: node_model("Transpose", [np.zeros((1, 1), np.float32)], dynamic=True)[0],
    "one index": lambda: node_model("Gather", [np.zeros((9, 1), np.float32), np.int64(1)])[0],
    "held rows": lambda: node_model("Softmax", [np.zeros((3, 8000), np.float32)])[0],
    "strips": lambda: node_model("ArgMax", [np.zeros((1, 1), np.float32)], {"axis": 1}, dynamic=True)[0],
    "shared rows": lambda: reductions(np.zeros((1, 1, 1), np.float32), [0, 1], REDUCTIONS[:1]),
    "totals": lambda: totals(np.zeros((1, 1), np.float32), 0, 0),
    "unrolled pool": lambda: pooled("MaxPool", POOLS["padded"], np.int8, True),
    "wide pool": lambda: pooled("AveragePool", POOLS["wide"], np.float32, False),
}


@slow
@pytest.mark.parametrize("make", COMPILED.values(), ids=COMPILED)
def test_kernels_compile_for_each_card(make):
    assert_compiles(make())
