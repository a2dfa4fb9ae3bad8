"""Traces: with the event, in Chrome's files, and at an OpenTelemetry collector."""

import itertools
import json
import time
from decimal import Decimal

import numpy as np
import pytest

from foxfire import Status, Trace, TraceLevel
from foxfire.observers.chrome import ChromeFiles
from foxfire.tracing import Span
from foxfire_client import Client
from tests.support.collector import Collector
from tests.support.graphs import parse_model, refused
from tests.support.onnxifi import doubling, lookup
from tests.support.server import Server

X = [np.float32([1, -2])]
AWKWARD = 'a "quoted" \\ name\nof many more than thirty-two characters, ž'


def two_partitions():
    model = parse_model("two (float[N] x) => (float[N] y) { [relu] r = Relu(x) y = Neg(r) }")
    model.graph.node[1].name = AWKWARD
    plan = {"partitions": [{"device": "interpreter0", "nodes": "relu"}, {"device": "interpreter1"}]}
    return model, json.dumps(plan)


def test_t13_a_trace_has_every_step_with_whole_names_and_wall_clock_times(load, tmp_path):
    model, plan = two_partitions()
    graph, before = load(model, plan=plan), time.time_ns()
    trace = load.run(graph, X, trace=True).trace
    after, slack = time.time_ns(), 50_000_000
    assert {span.name: span.level.name for span in trace.spans} == {
        "run": "REQUEST",
        **dict.fromkeys(["bind", "queue", "partition 0", "partition 1"], "RUNTIME"),
        "transfer": "COPY",
        **dict.fromkeys(["relu", AWKWARD], "OPERATOR"),
    }
    assert all(
        before - slack < span.start_ns <= span.start_ns + span.duration_ns < after + slack for span in trace.spans
    )
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["args"]["op_type"] for each in events if each["name"] == AWKWARD] == ["Neg"]


@pytest.mark.parametrize("api", ["local"], indirect=True)
def test_a_fused_step_names_its_nodes(api, load):
    api.set_option("devices", "cpu")
    text = "fused (float[N,8] x) => (float[N,8] y) { [product] p = MatMul(x, w) [clip] y = Relu(p) }"
    graph = load(parse_model(text, w=np.eye(8, dtype=np.float32)))
    (span,) = load.run(graph, [np.ones((2, 8), np.float32)], trace=TraceLevel.OPERATOR).trace.spans
    assert "product" in span.args["nodes"]
    assert "clip" in span.args["nodes"]


def test_a_level_keeps_only_its_spans(load):
    graph = load(doubling())
    assert [span.args["op_type"] for span in load.run(graph, X, trace=TraceLevel.OPERATOR).trace.spans] == ["Add"]
    with refused(Status.INVALID_VALUE, "trace level"):
        load.run(graph, X, trace=64)


def test_t13_a_failed_run_keeps_its_trace(api, load):
    event = api.set_io_and_run(load(lookup()), [np.int64([9])], trace=True)
    spans = {span.name: span for span in api.wait_event_for(event, 0).trace.spans}
    assert spans.keys() >= {"bind", "queue", "partition 0", "first", "run"}
    assert spans["run"].args["status"] == "INVALID_VALUE"


def run_with(onnxifi, model, feeds, **options):
    """Setting the options again ends the exporters, which first write all that is pending."""
    for name, value in options.items():
        onnxifi.set_option(name, value)
    graph = onnxifi.init_graph("", model)
    for feed in feeds:
        onnxifi.wait_event_for(onnxifi.set_io_and_run(graph, feed), 0)
    onnxifi.release_graph(graph)
    onnxifi.set_option("trace_dir", "")


def runs_by_file(folder):
    files = [json.loads(path.read_text())["traceEvents"] for path in sorted(folder.glob("trace-*.json"))]
    return [[int(each["args"]["run"]) for each in events if each["name"] == "run"] for events in files]


def test_files_hold_one_run_in_so_many(local, tmp_path):
    run_with(local, doubling(), [X] * 10, trace_dir=tmp_path / "new", trace_every=4)
    ((first, *later),) = runs_by_file(tmp_path / "new")
    assert later == [first + 4, first + 8]


def test_files_rotate_and_only_the_newest_stay(local, tmp_path):
    (tmp_path / "notes.json").write_text("mine")
    run_with(local, doubling(), [X] * 40, trace_dir=tmp_path, trace_file_bytes=2000, trace_files=3)
    files = runs_by_file(tmp_path)
    runs = [run for each in files for run in each]
    assert len(files) == 3
    assert 3 <= len(runs) < 12
    assert runs == list(range(runs[0], runs[-1] + 1))
    assert (tmp_path / "notes.json").read_text() == "mine"


