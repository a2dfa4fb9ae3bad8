"""Files in the two dialects that Glow writes."""

import numpy as np
import pytest
from google.protobuf import text_format
from onnx import TensorProto, helper

import foxfire
from foxfire import Status
from foxfire.operators.glow.tables import fuse_table
from tests.support.graphs import make_model, refused, run_model
from tests.support.oracle import assert_same

TABLE = np.array([[0, 15], [30, 0]], np.float32)
BAGS = {"i": np.array([0, 1, 1]), "l": np.array([2, 1], np.int32)}
SUMS = np.array([[30, 15], [30, 0]], np.float32)


def plain(nodes, feed, weights=None, **doc_strings):
    """Each node is its operator, its inputs and its output with spaces between them, and its attributes."""
    made = [helper.make_node(text.split()[0], text.split()[1:-1], text.split()[-1:], **rest) for text, rest in nodes]
    model = make_model(made, feed, ["y"], weights, opset=9)
    model.producer_name, model.graph.name = "ONNXModelWriter", ""
    for each in (*model.graph.input, *model.graph.initializer, *model.graph.output):
        each.doc_string = doc_strings.get(each.name, "")
    return model


def test_a_text_file_with_plain_names(backend, tmp_path):
    model = plain([("SparseLengthsSum t i l s", {"length1": 0}), ("Flip s y", {})], BAGS, {"t": TABLE})
    (tmp_path / "m.onnxtxt").write_text(text_format.MessageToString(model))
    assert_same(run_model(tmp_path / "m.onnxtxt", BAGS, backend), [SUMS[::-1]])


@pytest.mark.parametrize(
    ("name", "kind", "stated", "dtype"),
    [
        ("FusedRowwiseQuantizedSparseLengthsSum", "ui8fused", "", np.float32),
        ("FusedRowwiseQuantizedSparseLengthsSum", "ui4fused", "ui4fused", np.float32),
        ("SparseLengthsSumFused8BitRowwise", "ui8fused", "", np.float32),
        ("SparseLengthsSumFused4BitRowwise", "ui4fusedfp16", "", np.float16),
    ],
)
def test_the_kind_of_a_table(backend, name, kind, stated, dtype):
    model = plain([(f"{name} t i l y", {})], BAGS, {"t": fuse_table(TABLE, kind)}, t=stated)
    assert_same(run_model(model, BAGS, backend), [SUMS.astype(dtype)])


def test_a_converted_table(backend):
    target = TensorProto(data_type=TensorProto.UINT8, dims=[2, 6], doc_string="ui8fusedfp16")
    nodes = [("ConvertTo t h", {"shape": target}), ("FusedRowwiseQuantizedSparseLengthsSum h i l y", {})]
    model = plain(nodes, BAGS, {"t": fuse_table(TABLE)}, t="ui8fused")
    assert_same(run_model(model, BAGS, backend), [SUMS.astype(np.float16)], 1e-3)


def test_scales_beside_the_table(backend):
    weights = {"t": np.array([[1, 16], [15, 0]], np.uint8), "p": np.array([[1, -1], [2, 0]], np.float32)}
    assert_same(
        run_model(plain([("SparseLengthsSum8BitsRowwise t i l p y", {})], BAGS, weights), BAGS, backend), [SUMS]
    )


def test_scales_follow_the_tensors(backend):
    feed = {"x": np.array([[[[1], [2]]]], np.float32)}
    nodes = [
        ("Quantize x q", {"scale": 0.5, "offset": 4, "elem_kind": "i8"}),
        ("Conv q w b c", {"kernel_shape": [1, 2], "out_scale": 0.25, "out_offset": -10}),
        ("Flatten c f", {}),
        ("RescaleQuantized f r", {"scale": 0.125, "offset": 0}),
        ("Dequantize r y", {}),
    ]
    weights = {"w": np.array([[[[3], [2]]]], np.int8), "b": np.array([4], np.int32)}
    model = plain(nodes, feed, weights, w="i8:2.0:1", b="i32:0.5:0")  # The filter is [4, 2], and the bias 2.
    assert_same(run_model(model, feed, backend), [np.array([[10]], np.float32)])


def test_a_comparison_declared_as_float():
    feed = {"a": TABLE}
    model = plain([("CmpLTE a a y", {})], feed)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [2, 2]))
    with foxfire.Session(model, "interpreter") as session:
        assert session.get_outputs()[0].type == "tensor(bool)"
        assert session.run(None, feed)[0].all()


REFUSALS = {
    "Glow's internal graph": ([("Glow_Relu x y", {})], "", Status.UNSUPPORTED_OPERATOR),
    "instrumentation": ([("TraceEvent x y", {})], "", Status.UNSUPPORTED_OPERATOR),
    "kind:scale:offset": ([("Dequantize x y", {})], "i8:half:0", Status.INVALID_MODEL),
    "does not store the scale of this result": ([("Add x x y", {})], "i8:0.5:0", Status.UNSUPPORTED_DATATYPE),
    "does not store the scale and offset of 't'": (
        *([("IntLookupTable x t", {"values": [0] * 256}), ("Dequantize t y", {})], "i8:0.5:0"),
        Status.INVALID_MODEL,
    ),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusals(cause):
    nodes, doc_string, status = REFUSALS[cause]
    with refused(status, cause):
        foxfire.Session(plain(nodes, {"x": np.zeros(2, np.int8)}, x=doc_string), "interpreter")
