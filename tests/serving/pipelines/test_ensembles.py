import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from click.testing import CliRunner

from foxfire import backends
from foxfire.host.manager import HostManager
from foxfire.tracing import Trace
from foxfire_server.cli import main
from foxfire_server.repository.layout import Root
from foxfire_server.repository.manager import Repository
from foxfire_server.repository.served import RequestOptions
from foxfire_server.settings import ServerSettings
from tests.serving.models import affine, save, save_folder
from tests.serving.pipelines.estate import ROWS, X_TO_Y, save_ensemble, save_python, step, tensor
from tests.serving.wire import Code, X, arrays_of, fails, request
from tests.support import card
from tests.support.graphs import parse_model

equal = np.testing.assert_array_equal


def twice(member):
    return step(member, {"x": "x"}, {"y": "between"}), step(member, {"x": "between"}, {"y": "y"})


def test_values_pass_from_step_to_step_and_each_model_counts_its_own(stub):
    before = {name: stub.statistics(name).inference_count for name in ("chain", "scripted", "affine")}
    rows = np.tile(X, (2, 1))
    outputs = stub.infer("chain", {"x": rows})
    equal(outputs["y"], 2 * (3 * rows + 0.5) + 1, strict=True)
    equal(outputs["z"], -(3 * rows + 0.5), strict=True)
    assert {stub.statistics(name).inference_count - count for name, count in before.items()} == {2}
    assert stub.call("ModelMetadata", name="chain").platform == "ensemble"
    with fails(Code.INVALID_ARGUMENT, "step 1 (model 'scripted'): too blue"):
        stub.infer("chain", {"x": X}, do="refuse")


def test_independent_steps_run_side_by_side_and_unneeded_ones_not_at_all(stub, root, name, tmp_path):
    steps = [step("scripted", {"x": "x"}, {"y": output}) for output in "yz"]
    save_ensemble(root / name, *steps, signature=X_TO_Y + tensor("output", "z"))
    stub.load(name)
    assert stub.infer(name, {"x": X}, do="meet", place=str(tmp_path)).keys() == {"y", "z"}
    before = stub.statistics("scripted").inference_count
    assert stub.infer(name, {"x": X}, ["z"]).keys() == {"z"}
    assert stub.statistics("scripted").inference_count == before + 1


def test_each_step_is_batched_by_its_own_model(stub, root, name):
    config = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    save_folder(root / f"{name}-member", {1: affine()}, config)
    save_ensemble(root / name, *twice(f"{name}-member"), signature=X_TO_Y.replace("8", "1"))
    stub.load(name)
    answers = [arrays_of(each.infer_response)["y"] for each in stub.stream(request(name, {"x": X + n}) for n in (0, 1))]
    equal(answers, [4 * X + 3, 4 * X + 7])
    assert stub.statistics(f"{name}-member").execution_count == 2


def test_shapes_pass_as_in_triton(stub, root, name):
    """A row loses its batch axis for a model without one, and one value for each row is [N, 1]."""
    save(parse_model("g (float[4] x) => (float[4] y) { y = Neg(x) }"), root / f"{name}-one.onnx")
    graph = "g (float[N,4] x) => (int64[N] label) { label = ArgMax<axis=1, keepdims=0>(x) }"
    save(parse_model(graph), root / f"{name}-label.onnx")
    steps = step(f"{name}-one", {"x": "x"}, {"y": "y"}), step(f"{name}-label", {"x": "y"}, {"label": "label"})
    save_ensemble(root / name, *steps, signature=X_TO_Y + tensor("output", "label", "1", "INT64"))
    stub.load(name)
    outputs = stub.infer(name, {"x": X})
    equal(outputs["y"], -X, strict=True)
    equal(outputs["label"], np.array([[0]]), strict=True)


def test_an_ensemble_follows_its_member_and_drops_no_request(stub, root, name):
    member, done = f"{name}-member", threading.Event()
    save_folder(root / member, {1: affine(1)})
    save_ensemble(root / f"{name}-inner", *twice(member))
    save_ensemble(root / name, step(f"{name}-inner", {"x": "x"}, {"y": "y"}))
    stub.load(name)

    def offset():
        return float((stub.infer(name, {"x": X})["y"] - 4 * X)[0, 0]) / 3

    with ThreadPoolExecutor() as pool:
        seen = pool.submit(lambda: {offset() for _ in iter(done.is_set, True)})
        try:
            for version in (2, 3):
                save_folder(root / member, {version: affine(version)})
                stub.load(member)
                assert offset() == version
            save_folder(root / member, {4: parse_model("g (float[N,4] other) => (float[N,4] y) { y = Neg(other) }")})
            stub.load(member)
        finally:
            done.set()
    assert seen.result() <= {1, 2, 3} and offset() == 3
    assert f"step 0 (model '{member}'): the model has no input 'x'" in stub.index()[f"{name}-inner", "1"].reason

    stub.call("RepositoryModelUnload", model_name=member)
    assert not stub.call("ModelReady", name=name).ready
    shutil.rmtree(root / member / "4")
    stub.load(member)
    assert offset() == 3