def test_a_folder_that_vanishes_costs_traces_and_no_run(local, tmp_path, caplog):
    local.set_option("trace_dir", tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    graph = local.init_graph("", doubling())
    results = [local.wait_event(local.set_io_and_run(graph, X)) for _ in range(3)]
    local.release_graph(graph)
    local.set_option("trace_dir", "")
    assert [each.outputs["y"].tolist() for each in results] == [[2, -4]] * 3
    assert caplog.text.count("traces are being lost") == 1


def test_bad_settings_are_refused_at_once(local, tmp_path):
    (tmp_path / "file").touch()
    bad = {"trace_dir": tmp_path / "file", "otel_endpoint": "localhost:4318", "trace_files": 0, "export_level": 99}
    for name, value in bad.items():
        with refused(Status.UNSUPPORTED_ATTRIBUTE, name):
            local.set_option(name, value)


def test_opentelemetry_nests_operators_in_partitions_and_marks_failures(local):
    with Collector() as collector:
        run_with(local, lookup(), [[np.int64([9])]], otel_endpoint=collector.url)
        local.set_option("otel_endpoint", "")
    spans = {span.name: span for span in collector.spans}
    assert collector.services == {"foxfire"}
    assert not spans["run"].parent_span_id
    assert spans["first"].parent_span_id == spans["partition 0"].span_id
    assert spans["partition 0"].parent_span_id == spans["queue"].parent_span_id == spans["run"].span_id
    assert spans["run"].status.code == spans["run"].status.STATUS_CODE_ERROR
    assert "'pick'" in spans["run"].status.message
    assert abs(spans["run"].start_time_unix_nano - time.time_ns()) < 600e9


@pytest.mark.slow
def test_a_server_honours_traceparent_and_writes_what_is_pending_when_it_stops(tmp_path):
    sampled, fenced, unsampled, parent = "1a" * 16, "2b" * 16, "3c" * 16, "4d" * 8
    with Collector() as collector:
        options = ("--otel-endpoint", collector.url, "--trace-dir", tmp_path, "--trace-every=0")
        with Server(*options) as server, Client(server.grpc) as client, client.init_graph(doubling()) as graph:
            graph.run(X)
            graph.run(X, traceparent=f"00-{sampled}-{parent}-01")
            graph.set_io_and_run(X, trace=True, traceparent=f"00-{unsampled}-{parent}-00").wait()
            graph.set_io(X)
            event = graph.run_graph(fence := client.init_event(), traceparent=f"00-{fenced}-{parent}-01")
            fence.signal()
            event.wait()
    roots = {span.trace_id.hex(): span.parent_span_id.hex() for span in collector.spans if span.name == "run"}
    assert roots == {sampled: parent, fenced: parent}
    assert {span.trace_id.hex() for span in collector.spans} == {sampled, fenced}
    assert list(map(len, runs_by_file(tmp_path))) == [3]


@pytest.mark.parametrize(("name", "service"), [("", "ranker"), ("sorter", "sorter")])
def test_the_variables_of_opentelemetry_name_the_service(local, monkeypatch, name, service):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=search,service.name=ranker")
    monkeypatch.setenv("OTEL_SERVICE_NAME", name)
    with Collector() as collector:
        run_with(local, doubling(), [X], otel_endpoint=collector.url)
        local.set_option("otel_endpoint", "")
    assert collector.services == {service}


@pytest.mark.parametrize("shared", [False, True], ids=["a trace for each run", "one trace for all"])
def test_the_events_of_a_track_nest_when_runs_overlap_and_steps_abut(tmp_path, shared):
    rng, traces = np.random.default_rng(0), []
    for number in range(30):
        edges = (1_800_000_000 * 10**9 + rng.integers(300_000) + rng.integers(3000, size=12).cumsum()).tolist()
        extents = [*itertools.pairwise(edges), (edges[0], edges[-1])]
        spans = [Span("step", TraceLevel.RUNTIME, a, b - a, 7, {"run": str(number)}) for a, b in extents]
        traces.append(Trace(spans=spans))
    if shared:
        Trace(spans=[span for trace in traces for span in trace.spans]).save(tmp_path / "trace.json")
    else:
        exporter = ChromeFiles(tmp_path, 1 << 20, 1)
        for trace in traces:
            exporter.export(trace)
    (file,) = tmp_path.iterdir()
    events = [each for each in json.loads(file.read_text(), parse_float=Decimal)["traceEvents"] if each["ph"] == "X"]
    assert len(events) == 30 * 12
    for a, b in itertools.permutations(events, 2):
        assert a["tid"] != b["tid"] or not a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]
    assert shared or len({(each["args"]["run"], each["tid"]) for each in events}) == 30
