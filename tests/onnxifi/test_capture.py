"""Saved models and runs, and their replay by `foxfire run`."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper

from foxfire.graph.loader import load
from foxfire.host.manager import HostManager
from foxfire.observers.attach import attach
from foxfire.observers.settings import ObserverSettings
from foxfire_server.cli import main
from tests.support.graphs import make_model, node_model
from tests.support.onnxifi import difference, doubling, lookup

A = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def capture(local, tmp_path):
    """Loads a model, runs it on each feed, and gives the folder that this adds."""
    local.set_option("capture_dir", tmp_path)

    def captured(model, feeds, weights=(), outputs=None):
        before, graph = set(tmp_path.iterdir()), local.init_graph("", model, weights)
        for feed in feeds:
            local.wait_event_for(local.set_io_and_run(graph, feed, outputs), 0)
        local.release_graph(graph)
        (folder,) = set(tmp_path.iterdir()) - before or [None]
        return folder

    return captured


def replay(folder):
    result = CliRunner().invoke(main, ["run", str(folder), "--device=interpreter", "--json"], catch_exceptions=False)
    return result.exit_code, [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def files_of(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("*/*"))


def test_t12_each_graph_has_its_own_folder_with_the_models_own_names(capture):
    first = capture(difference(), [[A], [A * 2]], weights={"b": A}, outputs=["plus"])
    second = capture(difference(), [[A, A]])
    assert files_of(first) == [f"test_data_set_{n}/{file}" for n in (0, 1) for file in ("input_0.pb", "output_1.pb")]
    assert len(files_of(second)) == 4
    saved = onnx.load_tensor(first / "test_data_set_1/output_1.pb")
    assert saved.name == "plus"
    assert_array_equal(numpy_helper.to_array(saved), A * 3)
    status, runs, _ = replay(first)
    assert (status, [run["match"] for run in runs]) == (0, [True, True])


def test_t12_a_failed_run_saves_its_inputs_and_error_but_no_outputs(capture):
    folder = capture(lookup(), [[np.int64([7])]])
    assert files_of(folder) == ["test_data_set_0/error.txt", "test_data_set_0/input_0.pb"]
    error = (folder / "test_data_set_0/error.txt").read_text()
    status, _, stderr = replay(folder)
    assert status == 1
    assert error.removeprefix("INVALID_VALUE: ").strip() in stderr


def test_a_replay_notices_another_answer(capture):
    folder = capture(doubling(), [[A[0]]])
    onnx.save_tensor(numpy_helper.from_array(A[0] * 3, "y"), folder / "test_data_set_0/output_0.pb")
    assert replay(folder)[0] == 1


def _kinds():
    tensor = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    optional = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, [2, 3]))
    nodes = [
        helper.make_node("DictVectorizer", ["scores"], ["row"], domain="ai.onnx.ml", string_vocabulary=["a", "ž"]),
        helper.make_node("ZipMap", ["row"], ["maps"], domain="ai.onnx.ml", classlabels_int64s=[7, 8]),
    ]
    maps = make_model(nodes, {"scores": helper.make_map_type_proto(TensorProto.STRING, tensor)}, ["maps"])
    row = helper.make_map_type_proto(TensorProto.INT64, tensor)
    maps.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(row))
    strings = np.array(["abc\0def\0", "ž", ""], object)
    return {
        "strings": (node_model("Identity", [strings])[0], [strings]),
        "sequences": (node_model("Identity", [[A]])[0], [[A, A[0]], []]),
        "optionals": (node_model("Identity", [optional])[0], [A, None]),
        "maps": (maps, [{"ž": 0.25}, {}]),
    }


@pytest.mark.parametrize(("model", "values"), _kinds().values(), ids=_kinds())
def test_every_kind_of_value_replays(capture, model, values):
    status, runs, stderr = replay(capture(model, [[value] for value in values]))
    assert (status, [run["match"] for run in runs]) == (0, [True] * len(values)), stderr


def test_a_capture_of_another_version_is_refused(capture):
    folder = capture(doubling(), [[A[0]]])
    assert json.loads((folder / "capture.json").read_text())["version"] == 1
    (folder / "capture.json").write_text('{"version": 2}')
    status, _, stderr = replay(folder)
    assert status == 1
    assert "version 2" in stderr


def test_captures_are_bounded(local, capture, caplog):
    local.set_option("max_capture_runs", 2)
    assert len(files_of(capture(doubling(), [[A[0]]] * 5))) == 4
    local.set_option("max_capture_bytes", 1)
    assert files_of(capture(doubling(), [[A[0]]])) == []
    assert capture(doubling(), []) is None
    assert "max_capture_bytes" in caplog.text


def test_a_name_stays_inside_the_folder_and_a_failure_to_save_fails_no_run(tmp_path, caplog):
    with HostManager(["interpreter"]) as host, attach(host, ObserverSettings(capture_dir=tmp_path / "captures")):
        network = host.add(load(doubling()), name="../up")
        (folder,) = (tmp_path / "captures").iterdir()
        assert folder.name.startswith("up-")
        folder.rename(tmp_path / "moved")
        assert_array_equal(network.run({"x": A[0]})["y"], A[0] * 2)
    assert "a capture is incomplete" in caplog.text
