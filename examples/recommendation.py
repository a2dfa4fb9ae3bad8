"""A DLRM-style recommendation model whose tables do not fit one device, and are spread over three."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

import foxfire

TABLE_ROWS = [60_000, 40_000, 30_000, 20_000, 10_000, 5_000]
WIDTH, DENSE_FEATURES, BATCH = 32, 13, 16
DEVICE = "cpu:threads=1,memory=10MiB"

random = np.random.default_rng(0)


def dlrm() -> ModelProto:
    """Dense features and each sparse feature become a vector. Their dot products feed the last layers."""
    nodes, weights = [], []
    inputs = [helper.make_tensor_value_info("dense", TensorProto.FLOAT, ["batch", DENSE_FEATURES])]

    def add(op_type, *names, output, domain="ai.foxfire", **attributes):
        nodes.append(helper.make_node(op_type, names, [output], output, domain=domain, **attributes))
        return output

    def weight(name, *shape):
        weights.append(numpy_helper.from_array(random.standard_normal(shape, np.float32) / 8, name))
        return name

    def layer(x, size, width, activation, output):
        linear = add(
            "FullyConnected", x, weight(f"{output}.w", size, width), weight(f"{output}.b", width), output=f"{output}.fc"
        )
        return add(activation, linear, output=output, domain="")

    vectors = [layer("dense", DENSE_FEATURES, WIDTH, "Relu", "bottom")]
    for i, rows in enumerate(TABLE_ROWS):
        inputs.append(helper.make_tensor_value_info(f"ids{i}", TensorProto.INT64, [f"count{i}"]))
        inputs.append(helper.make_tensor_value_info(f"lengths{i}", TensorProto.INT32, ["batch"]))
        vectors.append(
            add("SparseLengthsSum", weight(f"table{i}", rows, WIDTH), f"ids{i}", f"lengths{i}", output=f"lookup{i}")
        )
    pairs = add("BatchedPairwiseDotProduct", *vectors, output="pairs")
    features = add("Concat", vectors[0], pairs, output="features", domain="", axis=1)
    top = layer(features, WIDTH + len(vectors) * (len(vectors) - 1) // 2, 64, "Relu", "top")
    click = helper.make_tensor_value_info(layer(top, 64, 1, "Sigmoid", "click"), TensorProto.FLOAT, ["batch", 1])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.foxfire", 1)]
    return helper.make_model(helper.make_graph(nodes, "dlrm", inputs, [click], weights), opset_imports=opsets)


model = dlrm()
feed = {"dense": random.standard_normal((BATCH, DENSE_FEATURES), np.float32)}
for i, rows in enumerate(TABLE_ROWS):
    feed[f"lengths{i}"] = random.integers(0, 20, BATCH, np.int32)
    feed[f"ids{i}"] = random.integers(0, rows, feed[f"lengths{i}"].sum())

try:
    foxfire.Session(model, devices=[DEVICE])
except foxfire.FoxfireError as error:
    print(f"One device: {error}")

with foxfire.Session(model, devices=[DEVICE] * 3, plan="tables") as session:
    (clicks,) = session.run(None, feed)
print("Three devices:")
lookups = [node for node in session.report.nodes if node.op_type == "SparseLengthsSum"]
for node, rows in zip(lookups, TABLE_ROWS, strict=True):
    print(f"  {node.name}: {rows * WIDTH * 4 / 2**20:.1f} MiB on {node.device}, {node.support.value}")

np.testing.assert_allclose(clicks, foxfire.Session(model, "interpreter").run(None, feed)[0], rtol=1e-4)
print(f"The same answer as the interpreter's. The first click probabilities: {clicks[:3, 0].round(3)}")
