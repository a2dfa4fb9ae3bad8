"""Seeded random graphs over matrices of N rows, with dead nodes, several roots and nodes of several outputs."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_UNARY = ("Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Softmax")
_BINARY = ("Add", "Sub", "Max", "Mul")
_OTHERS = ("MatMul", "Split", "Concat", "Reshape", "Gather")
OPERATORS = (*_UNARY, *_BINARY, *_OTHERS, "Shape")
_WIDTH = 40  # A square weight is then too large for a check to read.


class RandomGraph:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self._seed = seed
        self._nodes, self._weights = [], []
        self._inputs = [f"x{index}" for index in range(self.random.integers(1, 4))]
        self._values = list(self._inputs)
        size = 2 + seed * 37 % 99
        while len(self._nodes) < size:
            kinds = _UNARY + _BINARY + (_OTHERS if size - len(self._nodes) > 1 else ())
            self._values.append(self._grow(str(self.random.choice(kinds))))
        results = self._values[len(self._inputs) :]
        self._outputs = list(dict.fromkeys([*map(str, self.random.choice(results, 2)), results[-1]]))

    def feed(self, rows):
        return {name: self.random.standard_normal((rows, _WIDTH), np.float32) for name in self._inputs}

    def save(self, folder):
        """Odd seeds keep their weights in a second file."""
        inputs, outputs = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [dim, _WIDTH]) for name in names]
            for names, dim in ((self._inputs, "N" if self._seed % 3 else None), (self._outputs, None))
        )
        graph = helper.make_graph(self._nodes, "random", inputs, outputs, self._weights)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
        path = folder / f"{self._seed}.onnx"
        onnx.save(model, path, save_as_external_data=self._seed % 2 == 1, location=f"{self._seed}.data")
        return path

    def _grow(self, kind):
        if kind in _UNARY:
            return self._add(kind, [self._pick()])[0]
        if kind == "Mul":  # A bounded factor keeps long chains finite.
            return self._add(kind, [self._pick(), self._weight(self.random.uniform(-1, 1, _WIDTH).astype("f"))])[0]
        if kind in _BINARY:
            return self._add(kind, [self._pick(), self._pick()])[0]
        if kind == "MatMul":
            weight = self.random.standard_normal((_WIDTH, _WIDTH), np.float32) / np.float32(_WIDTH**0.5)
            return self._add(kind, [self._pick(), self._weight(weight)])[0]
        if kind == "Gather":
            return self._add(kind, [self._pick(), self._weight(self.random.permutation(_WIDTH))], axis=1)[0]
        if kind == "Reshape":
            return self._add(kind, [self._pick(), *self._add("Shape", [self._pick()])])[0]
        halves = self._add("Split", [self._pick()], outputs=2, axis=1, num_outputs=2)
        return self._add("Concat", halves[::-1] if kind == "Split" else halves[:1] * 2, axis=1)[0]

    def _pick(self):
        """Mostly a recent value, so that graphs are deep as well as wide."""
        return self._values[-min(self.random.geometric(0.4), len(self._values))]

    def _weight(self, array):
        self._weights.append(numpy_helper.from_array(array, f"w{len(self._weights)}"))
        return self._weights[-1].name

    def _add(self, op_type, inputs, outputs=1, **attributes):
        name = f"n{len(self._nodes)}"
        names = [f"{name}_{index}" for index in range(outputs)]
        self._nodes.append(helper.make_node(op_type, inputs, names, name, **attributes))
        return names
