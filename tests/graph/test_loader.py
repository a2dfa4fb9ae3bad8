import gc
import gzip
import pickle
import weakref

import numpy as np
import onnx
import pytest
from google.protobuf import json_format, text_format
from onnx import helper, numpy_helper

import foxfire
from foxfire import Status
from foxfire.graph.loader import load
from foxfire.graph.weights import split_weights, without_weights
from foxfire.graph.writer import to_proto
from foxfire.limits import LIMITS
from tests.support.graphs import parse_model, refused, run_model

X = {"x": np.array([1, -2], np.float32)}
TABLE = np.arange(4000, dtype=np.float32)


def small(body, opset=21, **weights):
    return parse_model(f"g (float[2] x) => (float[2] y) {{ {body} }}", opset, **weights)


def lookup():
    return parse_model("g (int64 i) => (float y) { y = Gather(table, i) }", table=TABLE)


NOT_MODELS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n",
    "HTML": b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "cut off": lookup().SerializeToString()[:9000],
    "zip": b"PK\x03\x04" + bytes(40),
    "gzip": gzip.compress(lookup().SerializeToString()),
    "pickle": pickle.dumps({"weights": [1.0]}),
    "safetensors": (20).to_bytes(8, "little") + b'{"__metadata__": {}}',
    "does not parse as protobuf": bytes(range(7, 200)),
    "does not parse as JSON": b'{"error": "not found"}',
    "does not parse as protobuf text": b"Entry not found",
    "does not parse as ONNX's text syntax": b"<ir_version: 8> g (float x) => (float y) { y = Relu(x }",
    "no graph": onnx.ModelProto(ir_version=8).SerializeToString(),
}


@pytest.mark.parametrize(("cause", "data"), NOT_MODELS.items(), ids=NOT_MODELS)
def test_a_file_that_is_no_model_says_what_it_is(tmp_path, cause, data):
    (path := tmp_path / "model.onnx").write_bytes(data)
    with refused(Status.INVALID_PROTOBUF, "model.onnx", cause):
        load(path)
    assert cause in foxfire.check(data, "interpreter").message


def test_a_path_that_is_no_file_is_refused(tmp_path):
    (tmp_path / "empty.onnx").touch()
    with refused(Status.INVALID_MODEL, "missing.onnx", "no such file"):
        load(tmp_path / "missing.onnx")
    with refused(Status.INVALID_MODEL, "folder"):
        load(tmp_path)
    with refused(Status.INVALID_SIZE, "empty"):
        load(tmp_path / "empty.onnx")


TEXT_FORMATS = {
    "protobuf": text_format.MessageToString,
    "json": json_format.MessageToJson,
    "onnx": onnx.printer.to_text,
}
SAVINGS = {
    "plain": str.encode,
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines": lambda text: f"\n\n  {text}\n\n".encode(),
}


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
@pytest.mark.parametrize("write", TEXT_FORMATS.values(), ids=TEXT_FORMATS)
def test_text_formats_load(write, save):
    data = save(write(small("y = Add(x, w)", w=np.float32([10, 20]))))
    np.testing.assert_array_equal(run_model(data, X)[0], [11, 18])


def changed(model, change):
    change(model)
    return model


