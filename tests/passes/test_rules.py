from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

import foxfire
from foxfire import Status
from foxfire.backends import create_backend
from foxfire.context import RunContext
from foxfire.graph.function import origins
from foxfire.graph.loader import load
from foxfire.graph.writer import to_proto
from foxfire.operators import record
from foxfire.passes import optimize
from tests.support.graphs import define, doubling, make_model, parse_model, refused, run_model

X = {"x": np.array([[1, -2], [3, 4]], np.float32)}
WEIGHTS = {
    "small": np.float32([10, 20]),
    "large": np.arange(2000, dtype=np.float32).reshape(1000, 2),
    "half": np.ones((2, 1000), np.float16),
    "codes": np.ones((2, 1000), np.int8),
    "scale": np.float32(0.5),
    "zero": np.array(0),
    "one": np.array(1),
    "wide": np.array([1000, 2]),
    "yes": np.array(True),
}


def graph(body, outputs="y", functions=""):
    return parse_model(f"g (float[N,2] x) => ({outputs}) {{ {body} }} {functions}", **WEIGHTS)


def run_as_written(function, feed):
    names = [spec.name for spec in function.outputs]
    return list(
        create_backend("interpreter", 1)
        .compile(replace(function, as_written=True))
        .run(feed, names, RunContext())
        .values()
    )


def op_types(function):
    return " ".join(node.op_type for node in function.graph)


BRANCHES = "<then_branch = t () => (r) { r = Neg(x) }, else_branch = e () => (s) { s = Abs(x) }>"
# A graph, and the operators that remain of it.
REWRITES = {
    "dead code": ("d = Neg(x) e = Exp(d) y = Abs(x)", "Abs"),
    "small constants": ("a = Neg(small) b = Mul(a, small) y = Add(x, b)", "Add"),
    "a transposed weight": ("t = Transpose(large) s = Mul(t, scale) y = MatMul(x, s)", "MatMul"),
    "a widening Cast": ("w = Cast<to = 1>(half) y = MatMul(x, w)", "Cast MatMul"),
    "DequantizeLinear": ("w = DequantizeLinear(codes, scale) y = MatMul(x, w)", "DequantizeLinear MatMul"),
    "a widening Expand": ("w = Expand(small, wide) y = Gemm<transB = 1>(x, w)", "Expand Gemm"),
    "a small part of a weight": ("w = Gather(large, one) y = Add(x, w)", "Gather Add"),
    "a fixed dimension": ("s = Shape(x) n = Gather(s, one) f = Cast<to = 1>(n) y = Mul(x, f)", "Mul"),
    "a free dimension": ("s = Shape(x) y = Gather(s, zero)", "Shape Gather"),
    "a constant If": (f"y = If(yes) {BRANCHES}", "Neg"),
    "an If on a dimension": (f"s = Shape(x) n = Gather(s, one) c = Equal(n, one) y = If(c) {BRANCHES}", "Abs"),
    "twins": ("a = Exp(x) b = Exp(x) c = Neg(a) d = Neg(b) y = Add(c, d)", "Exp Neg Add"),
    "not twins": ("a = Elu<alpha = 1.0>(x) b = Elu<alpha = 2.0>(x) y = Add(a, b)", "Elu Elu Add"),
    "nodes that do nothing": ("a = Identity(x) b = Dropout(a) c = Cast<to = 1>(b) y = Neg(c)", "Neg"),
    "an output that is an input": ("a = Dropout(x) y = CastLike(a, x)", "Identity"),
}


@pytest.mark.parametrize(("body", "remaining"), REWRITES.values(), ids=REWRITES)
def test_a_rewrite_keeps_the_answer_and_needs_no_weights(body, remaining):
    function = load(graph(body))
    written = op_types(function)
    optimized = optimize(function)
    assert op_types(optimized) == op_types(optimize(load(graph(body), weights=False))) == remaining
    assert op_types(function) == written
    assert optimized.outputs == function.outputs
    assert {name for node in optimized.graph for name in origins(node)} <= {node.name for node in function.graph}
    np.testing.assert_array_equal(run_as_written(optimized, X)[0], run_as_written(function, X)[0], strict=True)


