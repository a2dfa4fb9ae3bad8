"""Backend IDs, info, properties, options and the compatibility check."""

import numpy as np
import onnx
import pytest

import foxfire
from foxfire import Status, Support
from foxfire.onnxifi import BackendInfo, BackendProperty, GraphProperty, Optimization
from tests.support.graphs import parse_model, refused
from tests.support.onnxifi import doubling

X = {"x": np.float32([1, 2])}


def test_a_backend_id_stays_valid_and_no_other_is(api):
    (backend_id,) = api.get_backend_ids()
    api.release_backend_id(backend_id)
    assert api.get_backend_ids() == [backend_id]
    assert api.get_backend_info(backend_id, BackendInfo.NAME) == "Foxfire"
    for call in (api.release_backend_id, api.init_backend, lambda each: api.get_backend_info(each, 1)):
        with refused(Status.INVALID_ID):
            call("id-0")


def test_t14_every_mandatory_info_key_is_answered(api):
    (backend_id,) = api.get_backend_ids()
    info = {key: api.get_backend_info(backend_id, key) for key in (*range(9), *range(10, 15), 20, 21, 22)}
    assert {key for key, value in info.items() if isinstance(value, str)} == {1, 2, 3, 4, 5, 7, 8}
    assert (info[0], info[6]) == (0x0000000100000000, 0x08)
    assert "onnxSetIOAndRunGraphFunction" in info[4].split()
    assert str(onnx.IR_VERSION) in info[7].split()
    assert f"ai.onnx:{onnx.defs.onnx_opset_version()}" in info[8].split()
    assert info[10] & 0x01, "thread safe"
    assert info[20] >= info[21] > 64 << 20
    assert info[22] > 0
    with refused(Status.UNSUPPORTED_ATTRIBUTE, "44"):
        api.get_backend_info(backend_id, 44)


def test_each_listed_extension_has_a_function(local):
    (backend_id,) = local.get_backend_ids()
    marker, *names = local.get_backend_info(backend_id, BackendInfo.EXTENSIONS).split()
    functions = {name: local.get_extension_function_address(backend_id, name) for name in names}
    assert marker == "onnx_extension_function"
    assert functions["onnxWaitEventForFunction"] == local.wait_event_for
    with refused(Status.UNIDENTIFIED_NAME):
        local.get_extension_function_address(backend_id, "onnxFlyFunction")


def test_a_backend_is_released_after_its_graphs(api):
    backend = api.init_backend(api.get_backend_ids()[0], {BackendProperty.OPTIMIZATION: Optimization.LOW_LATENCY})
    graph = api.init_graph(backend, doubling())
    with refused(Status.INVALID_STATE, "1 graph"):
        api.release_backend(backend)
    api.release_graph(graph)
    api.release_backend(backend)
    for call in (api.release_backend, api.init_event, lambda each: api.init_graph(each, doubling())):
        with refused(Status.INVALID_BACKEND):
            call(backend)


@pytest.mark.parametrize(("properties", "status"), [({4: 0}, "UNSUPPORTED_PROPERTY"), ({1: 9}, "INVALID_PROPERTY")])
def test_bad_properties(api, properties, status):
    with refused(Status[status]):
        api.init_backend("", properties)
    with refused(Status[status]):
        api.init_graph("", doubling(), properties=properties)


def test_auto_instrument_nodes_traces_every_run(load):
    assert load.run(load(doubling()), X).trace is None
    traced = load(doubling(), properties={GraphProperty.AUTO_INSTRUMENT_NODES: 1})
    assert "Add" in {span.args.get("op_type") for span in load.run(traced, X).trace.spans}


def test_options(api, load):
    graph = load(doubling())
    assert api.get_option("trace_level") == "15"
    api.set_option("trace_level", "1")
    try:
        assert [span.name for span in load.run(graph, X, trace=True).trace.spans] == ["run"]
    finally:
        api.set_option("trace_level", "15")
    for value in ("many", "0", "64", "-1"):
        with refused(Status.UNSUPPORTED_ATTRIBUTE, "trace_level"):
            api.set_option("trace_level", value)
    for call in (api.get_option, lambda name: api.set_option(name, "1")):
        with refused(Status.INVALID_NAME, "trace_level"):
            call("glow_num_devices")


def test_a_client_cannot_name_a_folder_of_the_server(remote, tmp_path):
    with refused(Status.INVALID_NAME):
        remote.set_option("capture_dir", str(tmp_path))


