"""The cuda device among others: placement, what crosses to the host, its budget, and its errors."""

import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import foxfire
from foxfire import Status, Support, Trace, TraceLevel
from foxfire.backends.cuda.machine.lanes import Lane
from foxfire.backends.cuda.machine.plans import Plan
from foxfire.graph.loader import load
from foxfire.host.devices.spec import parse_devices
from foxfire.host.manager import Batching, HostManager
from foxfire_server.cli import main
from tests.cuda.support import DEVICE, assert_close, device_with
from tests.support.graphs import refused, run_model
from tests.support.host import layers, model_of, rows, wait_for

TWO_CARDS = [device_with("name=a,threads=2"), device_with("name=b,threads=2")]
LOOKUP = model_of(
    "g (int64[N] i) => (float[N,4] y) { [look] rows = Gather(table, i) [bend] y = Tanh(rows) }",
    table=rows(5, 4),
)
# Its values take 4, 8, 16 and 32 bytes a row, so the sizes tell which of them crossed.
WIDEN = model_of("""g (float[N,1] x) => (float[N,8] y) {
    [first] two = Concat<axis = 1>(x, x)
    [second] four = Concat<axis = 1>(two, two)
    [third] y = Concat<axis = 1>(four, four)
}""")


@pytest.fixture
def crossings(monkeypatch):
    """The sizes of the copies to any card, and of those from one."""
    up, down, upload, download = [], [], Lane.upload, Lane.download
    monkeypatch.setattr(Lane, "upload", lambda lane, data, to: (up.append(data.size), upload(lane, data, to)))
    monkeypatch.setattr(Lane, "download", lambda lane, of, data: (down.append(data.size), download(lane, of, data)))
    return up, down


def test_a_node_that_it_lacks_goes_to_the_next_device(tmp_path):
    model = model_of("""g (float[N,3,3] x) => (float[N] y) {
        [before] a = Tanh(x) [lacking] b = Det(a) [after] y = Sigmoid(b)
    }""")
    devices, feed = [DEVICE, "cpu"], {"x": rows(2, 9).reshape(2, 3, 3)}
    report = foxfire.check(model, devices=devices)
    assert [(node.name, node.device) for node in report.nodes] == [
        *(("before", "cuda0"), ("lacking", "cpu0"), ("after", "cuda0"))
    ]
    assert [node.reason.partition(":")[0] for node in report.nodes] == ["", "device 'cuda0' lacks it", ""]
    with foxfire.Session(model, devices=devices) as session:
        assert_close(session.run(None, feed)[0], run_model(model, feed)[0])

    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    lines = CliRunner().invoke(main, ["check", str(path), "--device", DEVICE, "--device", "cpu"]).stdout.splitlines()
    assert any(line.split()[:1] == ["lacking"] and "cpu0" in line and "lacks" in line for line in lines)

    with foxfire.Session(model, devices=[DEVICE]) as alone:
        assert [node.support for node in alone.report.nodes] == [Support.NATIVE, Support.EMULATED, Support.NATIVE]
        assert_close(alone.run(None, feed)[0], run_model(model, feed)[0])


@pytest.mark.parametrize(
    ("devices", "up", "down"),
    [("aaa", [4], [32]), ("aab", [4, 16], [16, 32]), ("aca", [4, 16], [8, 32])],
)
def test_a_tensor_stays_on_its_card_between_partitions(crossings, devices, up, down):
    nodes = zip(devices, ("first", "second", "third"), strict=True)
    plan = {"partitions": [{"device": device, "nodes": node} for device, node in nodes]}
    with foxfire.Session(WIDEN, devices=[*TWO_CARDS, "interpreter:name=c"], plan=plan) as session:
        assert len(session.report.partitions) == 3
        assert session.run(None, {"x": np.float32([[3]])})[0].tolist() == [[3] * 8]
    assert crossings == (up, down)


def test_carried_state_stays_on_the_card_between_runs(crossings):
    model = model_of(
        """g (float[1,2,T] x, float[1,2,P] past) => (float[1,2,1] y, float[1,2,Q] present) {
        present = Concat<axis = 2>(past, x) y = ReduceSum(present, last)
    }""",
        last=np.int64([2]),
    )
    with foxfire.Session(model, devices=[DEVICE], carried={"past": "present"}) as session:
        sequence = session.open_sequence()
        totals = [sequence.run(None, {"x": np.float32([[[step], [-step]]])})[0].ravel().tolist() for step in range(6)]
        assert totals == [[total, -total] for total in (0, 1, 3, 6, 10, 15)]
        assert [[size for size in sizes if size] for sizes in crossings] == [[8] * 6, [8] * 6]
        assert sequence.get_state()["past"].tolist() == [[[0, 1, 2, 3, 4, 5], [0, -1, -2, -3, -4, -5]]]


def test_weights_cross_once_and_a_batch_once_each_way(crossings):
    with HostManager([DEVICE]) as host:
        network = host.add(load(LOOKUP), name="m", batching=Batching(max_batch_size=3, max_delay=3600))
        for _ in range(2):
            feeds = [{"i": np.int64(each)} for each in ([4], [0, -2])]
            for feed, run in [(feed, network.submit(feed)) for feed in feeds]:
                assert_close(run.result()["y"], run_model(LOOKUP, feed)[0])
    assert crossings == ([80, 24, 24], [48, 48])