FAULTS = {
    "undefined input": (small("[n] y = Add(x, z)"), Status.INVALID_MODEL, "node 'n' (Add): its input 'z'"),
    "undefined output": (small("z = Neg(x)"), Status.INVALID_MODEL, "output 'y'"),
    "defined twice": (small("y = Neg(x) y = Abs(x)"), Status.INVALID_MODEL, "'y' is defined twice"),
    "cycle": (small("[n] y = Add(x, z) z = Neg(y)"), Status.INVALID_MODEL, "node 'n' (Add) can never run"),
    "input count": (small("[n] y = Add(x)"), Status.INVALID_MODEL, "node 'n' (Add): expected 2 inputs"),
    "unknown operator": (small("[n] y = Frob(x)"), Status.UNSUPPORTED_OPERATOR, "node 'n' (Frob): unknown operator"),
    "operator too new": (small("y = Gelu(x)", 17), Status.UNSUPPORTED_OPERATOR, "newer than the model's opset 17"),
    "unknown attribute": (small("y = Neg<fast = 1>(x)"), Status.UNSUPPORTED_ATTRIBUTE, "'fast'"),
    "attribute type": (small('y = Softmax<axis = "last">(x)'), Status.INVALID_MODEL, "expected INT, got STRING"),
    "missing attribute": (small("y = Concat(x)"), Status.INVALID_MODEL, "'axis' is missing"),
    "mixed types": (small("y = Add(x, w)", w=np.ones(2)), Status.MISMATCHING_DATATYPE, "got tensor(double)"),
    "illegal type": (small("y = Not(x)"), Status.UNSUPPORTED_DATATYPE, "tensor(float)"),
    "output type": (small("y = Shape(x)"), Status.MISMATCHING_DATATYPE, "declared as tensor(float)"),
    "shape conflict": (small("[n] y = Add(x, w)", w=np.ones(3, "f")), Status.MISMATCHING_SHAPE, "node 'n' (Add)"),
    "domain": (small("y = other.Neg(x)"), Status.INVALID_MODEL, "no opset of domain 'other'"),
    "opset": (small("y = Neg(x)", 999), Status.UNSUPPORTED_VERSION, "opset 999"),
    "IR version": (
        changed(small("y = Neg(x)"), lambda model: setattr(model, "ir_version", 99)),
        Status.UNSUPPORTED_VERSION,
        "IR version 99",
    ),
    "short tensor": (
        changed(lookup(), lambda model: model.graph.initializer[0].dims.append(2)),
        Status.INVALID_MODEL,
        "tensor 'table': float32[4000,2] needs 32000 bytes, got 16000",
    ),
}


@pytest.mark.parametrize(("model", "status", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_check_and_a_load_refuse_a_fault_alike(model, status, cause):
    data = model.SerializeToString()
    with refused(status, cause):
        foxfire.Session(data, "interpreter")
    report = foxfire.check(data, "interpreter")
    assert report.status == status
    assert cause in report.message


def test_unsorted_nodes_without_names_or_shapes_load(backend):
    branch = "<then_branch = t () => (r) { r = Neg(b) }, else_branch = e () => (s) { s = Identity(a) }>"
    model = parse_model(f"g (float[] x, bool c) => (y) {{ y = If(c) {branch} b = Add(a, a) a = Abs(x) }}")
    model.opset_import.add(domain="never.used", version=7)
    session = foxfire.Session(model, backend)
    np.testing.assert_array_equal(session.run(None, X | {"c": np.array(True)})[0], [-2, -4])
    assert [node.name for node in session.report.nodes] == ["Abs_2", "Add_1", "If_0"]


@pytest.mark.parametrize("ir_version", [2, 3])
def test_weights_that_an_old_model_lists_as_inputs_are_weights(backend, ir_version):
    model = parse_model("g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", 1, w=np.float32([10, 20]))
    model.ir_version = ir_version
    if ir_version < 3:
        model.ClearField("opset_import")
    session = foxfire.Session(model, backend)
    assert [spec.name for spec in session.get_inputs() + session.get_overridable_initializers()] == ["x"]
    np.testing.assert_array_equal(session.run(None, X)[0], [11, 18])


def test_an_initializer_that_is_an_input_is_a_default_and_is_not_folded(backend):
    text = "g (float[2] x, float[2] w) => (float[2] y) { n = Neg(w) y = Add(x, n) }"
    session = foxfire.Session(parse_model(text, w=np.float32([10, 20])), backend)
    np.testing.assert_array_equal(session.run(None, X)[0], [-9, -22])
    np.testing.assert_array_equal(session.run(None, X | {"w": X["x"]})[0], [0, 0])


def sparse_model(indices):
    model = parse_model("g (float[2] x) => (float[2,2] y) { y = Add(x, w) }")
    values, positions = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, positions, [2, 2]))
    return model


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]], ids=["flat", "coordinates"])
def test_a_sparse_initializer_is_made_dense(backend, indices):
    np.testing.assert_array_equal(run_model(sparse_model(indices), X, backend)[0], [[1, 3], [8, -2]])