def test_the_devices_cannot_change_under_a_graph_or_to_nonsense(local):
    devices, graph = local.get_option("devices"), local.init_graph("", doubling())
    with refused(Status.INVALID_STATE, "graphs are loaded"):
        local.set_option("devices", "interpreter")
    local.release_graph(graph)
    with refused(Status.UNSUPPORTED_ATTRIBUTE, "abacus"):
        local.set_option("devices", "abacus")
    assert local.get_option("devices") == devices
    assert local.get_backend_compatibility("", doubling()).ok


def test_the_check_reports_every_node(api):
    model = parse_model("""
        faults (float[2] x) => (float[2] y) {
            [first] a = test.Frobnicate(x)
            [second] b = Relu(x)
            [third] c = test.Twiddle(b)
            [fourth] y = Add(a, c)
        }""")
    report = api.get_backend_compatibility("", model)
    assert report.status == Status.UNSUPPORTED_OPERATOR
    assert "Frobnicate" in report.message
    faults = {node.name: node.reason for node in report.nodes if node.support == Support.UNSUPPORTED}
    assert [node.name for node in report.nodes] == ["first", "second", "third", "fourth"]
    assert faults.keys() == {"first", "third"}
    assert "Twiddle" in faults["third"]


def test_check_and_load_agree_on_devices_and_memory(api, load):
    text = "two (float[N,64] x) => (float[N,64] y) { [product] p = MatMul(x, w) [relu] y = Relu(p) }"
    model = parse_model(text, w=np.ones((64, 64), np.float32))
    plan = '{"partitions": [{"device": "interpreter0", "nodes": "relu"}, {"device": "interpreter1"}]}'
    report = api.get_backend_compatibility("", model, plan=plan)
    assert report.status == Status.SUCCESS
    assert {node.name: node.device for node in report.nodes} == {"product": "interpreter1", "relu": "interpreter0"}
    assert report.memory_bytes >= 64 * 64 * 4
    assert api.get_graph_report(load(model, plan=plan)) == report


def test_the_check_needs_no_weights(api):
    """The weight would take 2 GiB, and its file does not exist."""
    model = parse_model("huge (int64[N] i) => (float[N,1024] y) { y = Gather(w, i) }")
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[1 << 19, 1024], data_location=1)
    weight.external_data.add(key="location", value="missing.bin")
    report = api.get_backend_compatibility("", model)
    assert report.status == Status.NO_DEVICE_MEMORY
    assert report.memory_bytes >= 2**31
    assert [node.op_type for node in report.nodes] == ["Gather"]


def _future_opset():
    model = doubling()
    model.opset_import[0].version = 999
    return model.SerializeToString()


BAD_MODELS = {
    "no bytes": (b"", Status.INVALID_SIZE, "empty"),
    "not protobuf": (b"\xff\x00\xfe\x01" * 9, Status.INVALID_PROTOBUF, "not an ONNX model"),
    "undefined value": (parse_model("g (float x) => (float y) { y = Add(x, z) }"), Status.INVALID_MODEL, "'z'"),
    "future opset": (_future_opset(), Status.UNSUPPORTED_VERSION, "999"),
    "unknown operator": (
        parse_model("g (float x) => (float y) { [odd] y = test.Odd(x) }"),
        Status.UNSUPPORTED_OPERATOR,
        "'odd'",
    ),
}


@pytest.mark.parametrize(("model", "status", "word"), BAD_MODELS.values(), ids=BAD_MODELS)
def test_t10_a_bad_model_has_its_precise_status(api, model, status, word):
    assert api.get_backend_compatibility("", model).status == status == foxfire.check(model, "interpreter").status
    with refused(status, word):
        api.init_graph("", model)


def test_t10_a_model_that_does_not_fit_is_rolled_back(api, load):
    """The device holds 64 MiB."""

    def table(mebibytes):
        text = "table (int64[N] i, uint8[M] w) => (uint8[N] y) { y = Gather(w, i) }"
        return parse_model(text), {"w": np.full(mebibytes << 20, 7, np.uint8)}

    fillers = [load(*table(7)) for _ in range(9)]
    for _ in range(3):
        with refused(Status.NO_DEVICE_MEMORY, "interpreter1"):
            load(*table(7))
    api.release_graph(fillers[0])
    assert load.run(load(*table(7)), {"i": np.int64([-1])}).outputs["y"] == [7]
