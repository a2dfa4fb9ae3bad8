"""Embeds a small model in a host graph, and runs it on an ONNX Runtime device beside Foxfire's own.

It needs the package onnxruntime.
"""

import numpy as np
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

import foxfire
import foxfire.engine

random = np.random.default_rng(0)

block = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    block (float[N,3,H,W] image, float[N,4,H,W] skip) => (float[N,4,H,W] active, float[N,4,H,W] total) {
        convolved = Conv<pads = [1, 1, 1, 1]>(image, weight, bias)
        active = Relu(convolved)
        total = Add(active, skip)
    }""")
for name, shape in (("weight", (4, 3, 3, 3)), ("bias", (4,))):
    block.graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, np.float32), name))

nodes = [
    helper.make_node("Tanh", ["x"], ["squashed"], "squash"),
    foxfire.engine.wrap(block, inputs=["squashed", "skip"], outputs=["active", "total"], name="block"),
    helper.make_node("Mul", ["active", "total"], ["y"], "combine"),
]
x, skip, y = (
    helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", channels, "H", "W"])
    for name, channels in (("x", 3), ("skip", 4), ("y", 4))
)
graph = helper.make_graph(nodes, "host", [x, skip], [y])
host = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18), foxfire.engine.OPSET])

print("Without the device:", foxfire.check(host).message)

feed = {"x": random.standard_normal((2, 3, 8, 8), np.float32), "skip": random.standard_normal((2, 4, 8, 8), np.float32)}
with foxfire.Session(host, devices=["cpu", "onnxruntime:provider=CPU"]) as session:
    for node in session.report.nodes:
        print(f"{node.name} ({node.op_type}) runs on {node.device}")
    (result,) = session.run(None, feed)

active, total = foxfire.Session(block).run(None, {"image": np.tanh(feed["x"]), "skip": feed["skip"]})
np.testing.assert_allclose(result, active * total, rtol=1e-4, atol=1e-4)
print("The embedded model gives what it gives alone.")