def test_random_twins_are_not_merged_even_inside_branches():
    branch = "t () => (r) { r = RandomUniformLike(x) }"
    either = f"If(c) <then_branch = {branch}, else_branch = {branch}>"
    body = f"a = RandomUniformLike(x) b = RandomUniformLike(x) y = Sub(a, b) p = {either} q = {either} z = Sub(p, q)"
    model = parse_model(f"g (float[2,2] x, bool c) => (y, z) {{ {body} }}")
    assert all(difference.any() for difference in run_model(model, X | {"c": np.array(True)}))


def test_twins_are_merged_inside_a_body():
    body = "b (i, c, v) => (c, w) { p = Exp(x) q = Exp(x) s = Add(p, q) w = Add(v, s) }"
    optimized = optimize(load(graph(f"e = Exp(x) y = Loop(one, yes, e) <body = {body}>")))
    assert [node.op_type for node in optimized.graph[-1].attributes["body"].value] == ["Add", "Add"]
    np.testing.assert_allclose(run_as_written(optimized, X)[0], 3 * np.exp(X["x"]), rtol=1e-6)


def test_merged_nodes_keep_their_origins_and_kept_ones_stay_apart():
    function = load(graph("[first] a = Exp(x) [second] b = Exp(x) [sum] y = Add(a, b)"))
    assert [origins(node) for node in optimize(function).graph] == [("first", "second"), ("sum",)]
    assert op_types(optimize(function, keep=["second"])) == "Exp Exp Add"


def test_a_constant_that_fails_is_an_error_only_if_it_runs():
    branches = (
        "<then_branch = t () => (r) { i = Gather(wide, zero) r = Gather(small, i) }, else_branch = e () => (scale) {}>"
    )
    session = foxfire.Session(parse_model(f"g (bool c) => (y) {{ y = If(c) {branches} }}", **WEIGHTS), "interpreter")
    assert session.run(None, {"c": np.array(False)})[0] == 0.5
    with refused(Status.INVALID_VALUE, "Gather"):
        session.run(None, {"c": np.array(True)})


def test_folding_many_forms_of_one_weight_is_bounded():
    count, weight = 200, np.ones(1 << 20, np.float32)
    nodes = [helper.make_node("Add", ["w", f"c{index}"], [f"y{index}"]) for index in range(count)]
    weights = {"w": weight} | {f"c{index}": np.float32(index) for index in range(count)}
    optimized = optimize(load(make_model(nodes, {}, [node.output[0] for node in nodes], weights)))
    assert sum(value.const_value.nbytes for value in optimized.graph.initializers.values()) < 100 << 20


def test_two_batch_norms_may_share_one_weight(backend):
    model = parse_model(
        """g (float[1,1,1,1] x) => (y, z) {
            a = Conv(x, w) y = BatchNormalization<epsilon = 0.0>(a, three, one, zero, one)
            b = Conv(x, w) z = BatchNormalization<epsilon = 0.0>(b, five, one, zero, one)
        }""",
        w=np.full((1, 1, 1, 1), 2, np.float32),
        **{name: np.float32([value]) for name, value in {"zero": 0, "one": 1, "three": 3, "five": 5}.items()},
    )
    optimized = optimize(load(model))
    assert origins(optimized.graph[0]) == ("Conv_0", "BatchNormalization_1")
    assert op_types(optimized) == "Conv Conv"
    assert [y.item() for y in run_model(model, {"x": np.ones((1, 1, 1, 1), np.float32)}, backend)] == [7, 11]


