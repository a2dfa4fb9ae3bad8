"""Seeded graphs that move, merge and mix the axes of two inputs in the ways that exporters do."""

import numpy as np

from foxfire import FoxfireError
from foxfire.compiler.executable import InterpretedFunction
from foxfire.context import RunContext
from foxfire.graph.loader import load
from tests.support.graphs import parse_model

WIDTH, END = 4, 2**63 - 1


def interpret(function, feed):
    """The outputs of a Function just as it stands, or None if it refuses the feed."""
    try:
        return list(
            InterpretedFunction(function, 1).run(feed, [s.name for s in function.outputs], RunContext()).values()
        )
    except FoxfireError:
        return None


def feed_of(rows, length, seed=0):
    rng = np.random.default_rng([rows, length, seed])
    return {name: rng.standard_normal((rows, length, WIDTH), np.float32) for name in ("a", "b")}


def picked(model, x):
    """One position of x, as a classifier takes its token."""
    axis, position = model.rng.randrange(len(model.shapes[x])), model.rng.choice([0, -1, 1])
    if model.rng.random() < 0.7:
        return model.node(f"Gather<axis={axis}>", x, model.rng.choice([position, [position]]))
    return model.node("Slice", x, [position], [position + 1 or END], [axis])


class RandomModel:
    """Grows a graph by steps that its example input survives."""

    def __init__(self, rng, steps, declared=("N,S", "N,S")):
        self.declared = dict(zip("ab", declared, strict=True))
        self.rng, self.lines, self.weights = rng, [], {}
        self.example = feed_of(2, 3)
        self.shapes = {name: array.shape for name, array in self.example.items()}
        for _ in range(steps):
            self.grow(self.step)

    @property
    def last(self):
        return next(reversed(self.shapes))

    def proto(self, *outputs):
        inputs = ", ".join(f"float[{dims},{WIDTH}] {name}" for name, dims in self.declared.items())
        results = {f"y{index}": name for index, name in enumerate(outputs)}
        body = [*self.lines, *(f"{result} = Identity({name})" for result, name in results.items())]
        return parse_model(f"g ({inputs}) => ({', '.join(results)}) {{ {' '.join(body)} }}", **self.weights)

    def function(self, output=None):
        return load(self.proto(output or self.last))

    def grow(self, step):
        kept = len(self.lines)
        name = step(self.last if self.rng.random() < 0.85 else self.rng.choice(list(self.shapes)))
        results = interpret(self.function(name), self.example)
        if results and results[0].ndim and results[0].dtype == np.float32 and 0 < results[0].size < 2000:
            self.shapes[name] = results[0].shape
        else:
            del self.lines[kept:]

    def node(self, operator, *inputs):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.lines.append(f"v{len(self.lines)} = {operator}({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def constant(self, given):
        self.weights[f"w{len(self.weights)}"] = np.asarray(given)
        return f"w{len(self.weights) - 1}"

    def normal(self, *shape):
        return np.random.default_rng(self.rng.getrandbits(32)).standard_normal(shape, np.float32)

    def dims(self, x, start, end=99):
        return self.node(f"Shape<start={start}, end={end}>", x)

    def step(self, x):
        rng, node, dims, shape = self.rng, self.node, self.dims, self.shapes[x]
        axis, other, rank = rng.randrange(len(shape)), rng.choice(list(self.shapes)), len(shape)
        order, join = rng.sample(range(rank), rank), "Concat<axis=0>"
        start, stop = rng.choice([0, 0, 1, -1, -2]), rng.choice([1, 2, -1, END, END])

        def count():
            return node("Gather", dims(other, 0), rng.randrange(len(self.shapes[other])))

        def product():
            return node("MatMul", x, self.normal(shape[-1], WIDTH))

        def flat_product():
            flat = node("Gemm", node("Reshape", x, [-1, shape[-1]]), self.normal(shape[-1], WIDTH), self.normal(WIDTH))
            return node("Reshape", flat, node(join, dims(x, 0, -1), [WIDTH]))

        choices = [
            *[product] * 3,
            flat_product,
            lambda: node("Tanh", x),
            lambda: node(rng.choice(["Add", "Mul", "Max"]), x, other),
            lambda: node("Add", x, self.normal(shape[axis], *[1] * (rank - 1 - axis))),
            lambda: node("MatMul", x, node(f"Transpose<perm={[*range(rank - 2), rank - 1, rank - 2]}>", x)),
            lambda: node("MatMul", x, other),
            lambda: node(f"Softmax<axis={axis}>", x),
            lambda: node(f"LayerNormalization<axis={axis}>", x, self.normal(1)),
            lambda: node(f"ReduceSum<keepdims={rng.randrange(2)}>", x, [axis]),
            lambda: node("CumSum", x, axis),
            lambda: node(f"Transpose<perm={order}>", x),
            lambda: node(f"Concat<axis={axis}>", x, rng.choice([x, other])),
            lambda: node(f"Flatten<axis={axis}>", x),
            lambda: node("Unsqueeze", x, [axis]),
            lambda: node("Reshape", x, node(join, dims(x, 0, axis), [-1], dims(x, axis + 2))),
            lambda: node("Reshape", x, node(join, dims(x, 0, axis), rng.choice([[2, -1], [-1, 2]]), dims(x, axis + 1))),
            lambda: node("Reshape", x, dims(other, 0)),
            lambda: node("Reshape", x, [0] * axis + [-1]),
            lambda: node("Slice", x, [start], [stop], [axis], [rng.choice([1, 1, 1, 2, -1])]),
            lambda: node("Slice", x, [0], node("Unsqueeze", count(), [0]), [axis]),
            lambda: node(f"Gather<axis={axis}>", x, rng.choice([0, [-1], [1, 0]])),
            lambda: node("Pad", x, [rng.choice([0, 1, -1]), rng.choice([0, 1])], "", [axis]),
            lambda: node("Tile", x, [1 + (each == axis) for each in range(rank)]),
            lambda: node("Add", x, node("Expand", self.normal(1), dims(other, 0))),
            lambda: node("Div", x, node("Cast<to=1>", count())),
            lambda: node("Add", x, node("Unsqueeze", node("Cast<to=1>", node("Range", 0, count(), 1)), [-1])),
            lambda: node(f"GatherElements<axis={axis}>", x, node(f"ArgMax<axis={axis}>", other)),
        ]
        return rng.choice(choices)()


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
