"""Small models and waits for the tests of the host."""

import time

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

PATIENCE = 60


def model_of(graph, opset=18, **weights):
    """A model from a graph in ONNX's text syntax, and its weights by name."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "test": 1]>'
    model = onnx.parser.parse_model(header + graph)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def layers(count, width, seed=0):
    """A chain of nodes product0, relu0, product1... from x to y, with weights of `width` squared floats each."""
    random = np.random.default_rng(seed)
    nodes, weights = [], []
    for index in range(count):
        weight = random.standard_normal((width, width), np.float32) * np.float32((2 / width) ** 0.5)
        weights.append(numpy_helper.from_array(weight, f"w{index}"))
        source, result = f"h{index - 1}" if index else "x", "y" if index == count - 1 else f"h{index}"
        nodes.append(helper.make_node("MatMul", [source, f"w{index}"], [f"p{index}"], f"product{index}"))
        nodes.append(helper.make_node("Relu", [f"p{index}"], [result], f"relu{index}"))
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", width]) for name in "xy")
    graph = helper.make_graph(nodes, "layers", [x], [y], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def rows(count, width, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def endless_loop():
    return model_of("""
        endless (float[1] x) => (float[1] y) {
            go = Constant<value = bool {1}>()
            y = Loop("", go, x) <body = body (int64 i, bool c, float[1] a) => (bool d, float[1] b) {
                d = Identity(c)
                b = Neg(a)
            }>
        }""")


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
