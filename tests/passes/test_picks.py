import random

import numpy as np
import pytest

from benchmarks.models import MODELS
from foxfire import Status
from foxfire.analysis.shapes import analyze
from foxfire.graph.loader import load
from foxfire.passes import optimize
from tests.shapes.random_models import RandomModel, feed_of, interpret, picked
from tests.support.graphs import parse_model, refused, run_model
from tests.support.oracle import assert_model_matches, assert_same, normal

WEIGHTS = {name: normal(8, 8, seed=seed) / 3 for seed, name in enumerate(["wq", "wk", "wv", "wo"])} | {
    "gain": normal(8),
    "heads": [-1, 4],
    "flat": [-1, 8],
    "one": [1],
    "last": [-1],
    "end": [2**63 - 1],
}
LAYER = """
    n = LayerNormalization(x, gain) rows = Shape<end=2>(n) split = Concat<axis=0>(rows, heads)
    [query] q = MatMul(n, wq) qs = Reshape(q, split) qh = Transpose<perm=[0,2,1,3]>(qs)
    [key] k = MatMul(n, wk) ks = Reshape(k, split) kh = Transpose<perm=[0,2,3,1]>(ks)
    [value] v = MatMul(n, wv) vs = Reshape(v, split) vh = Transpose<perm=[0,2,1,3]>(vs)
    square = MatMul(vh, kh) mask = Trilu(square)
    [scores] s = MatMul(qh, kh) masked = Add(s, mask) p = Softmax(masked) [mix] o = MatMul(p, vh)
    ot = Transpose<perm=[0,2,1,3]>(o) of = Reshape(ot, flat) [out] g = Gemm(of, wo)
    size = Shape<end=2>(ot) back = Concat<axis=0>(size, last) r = Reshape(g, back) h = Add(r, x)
"""
PICKS = {
    "the first token": "i = Constant<value_int=0>() y = Gather<axis=1>(h, i)",
    "the third token": "i = Constant<value_ints=[2]>() y = Gather<axis=1>(h, i)",
    "the last token, by Slice": "y = Slice(h, last, end, one)",
}


def layer(pick, outputs="y"):
    return parse_model(f"g (float[B,S,8] x) => ({outputs}) {{ {LAYER} {pick} }}", **WEIGHTS)


def one_row_products(function):
    """The names of the products that are left with one row for each example."""
    shapes = analyze(function)
    batch = shapes[function.graph.inputs[0]].shape[0]
    products = (node for node in function.graph if node.op_type in ("MatMul", "Gemm"))
    return [node.name for node in products if shapes[node.outputs[0]].shape[-2] in (1, batch)]


@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
def test_one_query_attends_to_all_keys(backend, pick):
    assert one_row_products(optimize(load(layer(pick)))) == ["query", "scores", "mix", "out"]
    for shape in (2, 5, 8), (1, 3, 8):
        assert_model_matches(layer(pick), {"x": normal(*shape)}, backend)


def test_a_value_that_is_also_an_output_stays_whole():
    for outputs in "y, p", "y, masked":
        model = layer(PICKS["the first token"], outputs)
        assert one_row_products(optimize(load(model))) == ["mix", "out"]  # Only what comes after it.
        assert_model_matches(model, {"x": normal(2, 5, 8)})


def test_a_position_beyond_the_end_is_still_an_error(backend):
    with refused(Status.INVALID_VALUE):
        run_model(layer(PICKS["the third token"]), {"x": normal(1, 2, 8)}, backend)


def test_lengths_that_disagree_are_still_an_error(backend):
    body = "p = MatMul(a, wq) h = Add(p, b) i = Constant<value_int=0>() y = Gather<axis=1>(h, i)"
    model = parse_model(f"g (float[1,S,8] a, float[1,T,8] b) => (y) {{ {body} }}", **WEIGHTS)
    with refused(Status.MISMATCHING_SHAPE):
        run_model(model, {"a": normal(1, 2, 8), "b": normal(1, 3, 8)}, backend)


