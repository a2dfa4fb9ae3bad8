"""Workers serve the same models after changes that fail, that outlast a worker, or that come during a drain."""

import os
import queue
import signal

import pytest

from tests.serving import models
from tests.serving.pipelines import estate
from tests.serving.wire import Code, X, arrays_of, fails, request
from tests.serving.workers.placing import stub_at
from tests.serving.workers.test_as_one import IDS
from tests.serving.workers.test_life import TWO, replace_worker
from tests.support.server import PATIENCE_SECONDS, Server, wait_until

pytestmark = pytest.mark.slow


def offsets(server, model):
    with stub_at(server, 0) as first, stub_at(server, 1) as second:
        return [(each.infer(model, {"x": X})["y"] - 2 * X).max() for each in (first, second)]


def test_an_ensemble_is_built_again_in_all_or_in_none(tmp_path):
    def change_member(offset):
        models.save_folder(tmp_path / "affine", {1: models.affine(offset)}, estate.ROWS)
        stub.load("affine")

    def save_chain(output):
        estate.save_ensemble(tmp_path / "chain", estate.step("affine", {"x": "x"}, {output: "y"}))

    models.save_folder(tmp_path / "affine", {1: models.affine(1)}, estate.ROWS)
    save_chain("y")
    with Server(tmp_path, *TWO) as server, stub_at(server, 1) as stub:
        save_chain("absent")
        with fails(Code.INVALID_ARGUMENT, "absent"):
            stub.load("chain")
        change_member(2)
        assert offsets(server, "chain") == [1, 1]  # It keeps the member that it was checked against.

        save_chain("y")
        stub.load("chain")
        stub.call("RepositoryModelUnload", model_name="affine")
        replace_worker(server, 0)
        change_member(3)
        assert offsets(server, "chain") == [3, 3]


def test_a_load_during_the_drain_reaches_all(tmp_path):
    path = models.save(models.affine(1), tmp_path / "affine.onnx")
    with Server(tmp_path, *TWO, "--drain-seconds", 600) as server, stub_at(server, 1) as stub:
        server.terminate()
        wait_until(lambda: server.events("stopping"))
        models.save(models.affine(2), path)
        stub.load("affine")
        assert offsets(server, "affine") == [2, 2]


def test_a_worker_that_is_told_to_leave_first_answers_what_was_passed_to_it(tmp_path):
    body = """def execute(self, requests):
        while not pathlib.Path(json.loads(requests[0].parameters())["gate"]).exists(): time.sleep(0.01)
        return [pb.InferenceResponse([pb.Tensor("y", each.inputs()[0].as_numpy())]) for each in requests]"""
    estate.save_python(tmp_path / "models" / "gated", body, estate.X_TO_Y + "sequence_batching {}")
    marks = {"sequence_start": True, "gate": str(tmp_path / "gate")}
    server = Server(tmp_path / "models", *TWO, "--allow-python-models")
    with server, stub_at(server, 0) as staying, stub_at(server, 1) as leaving:
        lines = queue.SimpleQueue()
        stream = staying.stream(iter(lines.get, None))
        for id in IDS:
            lines.put(request("gated", {"x": X + id}, sequence_id=id, **marks))
        lines.put(request("absent", {"x": X}))  # It fails once the others have been queued.
        lines.put(None)
        wait_until(lambda: server.metric("foxfire_errors_total"))
        pid = server.worker_pids()[1]
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: leaving.send.future(request("absent", {})).exception().code() == Code.UNAVAILABLE)
        (tmp_path / "gate").touch()
        replies = list(stream)[:-1]
        assert [each.error_message for each in replies] == [""] * len(IDS)
        assert [arrays_of(each.infer_response)["y"].min() for each in replies] == [1 + id for id in IDS]
        wait_until(lambda: server.worker_pids()[1] != pid, "a replacement")
        assert staying.statistics("gated").inference_count == len(IDS)
        assert server.metric("nv_inference_count", model="gated") == len(IDS)


@pytest.mark.parametrize("exits", [False, True])
def test_a_model_that_only_one_worker_can_load_has_failed_at_start(tmp_path, exits):
    body = f"def initialize(self, args): os.mkdir({str(tmp_path / 'taken')!r})\ndef execute(self, requests): pass"
    estate.save_python(tmp_path / "models" / "exclusive", body)
    models.save(models.affine(1), tmp_path / "models" / "affine.onnx")
    options = ("--allow-python-models", *["--exit-on-error=true"] * exits)
    with Server(tmp_path / "models", *TWO, *options, ready=not exits) as server:
        if exits:
            assert server.process.wait(PATIENCE_SECONDS) == 1
            server.kill()
        else:
            assert offsets(server, "affine") == [1, 1]
            assert [each["reason"] for each in server.events("not ready")] == ["failed to load 'exclusive'"]
        assert ["FileExistsError" in each["error"] for each in server.events("load failed")] == [True]
