"""How descriptors bind to a model's inputs, outputs and weights."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

from foxfire import Status
from foxfire.onnxifi import Descriptor, Quantization
from tests.support.graphs import make_model, node_model, parse_model, refused
from tests.support.onnxifi import difference, doubling

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.ones((2, 3), np.float32)


def identity(example, **options):
    return node_model("Identity", [example], **options)[0]


def test_t1_names_bind_in_any_order_and_positions_only_without_names(load):
    graph = load(difference())
    by_name = load.run(graph, [Descriptor("b", B), Descriptor("a", A)], ["plus", "minus"]).outputs
    by_position = load.run(graph, [A, B], [Descriptor(), Descriptor()]).outputs
    for outputs in (by_name, by_position):
        assert_array_equal(outputs["minus"], A - 1)
        assert_array_equal(outputs["plus"], A + 1)
    assert list(load.run(graph, [A, B], ["plus"]).outputs) == ["plus"]


REFUSED = {
    "t1 unknown input": ({"a": A, "c": B}, None, Status.INVALID_NAME, "'c'"),
    "t1 repeated input": ([Descriptor("a", A), Descriptor("a", B)], None, Status.INVALID_NAME, "twice"),
    "t1 missing input": ({"a": A}, None, Status.UNIDENTIFIED_NAME, "'b'"),
    "t1 missing by position": ([A], None, Status.UNIDENTIFIED_NAME, "'b'"),
    "t1 too many": ([A, B, B], None, Status.INVALID_NAME, "3 inputs"),
    "t1 some named": ([Descriptor("a", A), B], None, Status.INVALID_NAME, "no name"),
    "t1 unknown output": ([A, B], ["times"], Status.INVALID_NAME, "'times'"),
    "t1 repeated output": ([A, B], ["plus", "plus"], Status.INVALID_NAME, "twice"),
    "t2 a type of equal width": ([A.view(np.int32), B], None, Status.MISMATCHING_DATATYPE, "int32"),
    "t3 transposed": ([A.reshape(3, 2), B], None, Status.MISMATCHING_SHAPE, "[3,2]"),
    "t3 flat": ([A.ravel(), B], None, Status.MISMATCHING_SHAPE, "[6]"),
    "t3 short, not partial": ([A[:1], B], None, Status.MISMATCHING_SHAPE, "[1,3]"),
    "t3 short inner axis": ([Descriptor(value=A[:1, :2], partial=True), B], None, Status.MISMATCHING_SHAPE, "[1,2]"),
    "t3 long": ([Descriptor(value=A.repeat(2, 0), partial=True), B], None, Status.MISMATCHING_SHAPE, "[4,3]"),
    "t5 no other cast": ([A.astype(np.float64), B], None, Status.MISMATCHING_DATATYPE, "float64"),
    "t7 narrower output": ([A, B], [Descriptor("plus", dtype=np.float16)], Status.MISMATCHING_DATATYPE, "float16"),
    "t8 no data": ({"a": None, "b": B}, None, Status.INVALID_MEMORY_LOCATION, "'a'"),
}


@pytest.mark.parametrize(("inputs", "outputs", "status", "word"), REFUSED.values(), ids=REFUSED)
def test_a_bad_binding_is_refused_before_there_is_an_event(api, load, inputs, outputs, status, word):
    graph = load(difference())
    for bind in (api.set_io_and_run, api.set_graph_io):
        with refused(status, word):
            bind(graph, inputs, outputs)


def test_t3_a_partial_tensor_is_padded_on_axis_0(load):
    graph = load(difference())
    for rows, expected in ((1, [[1, 2, 3], [1, 1, 1]]), (0, B)):
        outputs = load.run(graph, [Descriptor(value=A[:rows], partial=True), B]).outputs
        assert_array_equal(outputs["plus"], expected)


VALUES = {
    "t4 complex64": np.complex64([1 + 2j, 3]),
    "t4 complex128": np.complex128([1 + 2j, 3]),
    "t4 bool": np.array([True, False, True]),
    "t8 empty": np.zeros((0, 3), np.int64),
    "bfloat16": np.array([1.5, -2], ml_dtypes.bfloat16),
    "int4": np.array([-8, 7, 1], ml_dtypes.int4),
    "uint64": np.uint64([2**64 - 1]),
    "strings": np.array(["abc\0def\0", "ž", ""], object),
    "scalar": np.array(3, np.float16),
    "not contiguous": A.T,
}


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_every_kind_of_tensor_travels(load, value):
    assert_array_equal(load.run(load(identity(value)), [value]).outputs["out0"], value, strict=True)


def test_a_scalar_input(load):
    model = parse_model("scale (float[2] x, float k) => (float[2] y) { y = Mul(x, k) }")
    assert_array_equal(load.run(load(model), [np.float32([1, 2]), np.array(3, np.float32)]).outputs["y"], [3, 6])


def test_sequences_travel(load):
    graph = load(identity([A]))
    first, second = load.run(graph, {"in0": [A, B[0]]}).outputs["out0"]
    assert_array_equal(first, A, strict=True)
    assert_array_equal(second, B[0], strict=True)
    assert load.run(graph, {"in0": []}).outputs["out0"] == []


def test_optionals_travel(load):
    optional = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, [2, 3]))
    graph = load(identity(optional))
    assert load.run(graph, {"in0": None}).outputs == {"out0": None}
    assert_array_equal(load.run(graph, {"in0": A}).outputs["out0"], A)


def test_maps_travel(load):
    scores = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    nodes = [
        helper.make_node("DictVectorizer", ["scores"], ["row"], domain="ai.onnx.ml", string_vocabulary=["a", "ž"]),
        helper.make_node("ZipMap", ["row"], ["maps"], domain="ai.onnx.ml", classlabels_int64s=[7, 8]),
    ]
    graph = load(make_model(nodes, {"scores": scores}, ["maps"]))
    assert load.run(graph, {"scores": {"ž": 0.5}}).outputs == {"maps": [{7: 0, 8: 0.5}]}
    assert load.run(graph, {"scores": {}}).outputs == {"maps": [{7: 0, 8: 0}]}


def test_t5_int32_is_widened_by_value_and_then_padded(load):
    graph = load(identity(np.zeros(4, np.int64)))
    outputs = load.run(graph, [Descriptor(value=np.int32([-1, 2**31 - 1]), partial=True)]).outputs
    assert_array_equal(outputs["out0"], np.int64([-1, 2**31 - 1, 0, 0]), strict=True)
    with refused(Status.MISMATCHING_DATATYPE):
        load.run(graph, [np.zeros(4, np.int16)])


def quantized_model():
    """`real` is (q - 10) / 2, and `out` is 4 * real - 3."""
    text = """
        quantized (int8[4] q) => (float[4] real, int8[4] out) {
            real = DequantizeLinear(q, half, ten)
            out = QuantizeLinear(real, quarter, minus_three)
        }"""
    return parse_model(text, half=np.float32(0.5), ten=np.int8(10), quarter=np.float32(0.25), minus_three=np.int8(-3))


QUANTIZED_INPUTS = {
    "the model's own parameters": (np.int8([8, 10, 12, 14]), Quantization(0.5, 10), [-1, 0, 1, 2]),
    "uint8, with its zero point 128 higher": (np.uint8([136, 138, 140, 142]), Quantization(0.5, 138), [-1, 0, 1, 2]),
    "another scale": (np.int8([-1, 0, 1, 2]), Quantization(1, 0), [-1, 0, 1, 2]),
    "a pair for each half": (np.int8([1, 2, 1, 2]), Quantization([1, 2], [0, 1], axis=0), [1, 2, 0, 2]),
    "padded with the zero point": (np.int8([12]), Quantization(0.5, 10), [1, 0, 0, 0]),
    "padded with the model's zero point": (np.int8([12]), None, [1, 0, 0, 0]),
}


@pytest.mark.parametrize(("value", "quantization", "real"), QUANTIZED_INPUTS.values(), ids=QUANTIZED_INPUTS)
def test_t6_a_quantized_input_keeps_its_meaning(load, value, quantization, real):
    given = Descriptor("q", value, quantization=quantization, partial=True)
    assert_array_equal(load.run(load(quantized_model()), [given]).outputs["real"], real)


QUANTIZED_OUTPUTS = {
    "as it is": (Descriptor("out"), np.int8([-7, -3, 1, 5]), Quantization(0.25, -3)),
    "as uint8": (Descriptor("out", dtype=np.uint8), np.uint8([121, 125, 129, 133]), Quantization(0.25, 125)),
    "requantized": (Descriptor("out", quantization=Quantization(1, 1)), np.int8([0, 1, 2, 3]), Quantization(1, 1)),
    "from floats": (
        Descriptor("real", dtype=np.uint8, quantization=Quantization(0.5, 2)),
        np.uint8([0, 2, 4, 6]),
        Quantization(0.5, 2),
    ),
}


@pytest.mark.parametrize(("wanted", "expected", "parameters"), QUANTIZED_OUTPUTS.values(), ids=QUANTIZED_OUTPUTS)
def test_t6_a_quantized_output_comes_in_the_type_asked_for(load, wanted, expected, parameters):
    result = load.run(load(quantized_model()), [np.int8([8, 10, 12, 14])], [wanted])
    assert_array_equal(result.outputs[wanted.name], expected, strict=True)
    assert result.quantization == {wanted.name: parameters}


def test_t6_parameters_are_never_ignored(load):
    given = Descriptor(value=np.int8([3, 5]), quantization=Quantization(0.5, 1))
    assert_array_equal(load.run(load(doubling()), [given]).outputs["y"], [2, 4])
    with refused(Status.MISMATCHING_DATATYPE, "no single scale"):
        load.run(load(identity(given.value)), [given])
    with refused(Status.INVALID_VALUE, "zero point"):
        load.run(load(doubling()), [Descriptor(value=given.value, quantization=Quantization(1, 200))])


@pytest.mark.parametrize("api", ["local"], indirect=True)
def test_t7_an_output_buffer_is_checked_and_never_overrun(load):
    graph, x, buffer = load(doubling()), np.float32([1, 2]), np.full(3, -1, np.float32)
    assert_array_equal(load.run(graph, [x], [Descriptor("y", buffer)]).outputs["y"], [2, 4])
    assert_array_equal(buffer, [2, 4, -1])
    with refused(Status.MISMATCHING_DATATYPE):
        load.run(graph, [x], [Descriptor("y", np.zeros(2, np.float16))])
    with refused(Status.MISMATCHING_SHAPE, "does not fit"):
        load.run(graph, [x * 5], [Descriptor("y", buffer[:1])])
    assert_array_equal(buffer, [2, 4, -1])


def test_t9_weights_are_owned_before_init_graph_returns(load):
    weight = B.copy()
    graph = load(difference(), {"b": weight})
    weight[:] = 100
    assert_array_equal(load.run(graph, [A]).outputs["plus"], A + 1)


def test_outputs_are_not_changed_by_later_runs(load):
    graph = load(identity(A))
    kept = [load.run(graph, [A + step]).outputs["out0"] for step in range(4)]
    assert_array_equal(kept, [A + step for step in range(4)])


OFFLINE = Descriptor("b", dtype=np.float32, shape=(2, 3), offline=True)


def test_an_offline_weight_comes_later(load):
    graph = load(difference(), iter([OFFLINE, Descriptor("a", A), Descriptor("b", B)]))
    assert_array_equal(load.run(graph, []).outputs["minus"], A - 1)


def test_a_weight_may_be_quantized(load):
    weight = Descriptor("b", np.full((2, 3), 130, np.uint8), quantization=Quantization([1, 2, 3], [128] * 3))
    assert_array_equal(load.run(load(difference(), [weight]), [A]).outputs["plus"], np.add(A, [2, 4, 6]))


def test_a_weight_supplies_external_data_that_is_never_read_from_a_file(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.bin").write_bytes(A.tobytes())
    model = difference()
    del model.graph.input[1]
    stored = model.graph.initializer.add(name="b", data_type=1, dims=[2, 3], data_location=TensorProto.EXTERNAL)
    stored.external_data.add(key="location", value="b.bin")
    with refused(Status.INVALID_MODEL, "'b'", "no access to files"):
        load(model.SerializeToString())
    assert_array_equal(load.run(load(model.SerializeToString(), {"b": B}), [A]).outputs["plus"], A + 1)


BAD_WEIGHTS = {
    "unknown": ({"c": B}, Status.INVALID_NAME, "'c'"),
    "repeated": ([Descriptor("b", B)] * 2, Status.INVALID_NAME, "twice"),
    "wrong type": ({"b": B.view(np.int32)}, Status.MISMATCHING_DATATYPE, "weight 'b'"),
    "wrong shape": ({"b": B.T}, Status.MISMATCHING_SHAPE, "weight 'b'"),
    "never delivered": ([OFFLINE], Status.UNIDENTIFIED_NAME, "'b'"),
    "not as promised": ([OFFLINE, Descriptor("b", B[:1])], Status.MISMATCHING_SHAPE, "offline"),
}


@pytest.mark.parametrize(("weights", "status", "word"), BAD_WEIGHTS.values(), ids=BAD_WEIGHTS)
def test_bad_weights(load, weights, status, word):
    with refused(status, word):
        load(difference(), weights)