def test_a_sparse_index_out_of_range_is_refused():
    with refused(Status.INVALID_MODEL, "sparse tensor 'w'"):
        load(sparse_model([1, 4]))


def test_a_session_does_not_keep_the_proto_or_the_graph(backend):
    def alive():
        gc.collect()
        return sum(
            isinstance(each, onnx.ModelProto | onnx.TensorProto | type(function.graph)) for each in gc.get_objects()
        )

    function = load(lookup())
    before = alive()
    session = foxfire.Session(lookup(), backend)
    assert alive() == before
    assert session.run(None, {"i": np.array(7)})[0] == 7


def test_a_weight_is_read_when_it_is_needed_and_freed_afterwards():
    tensor = load(lookup().SerializeToString()).graph.initializers["table"].const_value
    array = tensor.numpy()
    assert tensor.numpy() is array
    watcher = weakref.ref(array)
    del array
    assert watcher() is None


def test_a_model_splits_into_a_graph_and_its_large_weights():
    data, weights = split_weights(lookup().SerializeToString())
    assert data == without_weights(lookup())
    assert len(data) < 200
    np.testing.assert_array_equal(weights["table"].numpy(), TABLE)
    assert foxfire.check(data, "interpreter").ok
    with refused(Status.INVALID_MODEL, "'table' was not supplied"):
        foxfire.Session(data, "interpreter")


def test_a_written_model_is_valid_and_means_the_same():
    model = parse_model(
        """g (float[2] x, float[2] d) => (float[2] y, seq(float[N]) s) {
            a = test.Scale<by = 3.0>(x)
            c = Constant<value = bool {1}>()
            y = If(c) <then_branch = t () => (float[2] r) { r = Add(a, d) }, else_branch = e () => (x) {}>
            s = SequenceConstruct(x, w)
        }
        <domain: "test", opset_import: ["": 21]> Scale <by> (p) => (q) {
            f = Constant<value_float: float = @by>() one = Constant<value_float = 1.0>() g = Mul(f, one) q = Mul(p, g)
        }""",
        d=np.float32([10, 20]),
        w=TABLE,
    )
    written = to_proto(load(model))
    onnx.checker.check_model(written, full_check=True)
    y, (_, w) = run_model(written, X, "oracle")
    np.testing.assert_array_equal(y, [13, 14])
    np.testing.assert_array_equal(w, TABLE)


def nested(depth):
    body = "y0 = Neg(x)"
    for level in range(1, depth + 1):
        inner = f"t () => (y{level - 1}) {{ {body} }}"
        body = f"y{level} = If(c) <then_branch = {inner}, else_branch = e () => (x) {{}}>"
    return parse_model(f"g (float[2] x, bool c) => (y{depth}) {{ {body} }}")


LIMITED = {
    "max_nodes": (small("a = Neg(x) b = Neg(a) y = Neg(b)"), 3, Status.NO_SYSTEM_RESOURCES),
    "max_nesting": (nested(3), 3, Status.NO_SYSTEM_RESOURCES),
    "max_tensor_bytes": (lookup(), TABLE.nbytes, Status.NO_SYSTEM_MEMORY),
    "max_model_bytes": (lookup(), TABLE.nbytes, Status.NO_SYSTEM_MEMORY),
}


@pytest.mark.parametrize("limit", LIMITED)
def test_a_model_loads_at_a_limit_and_is_refused_past_it(monkeypatch, limit):
    model, size, status = LIMITED[limit]
    monkeypatch.setattr(LIMITS, limit, size)
    load(model)
    monkeypatch.setattr(LIMITS, limit, size - 1)
    with refused(status, limit):
        load(model)
