"""Makes small models and runs them."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import foxfire
from foxfire.dtypes import type_code
from foxfire.graph.loader import load
from foxfire.host.manager import HostManager

OPSET = 21
_OTHER_OPSETS = {"ai.onnx.ml": 3}


def make_model(nodes, inputs, outputs, weights=None, *, opset=OPSET, opsets=None, functions=(), dynamic=False):
    """`inputs` maps names to examples or TypeProtos. With `dynamic`, the examples fix only their ranks."""
    infos = [helper.make_value_info(name, _type_of(example, dynamic)) for name, example in inputs.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    constants = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    versions = {node.domain: _OTHER_OPSETS.get(node.domain, 1) for node in nodes} | {"": opset} | (opsets or {})
    return helper.make_model(
        helper.make_graph(nodes, "test", infos, results, constants),
        ir_version=10,
        opset_imports=[helper.make_opsetid(*each) for each in versions.items()],
        functions=functions,
    )


def _type_of(example, dynamic):
    if isinstance(example, onnx.TypeProto):
        return example
    if isinstance(example, list):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(type_code(example[0].dtype), None))
    return helper.make_tensor_type_proto(type_code(example.dtype), [None] * example.ndim if dynamic else example.shape)


def parse_model(text, opset=OPSET, **weights):
    """A model from a graph and any functions in ONNX's text syntax, and its weights by name."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "test": 1]>{text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(each), name) for name, each in weights.items())
    return model


def define(signature, body, opset=OPSET):
    """The text of a function in the domain `test`."""
    return f'<domain: "test", opset_import: ["": {opset}, "test": 1]> {signature} {{ {body} }}'


def doubling(depth):
    """The text of functions that make test.F0 stand for 2 ** depth nodes."""
    calls = (define(f"F{i} (p) => (q)", f"h = test.F{i + 1}(p) q = test.F{i + 1}(h)") for i in range(depth))
    return "".join(calls) + define(f"F{depth} (p) => (q)", "q = Neg(p)")


def external_tensor(name, code, shape, location, **entries):
    tensor = onnx.TensorProto(name=name, data_type=code, dims=shape, data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def node_model(op_type, inputs, attributes=None, *, opset=None, domain="", outputs=1, constants=(), dynamic=False):
    """A model of one node, and its feed. An input of None is left out; those at positions `constants` are weights."""
    names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    weights = {names[index]: inputs[index] for index in constants if index < len(names) and names[index]}
    feed = {name: value for name, value in zip(names, inputs, strict=True) if name and name not in weights}
    results = [f"out{index}" for index in range(outputs)]
    node = helper.make_node(op_type, names, results, "node", domain=domain, **(attributes or {}))
    return make_model([node], feed, results, weights, opsets=opset and {domain: opset}, dynamic=dynamic), feed


def oracle_session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def as_written(model):
    """A Function that nothing will simplify."""
    return replace(load(model), as_written=True)


def run_model(model, feed=None, backend="interpreter"):
    """The list of all outputs.

    `backend` may also be "oracle", which is ONNX Runtime without its rewrites, or "reference", which is the
    interpreter without ours.
    """
    if backend == "oracle":
        return oracle_session(model).run(None, feed or {})
    if backend == "reference":
        with HostManager(["interpreter"]) as host:
            network = host.add(as_written(model), name="reference")
            results = network.run(feed or {})
            return [results[spec.name] for spec in network.outputs]
    with foxfire.Session(model, backend) as session:
        return session.run(None, feed or {})


def run_node(op_type, inputs, attributes=None, *, backend="interpreter", **options):
    """The outputs of one node. The `options` are those of `node_model`."""
    return run_model(*node_model(op_type, inputs, attributes, **options), backend)


@contextmanager
def refused(status, *words):
    """Expects a one-line FoxfireError of this status that holds all of `words`."""
    with pytest.raises(foxfire.FoxfireError) as caught:
        yield
    message = str(caught.value)
    assert caught.value.status == status, message
    assert "\n" not in message
    for word in words:
        assert word in message
