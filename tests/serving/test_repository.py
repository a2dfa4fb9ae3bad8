"""The model repository, in this process."""

import json
import logging
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pytest

from foxfire import Status
from foxfire.host.devices.device import DeviceManager
from foxfire.host.manager import HostManager
from foxfire.observers.sampling import TraceSampler
from foxfire_server.door.entrance import Door
from foxfire_server.open_inference import grpc_codec
from foxfire_server.open_inference.calls import OpenInferenceCalls
from foxfire_server.open_inference.diagnostics import TraceSettings
from foxfire_server.repository.layout import Root
from foxfire_server.repository.manager import Repository
from foxfire_server.settings import ServerSettings
from tests.serving import models
from tests.serving.models import affine, save, save_folder
from tests.serving.wire import X, request
from tests.support.graphs import make_model, parse_model, refused


@pytest.fixture
def serve():
    def load(*paths, device="interpreter", **options):
        host, settings = stack.enter_context(HostManager([device])), ServerSettings(**options)
        repository = Repository(host, [Root(path) for path in paths], settings)
        core = OpenInferenceCalls(Door(settings), host, repository, TraceSettings(TraceSampler(1), exports=False))
        core.repository.load_wanted(threading.Event())
        return core

    with ExitStack() as stack:
        yield load


def infer(core, *arguments, **options):
    visit = core.door.open_visit("ModelInfer", {})
    outputs = core.start(grpc_codec.read_request(request(*arguments, **options), visit), visit, wait=True).outputs()
    visit.succeed()
    return {output.name: output.array for output in outputs}


def offset(core, name):
    return infer(core, name, {"x": 0 * X})["y"].max()


def ready(core):
    return [f"{each['name']}/{each['version']}" for each in core.index(True)]


def reason(core, name):
    return next(each["reason"] for each in core.index(False) if each["name"] == name)


def test_every_layout(serve, tmp_path, monkeypatch):
    folder = tmp_path / "folder"
    for path in ("plain.onnx", "modèle 2.ONNX", "bare/model.onnx", "deep/3/model.onnx/model.onnx", ".hidden.onnx"):
        save(affine(), folder / path)
    save_folder(folder / "triton", {1: affine(), 12: affine(), "013": affine(), "new": affine()})
    (folder / "README.md").write_text("Models")
    (folder / "notes").mkdir()
    monkeypatch.chdir(save_folder(tmp_path / "here", {2: affine()}))
    core = serve(folder, save(affine(), tmp_path / "single.v2.onnx"), Path("."))
    assert ready(core) == ["bare/1", "deep/3", "here/2", "modèle 2/1", "plain/1", "single.v2/1", "triton/12"]
    assert len(core.index(False)) == 7