FIRST = "i = Constant<value_int=0>()"
# The inputs, and a body in which moving the pick is easy to get wrong.
TRAPS = {
    "a Squeeze without axes": (
        {"x": (3, 1, 8)},
        f"p = MatMul(x, wq) s = Squeeze(p) {FIRST} y = Gather(s, i) z = Neg(x)",
    ),
    "a size read after two moves": (
        {"x": ("B", "S", 8)},
        f"""s = Shape(x) r = Reshape(x, flat) p = MatMul(r, wq) b = Reshape(p, s) {FIRST} y = Gather<axis=1>(b, i)
        u = Relu(x) f = Reshape(u, flat) q = MatMul(f, wk) k = Shape(q) t = Gather(q, i) z = Expand(t, k)""",
    ),
    "a -1 that takes in a broadcast batch": (
        {"x": ("One", "S", 8), "more": ("B", "S", 8)},
        f"""t = Add(x, more) p = MatMul(t, wq) s = Shape<end=2>(x) c = Concat<axis=0>(s, last) r = Reshape(p, c)
        n = Softmax(r) {FIRST} y = Gather<axis=1>(n, i) z = Shape(n)""",
    ),
    "the last position of none": (
        {"x": ("B", "Zero", 8)},
        "p = MatMul(x, wq) s = Shape<end=2>(x) c = Concat<axis=0>(s, last) y = Slice(p, last, end, one) z = Neg(c)",
    ),
    "a computed 0 that copies the picked axis": (
        {"x": ("Zero", "Zero", 8)},
        f"""f = Reshape(x, flat) p = MatMul(f, wq) s = Shape(x) r = Reshape(p, s) {FIRST} y = Gather<axis=2>(r, i)
        z = Neg(x)""",
    ),
    "a scale for each position": (
        {"x": (1, 8, 8)},
        """p = MatMul(x, wq) n = com.microsoft.SkipSimplifiedLayerNormalization(p, x, wk)
        i = Constant<value_int=2>() y = Gather<axis=1>(n, i) z = Neg(x)""",
    ),
}


@pytest.mark.parametrize(("inputs", "body"), TRAPS.values(), ids=TRAPS)
def test_the_answer_is_that_of_the_graph_as_written(backend, inputs, body):
    signature = ", ".join(f"float[{','.join(map(str, dims))}] {name}" for name, dims in inputs.items())
    model = parse_model(f"g ({signature}) => (y, z) {{ {body} }}", **WEIGHTS)
    model.opset_import.add(domain="com.microsoft", version=1)
    sizes = {"Zero": 0, "One": 1, "B": 2, "S": 3}
    feed = {name: normal(*(sizes.get(dim, dim) for dim in dims)) for name, dims in inputs.items()}
    assert_same(run_model(model, feed, backend), run_model(model, feed, "reference"))


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_keep_their_answers(seed):
    rng, fired = random.Random(seed), 0
    for _ in range(12):
        model = RandomModel(rng, 6)
        for name in list(model.shapes)[3:]:
            function = model.function(picked(model, name))
            optimized = optimize(function)
            fired += any(node.name.endswith("/Gather") for node in optimized.graph)
            for feed in (feed_of(2, 3), feed_of(1, 1), feed_of(3, 4)):
                if expected := interpret(function, feed):
                    np.testing.assert_allclose(interpret(optimized, feed), expected, rtol=1e-3, atol=1e-3)
    assert fired


@pytest.mark.models
@pytest.mark.parametrize("name", ["distilbert", "vit"])
def test_the_last_layer_of_a_classifier(name):
    function = optimize(load(MODELS[name].path, weights=False))
    operators = {node.name: node.op_type for node in function.graph}
    # The query, both of attention's, the projection and the two of the feed-forward block.
    assert [operators[each] for each in one_row_products(function)].count("MatMul") == 6
