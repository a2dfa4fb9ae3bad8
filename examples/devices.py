"""Cuts one model over several devices in five ways, and shows that the answer stays the same."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

import foxfire

random = np.random.default_rng(0)
model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    layers (float[N,256] x) => (float[N,256] y) {
        [product0] p = MatMul(x, w0)
        [relu0] h = Relu(p)
        [product1] q = MatMul(h, w1)
        [softmax] y = Softmax(q)
    }""")
for name in ("w0", "w1"):
    model.graph.initializer.append(numpy_helper.from_array(random.standard_normal((256, 256), np.float32) / 16, name))

by_hand = {"partitions": [{"device": "cpu0", "nodes": ["product0", "relu0"]}, {"device": ["cpu1", "cpu2"]}]}
ways = {
    "by capability": (["cpu:ops=MatMul+Relu", "interpreter"], None),
    "by memory": (["cpu:memory=400KiB"] * 2, None),
    "by load": (["cpu:threads=1"] * 2, "balanced"),
    "replicated": (["cpu:threads=1"] * 2, "replicated"),
    "by hand": (["cpu:threads=1"] * 3, by_hand),
}

feed = {"x": random.standard_normal((4, 256), np.float32)}
(whole,) = foxfire.Session(model).run(None, feed)
for way, (devices, plan) in ways.items():
    with foxfire.Session(model, devices=devices, plan=plan) as session:
        np.testing.assert_allclose(session.run(None, feed)[0], whole, rtol=1e-4)
    print(f"{way}:")
    for index, partition in enumerate(session.report.partitions):
        names = [node.name for node in session.report.nodes if node.partition == index]
        print(f"  {' and '.join(partition.devices)}: {', '.join(names)} ({partition.memory_bytes // 1024} KiB)")
