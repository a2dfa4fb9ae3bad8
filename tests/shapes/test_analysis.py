import random

import numpy as np
import pytest

from benchmarks.models import MODELS
from foxfire import Status
from foxfire.analysis.shapes import analyze
from foxfire.graph.loader import load
from tests.shapes.random_models import RandomModel, feed_of
from tests.shapes.soundness import disagreements
from tests.support.graphs import parse_model


def analysed(signature, body, **weights):
    function = load(parse_model(f"g ({signature}) => (y) {{ {body} }}", **weights))
    return function, analyze(function)


# The inputs, the nodes, and the output's shape from the inputs' dynamic dimensions.
SHAPES = {
    "merging axes": ("float[B,S,8] x", "t = Constant<value_ints=[-1,8]>() y = Reshape(x, t)", lambda b, s: (b * s, 8)),
    "splitting heads": (
        "float[B,S,8] x",
        "d = Shape<end=2>(x) h = Constant<value_ints=[-1,4]>() t = Concat<axis=0>(d, h) y = Reshape(x, t)",
        lambda b, s: (b, s, 2, 4),
    ),
    "a range up to a dimension": (
        "float[S] x",
        "n = Size(x) zero = Constant<value_int=0>() two = Constant<value_int=2>() y = Range(zero, n, two)",
        lambda s: ((s + 1) // 2,),
    ),
    "a strided window": (
        "float[1,1,S] x",
        "y = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1]>(x)",
        lambda s: (1, 1, (s + 1) // 2),
    ),
    "a count that only the data gives": ("float[S] x", "n = NonZero(x) y = Transpose(n)", lambda s, n: (n, 1)),
    "branches that agree": (
        "bool c, float[S,2] x",
        "y = If<then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>(c)",
        lambda s: (s, 2),
    ),
    "a loop that grows its state": (
        "int64 n, float[S,2] x",
        'y = Loop<body = b (i, c, v) => (d, w) { d = Identity(c) w = Concat<axis=0>(v, x) }>(n, "", x)',
        lambda *sizes: (sizes[-1], 2),
    ),
}


@pytest.mark.parametrize(("signature", "body", "expected"), SHAPES.values(), ids=SHAPES)
def test_shapes(signature, body, expected):
    function, shapes = analysed(signature, body)
    assert shapes[function.graph.outputs[0]].shape == expected(*shapes.sources)


def test_what_no_input_can_satisfy_is_found_without_a_run():
    _, shapes = analysed("float[N,3] x", "[product] y = MatMul(x, w)", w=np.zeros((4, 2), np.float32))
    ((_, error),) = shapes.contradictions()
    assert error.status == Status.MISMATCHING_SHAPE
    assert str(error) == "node 'product' (MatMul): the inner dimensions differ: 3 and 4"


def test_dimensions_of_one_name_are_still_checked():
    function, shapes = analysed("float[N] a, float[N] b", "y = Add(a, b)")
    assert len(shapes.sources) == 2
    assert shapes.guards(function.graph[0])


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_are_described_truly(seed):
    rng = random.Random(seed)
    for _ in range(12):
        function = RandomModel(rng, 7).function()
        shapes = analyze(function)
        mixed = feed_of(1, 3) | {"b": feed_of(2, rng.choice([1, 2, 3]))["b"]}
        for feed in (feed_of(2, 3), feed_of(1, 1), feed_of(3, 4), feed_of(2, 0), feed_of(0, 2), mixed):
            assert not list(disagreements(function, shapes, feed))


@pytest.mark.models
@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.group in ("core", "families")])
def test_only_data_makes_a_dimension_unknown_in_real_models(name):
    function = load(MODELS[name].path, weights=False)
    shapes = analyze(function)
    # Speech synthesis selects by value, and its duration is one of its results.
    assert {node.op_type for node in function.graph if not shapes.has_rule(node)} <= {"NonZero", "Range"}
    assert name == "piper" or all(map(shapes.has_rule, function.graph))


@pytest.mark.models
@pytest.mark.parametrize("name", ["minilm", "minilm-int8", "distilbert", "distilgpt2", "mobilenet", "piper"])
def test_real_models_are_described_truly(name):
    function = load(MODELS[name].path)
    feed = MODELS[name].feed(next(iter(MODELS[name].cases)))
    assert not list(disagreements(function, analyze(function), feed, strict=True))