def test_members_that_came_with_an_ensemble_can_leave_with_it(tmp_path):
    for name in ("own", "asked"):
        save(affine(), tmp_path / f"{name}.onnx")
    save_ensemble(tmp_path / "both", step("own", {"x": "x"}, {"y": "a"}), step("asked", {"x": "a"}, {"y": "y"}))
    with HostManager(["interpreter"]) as host:
        repository = Repository(host, [Root(tmp_path)], ServerSettings(load_model=("both", "asked")))
        assert not repository.load_wanted(threading.Event()) and len(repository.serving()) == 3
        repository.unload("both", with_members=True)
        assert [model.name for model in repository.serving()] == [each.name for each in host.networks] == ["asked"]


def test_a_watch_mends_an_ensemble_when_its_member_comes(tmp_path):
    save_ensemble(tmp_path / "both", *twice("late"))
    with HostManager(["interpreter"]) as host:
        repository = Repository(host, [Root(tmp_path)], ServerSettings(watch=1))
        assert repository.load_wanted(threading.Event()) and repository.failed_at_start() == ["both"]
        save(affine(), tmp_path / "late.onnx")
        repository.poll(), repository.poll()
        assert len(repository.serving()) == 2 and not repository.failed_at_start()
        (tmp_path / "late.onnx").unlink()
        repository.poll(), repository.poll()
        assert not repository.serving() and not host.networks


def test_values_stay_on_their_device_and_one_trace_covers_the_whole(tmp_path, monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "card", ())
    monkeypatch.setitem(sys.modules, "foxfire.backends.card", card)
    save(affine(), tmp_path / "affine.onnx")
    save_ensemble(tmp_path / "both", *twice("affine"))
    with HostManager(["card"]) as host:
        repository = Repository(host, [Root(tmp_path)], ServerSettings())
        repository.load("both")
        memory, traces = host.devices[0].memory, []
        memory.uploaded.clear(), memory.downloaded.clear()
        host.tracer = lambda _: traces.append(Trace()) or traces[-1]
        run = repository.find("both").executor.submit({"x": X}, ["y"], RequestOptions(), wait=True)
        equal(run.result()["y"], 4 * X + 3)
    assert memory.uploaded == memory.downloaded == [X.nbytes]
    assert [[span.args["model"] for span in each.spans if span.name == "run"] for each in traces] == [
        ["affine", "affine", "both"]
    ]


AFFINE = step("affine", {"x": "x"}, {"y": "y"})
FAULTS = {
    "cycle": (
        [step("affine", {"x": "a"}, {"y": "y"}), step("affine", {"x": "y"}, {"y": "a"})],
        X_TO_Y,
        "cycle: step 0 (model 'affine') -> step 1",
    ),
    "itself": ([step("itself", {"x": "x"}, {"y": "y"})], X_TO_Y, "step 0 (model 'itself'): the ensembles form a cycle"),
    "model": ([AFFINE, step("absent", {"x": "x"}, {"y": "b"})], X_TO_Y, "step 1 (model 'absent')"),
    "version": ([step("affine", {"x": "x"}, {"y": "y"}, version=2)], X_TO_Y, "step 0 (model 'affine')"),
    "tensor": ([step("affine", {"x": "w"}, {"y": "y"})], X_TO_Y, "step 0 (model 'affine'): it reads 'w'"),
    "key": ([step("affine", {"x": "x"}, {"w": "y"})], X_TO_Y, "step 0 (model 'affine'): the model has no output 'w'"),
    "unmapped": ([step("affine", {}, {"y": "y"})], X_TO_Y, "gives nothing for the input 'x'"),
    "two-sources": ([AFFINE, AFFINE], X_TO_Y, "step 1 (model 'affine'): it gives the tensor 'y', and so does step 0"),
    "no-source": ([AFFINE], X_TO_Y + tensor("output", "w"), "no step gives the output 'w'"),
    "type": ([AFFINE], X_TO_Y.replace("FP32", "FP64", 1), "step 0 (model 'affine'): input 'x' has datatype FP32"),
    "shape": (
        [AFFINE],
        ROWS + tensor("input", "x") + tensor("output", "y", "5"),
        "step 0 (model 'affine') has [-1, 4]",
    ),
    "rows": ([AFFINE], X_TO_Y.replace("8", "9"), "its max_batch_size is 8, below the ensemble's 9"),
}


def test_the_check_and_the_load_name_the_step_at_fault(tmp_path):
    save_folder(tmp_path / "affine", {1: affine()}, ROWS)
    save_python(tmp_path / "python", f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()")
    save_ensemble(tmp_path / "sound", step("python", {"x": "x"}, {"y": "a"}), step("affine", {"x": "a"}, {"y": "y"}))
    for name, (steps, signature, _) in FAULTS.items():
        save_ensemble(tmp_path / name, *steps, signature=signature)
    printed = CliRunner().invoke(main, ["check", str(tmp_path), "--json", "--device", "interpreter"]).stdout
    checked = {each["model"]: each for each in map(json.loads, printed.splitlines())}
    with HostManager(["interpreter"]) as host:
        repository = Repository(host, [Root(tmp_path)], ServerSettings())
        repository.load_wanted(threading.Event())
        reasons = {each["name"]: each["reason"] for each in repository.index()}
    for name, (*_, cause) in FAULTS.items():
        assert cause in reasons[name] and cause in checked[name]["message"], name
    assert checked["sound"]["status"] == "SUCCESS" and "--allow-python-models" in reasons["sound"]
    assert not (tmp_path / "ran").exists()