@pytest.mark.parametrize(("channels", "outputs"), [(4, "y"), (1100, "y"), (4, "y, c")])
def test_batch_norm_folds_into_a_convolution_that_nothing_else_reads(channels, outputs):
    random = np.random.default_rng(0)
    shapes = {"w": (channels, 2, 3, 3)} | dict.fromkeys(("b", "scale", "bias", "mean", "var"), channels)
    weights = {name: random.uniform(0.5, 2, shape).astype(np.float32) for name, shape in shapes.items()}
    nodes = "c = Conv<pads = [1, 1, 1, 1]>(x, w, b) y = BatchNormalization(c, scale, bias, mean, var)"
    model = parse_model(f"g (float[1,2,3,3] x) => ({outputs}) {{ {nodes} }}", **weights)
    assert op_types(optimize(load(model, weights=False))) == ("Conv" if outputs == "y" else "Conv BatchNormalization")
    feed = {"x": random.uniform(0, 1, (1, 2, 3, 3)).astype(np.float32)}
    np.testing.assert_allclose(run_model(model, feed)[0], run_as_written(load(model), feed)[0], rtol=1e-5)


SCALE = define("Scale <by: float = 2.0> (p) => (q)", "f = Constant<value_float: float = @by>() q = Mul(p, f)")
CALLS = {
    "attributes and defaults": ("a = test.Scale<by = 3.0>(x) y = test.Scale(a)", SCALE, 6 * X["x"]),
    "nested calls": (
        "y = test.Outer<factor = 5.0>(x)",
        define("Outer <factor> (p) => (q)", "q = test.Scale<by: float = @factor>(p)") + SCALE,
        5 * X["x"],
    ),
    "an attribute left out": (
        "y = test.F(x)",
        define("F <slope> (p) => (q)", "q = LeakyRelu<alpha: float = @slope>(p)"),
        [[1, -0.02], [3, 4]],
    ),
    "an input left out": (
        "y = test.F(x, scale)",
        define("F (p, a, b) => (q)", "q = Clip(p, a, b)"),
        [[1, 0.5], [3, 4]],
    ),
    "an output left out": ("y = test.F(x)", define("F (p) => (q, r)", "q = Neg(p) r = Exp(p)"), -X["x"]),
    "an output that is an input": ("y = test.F(x)", define("F (p) => (p)", ""), X["x"]),
    "another opset": ("y = test.F(x)", define("F (p) => (q)", "q = ReduceSum<axes = [0]>(p)", 11), [[4, 2]]),
    "a call in a loop": (
        "y = Loop(two, yes, x) <body = b (i, c, v) => (c, w) { w = test.Scale(v) }> two = Add(one, one)",
        SCALE,
        4 * X["x"],
    ),
    "a branch in a function": (
        "s = ReduceMax<keepdims = 0>(x) c = Greater(s, scale) a = test.F(x, c) y = test.F(a, c)",
        define("F (x, c) => (q)", f"q = If(c) {BRANCHES}"),
        X["x"],
    ),
}


@pytest.mark.parametrize(("body", "functions", "expected"), CALLS.values(), ids=CALLS)
def test_local_functions(backend, body, functions, expected):
    np.testing.assert_allclose(run_model(graph(body, functions=functions), X, backend)[0], expected, rtol=1e-6)


BAD_FUNCTIONS = {
    "recursion": (
        define("F0 (p) => (q)", "q = test.G(p)") + define("G (p) => (q)", "q = test.F0(p)"),
        Status.INVALID_MODEL,
        "F0 -> G -> F0",
    ),
    "a billion nodes": (doubling(30), Status.NO_SYSTEM_RESOURCES, "max_nodes"),
    "too deep": (doubling(40), Status.NO_SYSTEM_RESOURCES, "max_nesting"),
    "a type": (
        define("F0 (p) => (q)", "[inner] q = Not(p)"),
        Status.UNSUPPORTED_DATATYPE,
        "node 'call' (F0): its part 'inner'",
    ),
    "the result's type": (define("F0 (p) => (q)", "q = Shape(p)"), Status.MISMATCHING_DATATYPE, "declared as"),
    "an operator": (define("F0 (p) => (q)", "q = Frob(p)"), Status.UNSUPPORTED_OPERATOR, "node 'call' (F0): unknown"),
}


@pytest.mark.parametrize(("functions", "status", "cause"), BAD_FUNCTIONS.values(), ids=BAD_FUNCTIONS)
def test_a_bad_function_is_refused(functions, status, cause):
    with refused(status, cause):
        foxfire.Session(graph("[call] y = test.F0(x)", "float[N,2] y", functions), "interpreter")


