"""Seeded graphs that compute with their own sizes, through every pass, against ONNX Runtime without its rewrites."""

import random

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import foxfire
from foxfire.graph.loader import load
from tests.shapes.random_models import WIDTH, RandomModel, interpret, picked
from tests.support.graphs import oracle_session

END = 2**63 - 1
DECLARATIONS = [("N,S", "N,S"), ("N,S", "M,T"), ("N,S", "M,T"), ("N,3", "M,3"), ("2,S", "2,T"), ("2,3", "2,3")]
EXAMPLE = {"N": 2, "M": 2, "S": 3, "T": 3}


class SizedModel(RandomModel):
    """Adds arithmetic on sizes, Squeeze, computed slices, picks and subgraphs."""

    def size(self):
        """A vector of one integer that depends on the size of some value."""
        rng, other = self.rng, self.rng.choice(list(self.shapes))
        axis = rng.randrange(len(self.shapes[other]))
        size = self.dims(other, axis, axis + 1)
        while rng.random() < 0.4:
            operator = rng.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Neg"])
            operand = self.size() if rng.random() < 0.3 and operator not in ("Div", "Mod") else [rng.choice([1, 2, 3])]
            size = self.node(operator, size) if operator == "Neg" else self.node(operator, size, operand)
        return size

    def condition(self):
        return self.node(self.rng.choice(["Equal", "Less", "Greater"]), self.size(), [self.rng.randrange(4)])

    def body(self, x, inputs="", before=""):
        """The text of a subgraph that takes one step from x."""
        start = len(self.lines)
        result = self.node("Identity", self.step(x, may_nest=False))
        lines = self.lines[start:]
        self.lines[start:] = [""] * len(lines)  # The names stay taken.
        return f"g{start} ({inputs}) => ({before}float[] {result}) {{ {' '.join(lines)} }}"

    def branch(self, x):
        condition = self.condition()
        return self.node(f"If<then_branch={self.body(x)}, else_branch={self.body(x)}>", condition)

    def loop(self, x):
        trips = self.node("Squeeze", self.node("Min", self.size(), [3]), [0])
        state = self.node("Identity", x)
        self.lines[-1], self.shapes[state] = "", self.shapes[x]
        body = self.body(state, f"int64 {state}i, bool {state}go, float[] {state}", f"bool {state}go, ")
        del self.shapes[state]
        return self.node(f"Loop<body={body}>", trips, True, x)

    def step(self, x, may_nest=True):
        rng, node, dims, size, shape = self.rng, self.node, self.dims, self.size, self.shapes[x]
        axis, join = rng.randrange(len(shape)), "Concat<axis=0>"

        def bound():
            return rng.choice([size, size, lambda: [rng.choice([0, 1, -1, END, -END])]])()

        def split_heads():
            source = rng.choice([x, "a", "b"])
            heads = node("Reshape", x, node(join, dims(source, 0, len(shape) - 1), [-1, 2]))
            merged = node("Reshape", node("Softmax", heads), node(join, dims(source, 0, len(shape) - 1), [-1]))
            return node("MatMul", merged, self.normal(shape[-1], WIDTH)) if rng.random() < 0.7 else merged

        choices = [
            lambda: node("MatMul", x, self.normal(shape[-1], WIDTH)),
            lambda: node("Add", x, rng.choice(["a", "b"])),
            split_heads,
            lambda: picked(self, x),
            lambda: node("Squeeze", x),
            lambda: node("Squeeze", node("ReduceSum", x, [axis]), *rng.choice([[], [[axis]]])),
            lambda: node("Slice", x, bound(), bound(), [axis], [rng.choice([1, 1, 2, -1])]),
            lambda: node("Reshape", x, node(join, dims(x, 0, axis), size(), [-1])),
            lambda: node("Reshape", x, node(join, [1], size(), dims(x, 1))),
            lambda: node("Reshape<allowzero=1>", x, node(join, dims(x, axis), dims(x, 0, axis))),
            lambda: node("Expand", node("Unsqueeze", x, [0]), node(join, size(), [1] * len(shape))),
            lambda: node("Pad", x, node(join, [0], node("Max", size(), [0])), "", [axis]),
            lambda: node(f"Concat<axis={axis}>", node("Slice", rng.choice(["a", "b", x]), [0], size(), [axis]), x),
            lambda: node("Mul", x, node("Cast<to=1>", size())),
            lambda: node("Where", self.condition(), x, node("Neg", x)),
            lambda: node("Add", x, node("ConstantOfShape", dims(x, axis))),
            *[lambda: self.branch(x), lambda: self.loop(x)] * may_nest,
        ]
        return rng.choice(choices)() if rng.random() < 0.55 else super().step(x)


def random_model(rng):
    """Its outputs are the last value, up to two picks, and perhaps the shapes of other values."""
    model = SizedModel(rng, rng.randrange(3, 9), rng.choice(DECLARATIONS))
    names = list(model.shapes)
    outputs = [picked(model, name) for name in (model.last, rng.choice(names)) if rng.random() < 0.6] or [model.last]
    outputs += [model.dims(name, rng.choice([0, 0, 1, -2])) for name in names[2:] if rng.random() < 0.25]
    return model.proto(*outputs), model.declared


def random_feed(rng, declared):
    sizes = {name: rng.choice([0, 1, 1, 2, 3, 4, usual, usual]) for name, usual in EXAMPLE.items()}
    sizes |= {own: sizes[other] for own, other in ("MN", "TS") if rng.random() < 0.6}
    numbers = np.random.default_rng(rng.getrandbits(32))
    shapes = {name: [int(sizes.get(dim, dim)) for dim in dims.split(",")] for name, dims in declared.items()}
    return {name: numbers.standard_normal((*shape, WIDTH), np.float32) for name, shape in shapes.items()}


def answer_of(oracle, feed):
    """None if it refuses. Its Concat leaves memory unwritten for an empty input whose other sizes do not fit."""
    a, b = feed.values()
    if a.shape != b.shape and 0 in (a.size, b.size):
        return None
    try:
        return oracle.run(None, feed)
    except (Fail, InvalidArgument, RuntimeException):
        return None


def assert_close(results, expected, case):
    for got, wanted in zip(results, expected, strict=True):
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-3 * largest, strict=True, err_msg=case)


def compare(seed, backend):
    """Wherever ONNX Runtime or the graph as written answers, the backend gives the same. Counts the former."""
    rng = random.Random(seed)
    model, declared = random_model(rng)
    try:
        oracle = oracle_session(model)
    except Fail:  # Its shape inference refuses some graphs that can run.
        return 0
    written, compared = load(model), 0
    with foxfire.Session(model, backend, 1) as session:
        for feed in [random_feed(rng, declared) for _ in range(8)]:
            case = f"seed {seed}, shapes {[each.shape for each in feed.values()]}"
            answers = {"as written": interpret(written, feed), "ONNX Runtime": answer_of(oracle, feed)}
            for source, expected in answers.items():
                if expected is not None:
                    assert_close(session.run(None, feed), expected, f"{case}, against {source}")
            compared += answers["ONNX Runtime"] is not None
    return compared


@pytest.mark.parametrize(
    ("backend", "seeds"),
    [
        ("interpreter", range(40)),
        ("cpu", range(40, 48)),
        pytest.param("interpreter", range(100, 700), marks=pytest.mark.slow),
        pytest.param("cpu", range(700, 850), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_random_graphs(backend, seeds):
    assert sum(compare(seed, backend) for seed in seeds) > 3 * len(seeds)