@pytest.mark.parametrize(("plan", "placed"), [("replicated", [("a", "b")]), ("balanced", [("a",), ("b",)])])
def test_two_cards_share_a_model(plan, placed):
    model, feeds = layers(2, 16), [{"x": rows(3, 16, seed)} for seed in range(6)]
    with HostManager(TWO_CARDS) as host:
        network = host.add(load(model), name="m", plan=foxfire.session.read_plan(plan))
        assert [partition.devices for partition in network.report.partitions] == placed
        for feed, run in [(feed, network.submit(feed)) for feed in feeds]:
            assert_close(run.result()["y"], run_model(model, feed)[0])


def test_the_next_runs_inputs_are_copied_while_one_computes(crossings, monkeypatch):
    uploads, _ = crossings
    launch_piece, streams = Plan._launch_piece, set()

    def launch_late(plan, piece, addresses, lane, timed):
        streams.add(id(lane.stream))
        wait_for(lambda: len(uploads) == len(streams) == 2)
        return launch_piece(plan, piece, addresses, lane, timed)

    monkeypatch.setattr(Plan, "_launch_piece", launch_late)
    with HostManager([DEVICE]) as host:
        network = host.add(load(WIDEN), name="m")
        runs = [network.submit({"x": np.float32([[value]])}) for value in (1, 2)]
        assert [run.result()["y"].tolist() for run in runs] == [[[1] * 8], [[2] * 8]]


def test_a_model_goes_to_the_card_that_has_fewest():
    with HostManager(["cuda:simulate=on,gpu=0", "cuda:simulate=on,gpu=1"]) as host:
        networks = [host.add(load(WIDEN), name=name) for name in "ab"]
        assert [each.report.partitions[0].devices for each in networks] == [("cuda0",), ("cuda1",)]


def test_a_model_from_a_file_loads_again(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(LOOKUP.SerializeToString())
    for _ in range(2):
        with foxfire.Session(path, devices=[DEVICE]) as session:
            assert_close(session.run(None, feed := {"i": np.int64([1])})[0], run_model(LOOKUP, feed)[0])


def test_a_bad_index_is_an_error_that_leaves_the_device_usable():
    with foxfire.Session(LOOKUP, devices=[DEVICE]) as session:
        for bad in (5, -6, 1 << 40):
            with refused(Status.INVALID_VALUE, "'look'", f"index {bad} is out of range for a dimension of size 5"):
                session.run(None, {"i": np.int64([0, bad])})
            assert_close(session.run(None, feed := {"i": np.int64([4, -5])})[0], run_model(LOOKUP, feed)[0])


def test_a_trace_has_a_span_for_each_kernel():
    with foxfire.Session(LOOKUP, devices=[DEVICE]) as session:
        session.run(None, {"i": np.int64([0])}, trace=(trace := Trace()))
    spans = [span for span in trace.spans if span.level is TraceLevel.OPERATOR]
    assert {node for span in spans for node in span.args["nodes"].split(",")} == {"look", "bend"}
    assert all(span.duration_ns > 0 for span in spans)


def test_a_model_or_a_run_that_is_too_large_for_the_card_is_refused():
    with refused(Status.NO_DEVICE_MEMORY, "cuda0"):
        foxfire.Session(layers(1, 128), devices=[device_with("memory=32KiB")])
    with foxfire.Session(WIDEN, devices=[device_with("memory=32KiB")]) as session:
        with refused(Status.NO_DEVICE_MEMORY, "the run needs", "cuda0"):
            session.run(None, {"x": rows(2000, 1)})
        assert session.run(None, {"x": rows(2, 1)})[0].shape == (2, 8)


def test_fast_precision_is_reported():
    assert not foxfire.check(layers(1, 64), devices=[DEVICE]).rounded_nodes
    report = foxfire.check(layers(1, 64), devices=[DEVICE], precision="fast")
    assert "product0" in report.rounded_nodes and "tf32" in report.nodes[0].reason


def test_its_options():
    (spec,) = parse_devices(["cuda:gpu=01,simulate=Yes,precision=fast"])
    assert (spec.options, spec.runs) == ({"gpu": "1", "precision": "fast", "simulate": "on"}, 2)
    for texts, fallbacks in [
        (["cuda", "cuda:gpu=1"], [True, True]),
        (["cuda", "cuda:gpu=1", "cpu"], [False, False, True]),
        (["cuda:fallback=on", "cpu", "cuda"], [True, True, True]),
    ]:
        assert [spec.fallback for spec in parse_devices(texts)] == fallbacks
    for bad in ("gpu=-1", "gpu=first", "simulate=maybe"):
        with refused(Status.INVALID_PROPERTY, f"{bad.partition('=')[0]} must be"):
            parse_devices([f"cuda:{bad}"])


@pytest.mark.parametrize(("package", "device"), [("triton", "cuda:simulate=on"), ("cuda.bindings", "cuda")])
def test_without_the_extra_it_says_what_to_install(monkeypatch, package, device):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "foxfire.backends.cuda.machine.nvidia", raising=False)
    with refused(Status.BACKEND_UNAVAILABLE, "extra 'cuda'"):
        foxfire.Session(WIDEN, devices=[device])


@pytest.mark.slow
@pytest.mark.parametrize(("device", "absent"), [(DEVICE, "torch llvmlite"), ("cpu", "triton foxfire.backends.cuda")])
def test_a_device_imports_only_what_it_needs(tmp_path, device, absent):
    (path := tmp_path / "model.onnx").write_bytes(layers(1, 16).SerializeToString())
    script = f"""if True:
        import sys, numpy, foxfire
        foxfire.Session({str(path)!r}, devices=[{device!r}]).run(None, {{"x": numpy.ones((1, 16), "float32")}})
        assert not sys.modules.keys() & {absent.split()}
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