@pytest.mark.parametrize("call", ["Softsign(x)", "Elu(x)", "Gelu(x)", "LayerNormalization(x, small)"])
def test_an_operator_without_a_kernel_runs_as_its_body(monkeypatch, call):
    model, op_type = graph(f"y = {call}"), call.partition("(")[0]
    record.all_operators()
    monkeypatch.delitem(record._OPERATORS, ("", op_type))
    assert op_type not in op_types(optimize(load(model))).split()
    np.testing.assert_allclose(run_model(model, X)[0], run_model(model, X, "oracle")[0], rtol=1e-5)


def random_model(random):
    """Operators on [rows, 40] matrices, with twins, constants, dimensions, branches and calls for passes to find."""
    weights = {
        "w": random.standard_normal((40, 40), np.float32) / 6,
        "v": random.standard_normal((40, 40), np.float32) / 6,
        "r": random.standard_normal((1, 40), np.float32),
        "zero": np.array(0),
        "one": np.array(1),
        "two": np.array(2),
    }
    rows, squares, lines = ["x", "r"], ["w", "v"], []
    for index in range(random.integers(4, 20)):
        (a, b), (m, n), y = random.choice(rows, 2), random.choice(squares, 2), f"y{index}"
        unary, axis = random.choice(["Neg", "Tanh", "Identity", "Dropout", "Relu"]), random.choice(["zero", "one"])
        size = f"s{y} = Shape({a}) d{y} = Gather(s{y}, {axis})"
        branches = f"""then_branch = t () => (t{y}) {{ t{y} = {unary}({b}) }},
            else_branch = e () => (e{y}) {{ e{y} = Identity({a}) }}"""
        body = f"""b (int64 i{y}, bool c{y}, float[] p{y}) => (bool k{y}, float[] q{y})
            {{ k{y} = Identity(c{y}) u{y} = Transpose({m}) q{y} = MatMul(p{y}, u{y}) }}"""
        choices = [
            (rows, f"{y} = {unary}({a})"),
            (rows, f"{y} = {random.choice(['Add', 'Sub', 'Max'])}({a}, {b})"),
            (rows, f"p{y} = Sin({a}) q{y} = Sin({a}) {y} = Mul(p{y}, q{y})"),
            (rows, f"{y} = MatMul({a}, {m})"),
            (rows, f"{y} = test.Scale<by = 0.5>({a})"),
            (rows, f"{size} f{y} = CastLike(d{y}, {b}) {y} = Div({b}, f{y})"),
            (rows, f"{size} c{y} = Greater(d{y}, one) {y} = If(c{y}) <{branches}>"),
            (
                rows,
                f'{y} = Loop(two, "", {a}) <body = {body}>',
            ),
            (squares, f"{y} = {random.choice(['Transpose', 'Neg', 'Identity'])}({m})"),
            (squares, f"{y} = {random.choice(['Sub', 'Mul'])}({m}, {n})"),
        ]
        pool, line = choices[random.integers(len(choices))]
        pool.append(y)
        lines.append(line)
    outputs = {f"y{index}" for index in (len(lines) - 1, *random.integers(len(lines), size=3))}
    typed = ", ".join(f"float[?,?] {name}" for name in sorted(outputs))
    return parse_model(f"g (float[N,40] x) => ({typed}) {{ {' '.join(lines)} }} {SCALE}", **weights)


@pytest.mark.parametrize("seed", range(60))
def test_no_pass_changes_an_answer(seed):
    random = np.random.default_rng(seed)
    model = random_model(random)
    optimized = optimize(load(model))
    assert op_types(optimized) == op_types(optimize(load(model, weights=False)))
    feed = {"x": random.standard_normal((random.integers(1, 4), 40), np.float32)}
    expected = run_model(model, feed, "oracle")
    # Written out, the result must also be a graph that another runtime accepts.
    for results in (run_as_written(optimized, feed), run_model(to_proto(optimized), feed, "oracle")):
        for got, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
