"""Random graphs of views, formulas and kernels, which meet in ways that no hand-written case does."""

import numpy as np
import pytest
from onnx import helper

from tests.support.cpu import Compiled, normal
from tests.support.graphs import make_model

BATCH = -1


class Graph:
    """Each value has a shape in which BATCH may stand for the one dynamic dimension."""

    def __init__(self, rng):
        self.rng, self.nodes, self.weights = rng, [], {}
        self.shapes = {"x": (BATCH, *map(int, rng.choice([1, 2, 3, 6, 16, 19], rng.integers(1, 4))))}

    def weight(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array)
        return name

    def add(self, op_type, inputs, shape, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        self.shapes[name] = tuple(shape)
        return name

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def unary(self, x, shape):
        self.add(self.pick(["Relu", "Tanh", "Neg", "Sigmoid"]), [x], shape)

    def binary(self, x, shape):
        fits = [
            n
            for n, s in self.shapes.items()
            if len(s) == len(shape) and all(a in (1, b) for a, b in zip(s, shape, strict=True))
        ]
        stored = self.weight(normal(self.rng, *[dim if dim > 0 and self.rng.integers(2) else 1 for dim in shape[1:]]))
        self.add(
            self.pick(["Add", "Mul", "Max"]), list(self.rng.permutation([x, self.pick([*fits, *fits, stored])])), shape
        )

    def transpose(self, x, shape):
        order = self.rng.permutation(len(shape)).tolist()
        self.add("Transpose", [x], [shape[axis] for axis in order], perm=order)

    def reshape(self, x, shape):
        axis = self.rng.integers(len(shape))
        if len(shape) < 4 and shape[axis] > 1 and shape[axis] % 2 == 0:
            shape = (*shape[:axis], 2, shape[axis] // 2, *shape[axis + 1 :])
        elif len(shape) > 2 and axis and min(shape[axis - 1 : axis + 1]) > 0:
            shape = (*shape[: axis - 1], shape[axis - 1] * shape[axis], *shape[axis + 1 :])
        self.add("Reshape", [x, self.weight(shape)], shape)

    def along(self, x, shape):
        axis = int(self.pick([len(shape) - 1, *range(len(shape))]))
        size, kind = shape[axis], self.rng.integers(7)

        def resized(count):
            return (*shape[:axis], count, *shape[axis + 1 :])

        if kind == 0:
            self.add("Softmax", [x], shape, axis=axis)
        elif kind <= 2:
            self.add(self.pick(["ReduceMean", "ReduceMax"]), [x, self.weight([axis])], resized(1))
        elif size == BATCH:
            self.unary(x, shape)
        elif kind == 3:
            step = int(self.pick([-2, -1, 2]))
            bounds = (-1, -99) if step < 0 else (0, 99)
            self.add(
                "Slice", [x, *(self.weight([each]) for each in (*bounds, axis, step))], resized(-(-size // abs(step)))
            )
        elif kind == 4:
            other = self.pick([name for name, each in self.shapes.items() if each == shape])
            self.add("Concat", [x, other], resized(2 * size), axis=axis)
        elif kind == 5:
            self.add("Gather", [x, self.weight(self.rng.integers(-size, size, 5))], resized(5), axis=axis)
        elif size == 1:
            self.add("Expand", [x, self.weight([1 if dim == BATCH else dim for dim in resized(3)])], resized(3))

    def product(self, x, shape):
        if shape[-1] != BATCH:
            columns = int(self.pick([1, 6, 19]))
            self.add(
                "MatMul", [x, self.weight(normal(self.rng, shape[-1], columns) / shape[-1])], (*shape[:-1], columns)
            )

    def attend(self, x, shape):
        if shape[-2] != BATCH:
            turned = self.add(
                "Transpose",
                [x],
                (*shape[:-2], *shape[:-3:-1]),
                perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2],
            )
            scores = self.add("MatMul", [x, turned], (*shape[:-1], shape[-2]))
            self.add("MatMul", [self.add("Softmax", [scores], self.shapes[scores]), x], shape)

    def window(self, x, shape):
        rank = len(shape) - 2
        if rank and shape[1] != BATCH:
            geometry = {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank}
            if self.rng.integers(3):
                filters = self.weight(normal(self.rng, 6, shape[1], *[3] * rank) / shape[1] / 3)
                self.add("Conv", [x, filters], (shape[0], 6, *shape[2:]), **geometry)
            else:
                self.add("MaxPool", [x], shape, **geometry)


def random_model(rng):
    graph = Graph(rng)
    steps = [graph.unary, graph.transpose, graph.reshape, graph.product, graph.attend, graph.window]
    while len(graph.nodes) < 14:
        x = graph.pick([*graph.shapes, *[[*graph.shapes][-1]] * 2 * len(graph.shapes)])
        if x == "x" or abs(np.prod(graph.shapes[x])) < 3000:
            graph.pick([*steps, *[graph.binary, graph.along] * 3])(x, graph.shapes[x])
    read = {name for node in graph.nodes for name in node.input}
    outputs = [name for name in list(graph.shapes)[1:] if name not in read or rng.random() < 0.05]
    declared = helper.make_tensor_type_proto(1, ["N", *graph.shapes["x"][1:]])
    return make_model(graph.nodes, {"x": declared}, outputs, graph.weights), graph.shapes["x"][1:]


@pytest.mark.parametrize("seed", range(25))
def test_random_graph(target, rng, seed):
    model, shape = random_model(rng)
    compiled = Compiled(model, target)
    for batch in (1, 5):
        compiled.check({"x": normal(rng, batch, *shape)}, tolerance=1e-4)
