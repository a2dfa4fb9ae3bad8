import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import foxfire
from foxfire import FoxfireError, Session, Status, Trace, TraceLevel, engine
from tests.support.host import endless_loop, model_of

RANDOM = np.random.default_rng(0)
WEIGHTS = {"w": RANDOM.standard_normal((8, 16, 3, 3), np.float32), "b": RANDOM.standard_normal((8, 1, 1), np.float32)}
CODES = {"float": TensorProto.FLOAT, "int8": TensorProto.INT8}


def block(element="float"):
    """Convolution, bias, ReLU and add, with two inputs and two outputs."""
    first = "real = Identity(image)" if element == "float" else "real = DequantizeLinear(image, scale)"
    return model_of(
        f"""block ({element}[N,16,H,W] image, float[N,8,H,W] skip) => (float[N,8,H,W] active, float[N,8,H,W] total) {{
            {first}
            convolved = Conv<pads = [1, 1, 1, 1]>(real, w)
            biased = Add(convolved, b)
            active = Relu(biased)
            total = Add(active, skip)
        }}""",
        scale=np.array(0.05, np.float32),
        **WEIGHTS,
    )


def host_of(nodes, inputs, outputs, *weights):
    values = [[helper.make_tensor_value_info(*each, None) for each in given.items()] for given in (inputs, outputs)]
    graph = helper.make_graph(nodes, "host", *values, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18), engine.OPSET])


def around(node, element="float"):
    """The engine is fed from a node, and one of its outputs feeds another."""
    nodes = [helper.make_node("Abs", ["x"], ["fed"], "before"), node, helper.make_node("Neg", ["t"], ["y"], "after")]
    return host_of(nodes, {"x": CODES[element], "s": TensorProto.FLOAT}, dict.fromkeys("ay", TensorProto.FLOAT))


def wrapped(model):
    return engine.wrap(model, ["fed", "s"], ["a", "t"], name="inner")


def feed(element="float", batch=1, height=5, width=4):
    x = RANDOM.uniform(-100, 100, (batch, 16, height, width)).astype(helper.tensor_dtype_to_np_dtype(CODES[element]))
    return {"x": x, "s": RANDOM.standard_normal((batch, 8, height, width), np.float32)}


def assert_same_as_alone(session, element, inputs):
    alone = onnxruntime.InferenceSession(block(element).SerializeToString())
    active, total = alone.run(None, {"image": np.abs(inputs["x"]), "skip": inputs["s"]})
    for got, expected in zip(session.run(None, inputs), (active, -total), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-6 * np.abs(expected).max(), strict=True)


@pytest.mark.parametrize("element", CODES)
def test_an_engine_fed_from_another_device_gives_what_it_gives_alone_as_shapes_change(backend, element):
    session = Session(around(wrapped(block(element)), element), devices=[backend, "onnxruntime"])
    assert [node.device for node in session.report.nodes] == [f"{backend}0", "onnxruntime0", f"{backend}0"]
    for shape in [(1, 5, 4), (3, 2, 9), (1, 5, 4), (2, 1, 1)]:
        assert_same_as_alone(session, element, feed(element, *shape))


@pytest.mark.parametrize("external", [False, True])
def test_an_engine_survives_saving_and_needs_none_of_its_own_files(tmp_path, external):
    (tmp_path / "inner").mkdir()
    onnx.save(block(), tmp_path / "inner/block.onnx", save_as_external_data=True, location="block.data")
    model = around(wrapped(tmp_path / "inner/block.onnx"))
    for file in (tmp_path / "inner").iterdir():
        file.unlink()
    onnx.save(model, tmp_path / "host.onnx", save_as_external_data=external, convert_attribute=True)
    session = Session(tmp_path / "host.onnx", devices=["interpreter", "onnxruntime"])
    assert_same_as_alone(session, "float", feed())
    assert foxfire.check(tmp_path / "host.onnx", devices=["interpreter", "onnxruntime"]) == session.report


def test_an_engine_appears_in_the_trace_among_the_nodes_of_its_own_device():
    session, trace = Session(around(wrapped(block())), devices=["onnxruntime"]), Trace(TraceLevel.OPERATOR)
    assert_same_as_alone(session, "float", feed())
    session.run(None, feed(), trace=trace)
    assert [(span.args["op_type"], span.args["nodes"]) for span in trace.spans] == [
        ("OnnxRuntime", "before"),
        ("Engine", "inner"),
        ("OnnxRuntime", "after"),
    ]