def test_a_broken_model_does_not_stop_the_rest(serve, tmp_path):
    whole = affine().SerializeToString()
    broken = {
        "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "LFS"),
        "page": (b"<!DOCTYPE html>", "HTML"),
        "half": (whole[: len(whole) // 2], "cut"),
        "odd": (parse_model("g (float x) => (float y) { y = test.Odd(x) }"), "Odd"),
        "twice": (whole, "rename one"),
    }
    for name, (model, _) in broken.items():
        save(model, tmp_path / f"{name}.onnx")
    save_folder(tmp_path / "twice", {1: affine()})
    save_folder(tmp_path / "working", {1: affine()})
    (tmp_path / "empty" / "1").mkdir(parents=True)
    core = serve(tmp_path)
    assert ready(core) == ["working/1"]
    for name, (_, cause) in {**broken, "empty": (None, "model.onnx")}.items():
        assert cause in reason(core, name)


@pytest.mark.parametrize(
    ("policy", "versions"),
    [("latest { num_versions: 2 }", "23"), ("all {}", "123"), ("specific { versions: [1, 3] }", "13")],
)
def test_version_policy(serve, tmp_path, policy, versions):
    save_folder(tmp_path / "m", {each: affine(each) for each in (1, 2, 3)}, f"version_policy: {{ {policy} }}")
    assert ready(serve(tmp_path)) == [f"m/{each}" for each in versions]


CONFIG = models.SCORES_CONFIG.replace('    label_filename: "labels.txt"\n', "")
AS_PEOPLE_WRITE_IT = {
    "as in Triton's manual": CONFIG,
    "byte-order mark and CRLF": "\ufeff" + CONFIG.replace("\n", "\r\n"),
    "comments and tabs": "# Modèle [v2] isn't final\n" + CONFIG.replace("  ", "\t").replace("\n", " # [x]\n"),
    "one line": "max_batch_size:8,output:[{name:'y',dims:4}];backend:'onnxruntime'",
    "repeated blocks": 'max_batch_size: 8 input { name: "x" dims: -1 } output { name: "y" }',
    "fields of a newer Triton": CONFIG + 'novelty [ { a: 1 }, { b: [ 2 ] } ] other: "x"',
}


@pytest.mark.parametrize("config", AS_PEOPLE_WRITE_IT.values(), ids=AS_PEOPLE_WRITE_IT)
def test_forms_of_one_config(serve, tmp_path, config):
    core = serve(save_folder(tmp_path / "scores", {1: affine()}, config))
    assert core.model_config("scores", "").max_batch_size == 8
    assert {name: each.tolist() for name, each in infer(core, "scores", {"x": X}).items()} == {"y": [[3, 9, 5, 7]]}


def test_ignored_and_misspelt_fields_are_named(serve, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        serve(save_folder(tmp_path / "scores", {1: affine()}, CONFIG + "max_batchsize: 4"))
    (record,) = caplog.records
    assert {"instance_group", "optimization", "max_batchsize"} < set(record.fields["fields"].split())


REFUSED = {
    "unclosed brace": ("max_batch_size: 8\ndynamic_batching {", "config.pbtxt: 2:"),
    "curly quotes": ("name: \u201cm\u201d", "config.pbtxt: 1:"),
    "JSON": ('{"max_batch_size": 8}', "config.pbtxt: 1:"),
    "unknown input": ('input { name: "image" }', "no input 'image', only 'x'"),
    "wrong type": ('input { name: "x" data_type: TYPE_INT64 }', "not TYPE_INT64"),
    "batch axis in dims": ('max_batch_size: 8 input { name: "x" dims: [-1, 4] }', "that max_batch_size adds"),
    "another framework": ('platform: "tensorrt_plan"', "only ONNX"),
    "ensemble": ("ensemble_scheduling { step [ { model_name: 'a' } ] }", "step 0 (model 'a')"),
    "sequences": ("sequence_batching { iterative_sequence: true }", "iterative_sequence"),
    "two kinds": ('backend: "python" platform: "ensemble"', "cannot be both"),
    "absent version": ("version_policy { specific { versions: 2 } }", "there are [1]"),
    "absent labels": ('output { name: "y" label_filename: "labels.txt" }', "labels.txt"),
    "labels elsewhere": ('output { name: "y" label_filename: "../labels.txt" }', "path parts"),
    "model elsewhere": ('default_model_filename: "../1/model.onnx"', "path parts"),
    "failing warm-up": ('model_warmup { name: "w" inputs { key: "x" value { dims: 3 zero_data: true } } }', "'w'"),
    "deep nesting": ("a {" * 5000, "config.pbtxt"),
}


@pytest.mark.parametrize(("config", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_config_is_refused_with_its_cause(serve, tmp_path, config, cause):
    core = serve(save_folder(tmp_path / "m", {1: affine()}, config))
    assert not ready(core) and cause in reason(core, "m")


def test_reshape_gives_one_number_for_each_row(serve, tmp_path):
    config = """max_batch_size: 4
        input { name: "i" dims: 1 reshape { shape: [] } } output { name: "y" dims: 1 reshape {} }"""
    core = serve(save_folder(tmp_path / "m", {1: models.lookup()}, config))
    assert infer(core, "m", {"i": [[4], [2]]})["y"].tolist() == [[4], [2]]


def test_outputs_without_a_declared_type_or_a_wire_form(serve, tmp_path):
    nodes = [onnx.helper.make_node("Shape", ["x"], ["shape"]), onnx.helper.make_node("SequenceConstruct", "x", "s")]
    core = serve(save(make_model(nodes, {"x": X}, ["shape", "s"]), tmp_path / "m.onnx"))
    assert infer(core, "m", {"x": X}, ["shape"])["shape"].tolist() == [1, 4]
    with refused(Status.UNSUPPORTED_DATATYPE, "output 's'", "ONNXIFI"):
        infer(core, "m", {"x": X}, ["s"])


def test_load_on_request_and_a_failed_reload(serve, tmp_path):
    save(affine(1), tmp_path / "first.onnx")
    path = save(affine(2), tmp_path / "second.onnx")
    core = serve(tmp_path, load_model=("f*",))
    assert ready(core) == ["first/1"]
    core.load("second", {})
    path.write_bytes(b"")
    with refused(Status.INVALID_SIZE, "model 'second'", "empty"):
        core.load("second", {})
    assert offset(core, "second") == 2 and "empty" in reason(core, "second")
    save(affine(3), path)
    core.load("second", {})
    assert offset(core, "second") == 3 and not reason(core, "second")
    assert core.statistics("second", "")["model_stats"][0]["inference_count"] == 2
    core.repository.unload("second")
    with refused(Status.BACKEND_UNAVAILABLE, "unloaded"):
        offset(core, "second")
    with refused(Status.INVALID_GRAPH, "unknown model"):
        core.load("third", {})


def test_a_load_request_cannot_name_files(serve, tmp_path):
    core = serve(save_folder(tmp_path / "m", {1: affine()}))
    with refused(Status.INVALID_PROPERTY, "only config.pbtxt may name files"):
        core.load("m", {"config": json.dumps({"output": [{"name": "y", "label_filename": "secret"}]})})
    with refused(Status.PERMISSION_DENIED, "--allow-uploads"):
        core.load("m", {"file:1/model.onnx": affine().SerializeToString()})
    with refused(Status.INVALID_NAME, "path parts"):
        core.load("hf://owner/repository", {})


def test_watching_waits_for_files_to_settle(serve, tmp_path):
    def settle():
        core.repository.poll()
        core.repository.poll()

    core = serve(tmp_path)
    folder = save_folder(tmp_path / "m", {1: affine(1)})
    core.repository.poll()
    assert not ready(core)
    core.repository.poll()
    assert ready(core) == ["m/1"]
    save_folder(folder, {2: b"half a model"})
    settle()
    assert offset(core, "m") == 1
    save_folder(folder, {2: affine(2)})
    settle()
    assert ready(core) == ["m/2"] and offset(core, "m") == 2
    folder.rename(tmp_path / ".retired")
    settle()
    assert not core.index(False)


def test_a_model_is_ready_only_after_its_warm_up(serve, tmp_path, monkeypatch):
    warm_up = """max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 3600000000 }
        model_warmup { batch_size: 3 count: 2 inputs { key: "x" value { dims: 4 random_data: true } } }"""
    core = serve(save_folder(tmp_path / "m", {1: affine()}, warm_up), load_model=())
    seen, run = [], DeviceManager.run

    def watched(device, executable, inputs, *rest):
        seen.append((inputs["x"].shape, core.model_ready("m", "")))
        return run(device, executable, inputs, *rest)

    monkeypatch.setattr(DeviceManager, "run", watched)
    core.load("m", {})
    assert seen == [((3, 4), False)] * 2 and core.model_ready("m", "")
    assert core.statistics("m", "")["model_stats"][0]["execution_count"] == 0


def test_verify_keeps_wrong_compiled_code_from_serving(serve, tmp_path, monkeypatch):
    path = save(affine(), tmp_path / "m.onnx")
    noise = save(parse_model("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }"), tmp_path / "noise.onnx")
    assert ready(serve(path, noise, device="cpu", verify=True)) == ["m/1", "noise/1"]
    run = DeviceManager.run

    def miscompiled(device, *arguments):
        outputs = run(device, *arguments)
        return outputs | {"z": outputs["z"] * np.float32(1.01)} if device.spec.backend == "cpu" else outputs

    monkeypatch.setattr(DeviceManager, "run", miscompiled)
    core = serve(path, device="cpu", verify=True)
    assert not ready(core) and "output 'z' is off by 0.01" in reason(core, "m") and "(Neg)" in reason(core, "m")
    assert ready(serve(path, device="cpu")) == ["m/1"]


def test_verify_allows_for_fast_precision(serve, tmp_path):
    """Two nearly equal products cancel, which magnifies their rounding past the tolerance of exact devices."""
    weights = np.random.default_rng(0).standard_normal((256, 64), np.float32)
    text = "g (float[N,256] x) => (float[N,64] y) { a = MatMul(x, w) b = MatMul(x, v) y = Sub(a, b) }"
    path = save(parse_model(text, w=weights, v=weights + weights[::-1] / 20), tmp_path / "m.onnx")
    assert ready(serve(path, device="cpu:precision=fast", verify=True)) == ["m/1"]