def test_an_engine_may_read_a_weight_or_one_value_twice_and_feed_another_engine():
    less = model_of("g (float[2] p, float[2] q) => (float[2] r) { r = Sub(p, q) }")
    nodes = [engine.wrap(less, ["x", "x"], ["zero"]), engine.wrap(less, ["zero", "w"], ["y"])]
    outputs = dict.fromkeys(["y", "x", "w"], TensorProto.FLOAT)
    model = host_of(nodes, {"x": TensorProto.FLOAT}, outputs, numpy_helper.from_array(np.float32([1, 2]), "w"))
    results = Session(model, devices=["onnxruntime"]).run(None, {"x": np.float32([5, 7])})
    np.testing.assert_array_equal(results, [[-1, -2], [5, 7], [1, 2]])


def test_without_its_device_an_engine_is_refused_and_the_message_says_what_to_add(backend):
    with pytest.raises(FoxfireError, match=r"node 'inner' \(Engine\).*add the device 'onnxruntime'") as caught:
        Session(around(wrapped(block())), backend)
    assert caught.value.status == Status.UNSUPPORTED_OPERATOR


def tampered(**attributes):
    """The engine, with attributes that `wrap` would not write."""
    node = wrapped(block())
    if isinstance(model := attributes.get("model"), bytes | onnx.ModelProto):
        data = model if isinstance(model, bytes) else model.SerializeToString()
        attributes["model"] = numpy_helper.from_array(np.frombuffer(data, np.uint8))
    kept = [each for each in node.attribute if each.name not in attributes]
    del node.attribute[:]
    node.attribute.extend(
        [*kept, *(helper.make_attribute(*each) for each in attributes.items() if each[1] is not None)]
    )
    return node


def with_weight_in_a_file():
    model = block()
    weight = next(each for each in model.graph.initializer if each.name == "w")
    onnx.external_data_helper.set_external_data(weight, "weights.data")
    weight.ClearField("raw_data")
    return model


def with_node(op_type, domain):
    model = block()
    model.graph.node[0].op_type, model.graph.node[0].domain = op_type, domain
    model.opset_import.append(helper.make_opsetid(domain, 1))
    return model


BAD_ENGINES = {
    "not a model": ({"model": b"<html></html>"}, Status.INVALID_PROTOBUF, "its embedded model"),
    "cut off": ({"model": block().SerializeToString()[:999]}, Status.INVALID_PROTOBUF, "its embedded model"),
    "a weight in a file": ({"model": with_weight_in_a_file()}, Status.INVALID_MODEL, "'w'"),
    "machine code": ({"model": with_node("EPContext", "com.microsoft")}, Status.UNSUPPORTED_OPERATOR, "never passed"),
    "an engine in an engine": ({"model": with_node("Engine", "ai.foxfire")}, Status.UNSUPPORTED_OPERATOR, "never"),
    "an unknown operator": ({"model": with_node("Mystery", "other")}, Status.UNSUPPORTED_OPERATOR, "(Mystery)"),
    "too few inputs": ({"model": endless_loop()}, Status.INVALID_MODEL, "the node has 2 and 2"),
    "another input type": ({"model": block("int8")}, Status.MISMATCHING_DATATYPE, "input 'image'"),
    "a false output type": ({"output_types": [1, 11]}, Status.MISMATCHING_DATATYPE, "output_types"),
    "another runtime": ({"runtime": "tensorrt"}, Status.UNSUPPORTED_ATTRIBUTE, "'tensorrt' is unknown"),
    "no model": ({"model": None}, Status.INVALID_MODEL, "expected the attributes"),
}


@pytest.mark.parametrize(("attributes", "status", "words"), BAD_ENGINES.values(), ids=BAD_ENGINES)
def test_the_embedded_bytes_are_checked_before_the_runtime_sees_them(attributes, status, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.data").write_bytes(WEIGHTS["w"].tobytes())
    onnx.save(around(tampered(**attributes)), "host.onnx")
    line = foxfire.check("host.onnx", devices=["interpreter", "onnxruntime"]).nodes[1]
    assert (line.status, words in line.reason) == (status, True), line.reason
    with pytest.raises(FoxfireError, match="node 'inner'"):
        Session("host.onnx", devices=["interpreter", "onnxruntime"])


def test_wrap_wants_a_name_for_each_input():
    with pytest.raises(FoxfireError, match=r"inputs \['image', 'skip'\], got \['x'\]"):
        engine.wrap(block(), ["x"], ["a", "t"])


def test_a_wrong_shape_inside_an_engine_names_it_and_the_session_carries_on():
    session = Session(around(wrapped(block())), devices=["interpreter", "onnxruntime"])
    with pytest.raises(FoxfireError, match=r"node 'inner' \(Engine\): ONNX Runtime") as caught:
        session.run(None, feed() | {"s": feed(height=3)["s"]})
    assert caught.value.status == Status.MISMATCHING_SHAPE
    assert_same_as_alone(session, "float", feed())


def test_the_example_runs_on_cpu(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/engine.py"))
    assert "block (Engine) runs on onnxruntime0" in capsys.readouterr().out
