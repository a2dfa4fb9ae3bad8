"""When a server is live and ready, and which changes on disk it follows."""

import errno
import os
import shutil
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from foxfire import FoxfireError, Status
from foxfire.host.manager import HostManager
from foxfire_server.repository import hub
from foxfire_server.repository.manager import Repository
from foxfire_server.repository.startup import Startup
from foxfire_server.settings import ServerSettings
from tests.serving.models import affine, save, save_folder
from tests.serving.wire import Code, Stub, X, fails
from tests.support.graphs import refused
from tests.support.server import PATIENCE_SECONDS, Server

NONE = "it has none of the models that were asked for"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the repository, and the function that says why it is not ready."""

    def load(*paths, **options):
        settings = ServerSettings(**options)
        repository = Repository(stack.enter_context(HostManager(["interpreter"])), (), settings)
        startup = Startup(repository, paths, settings)
        assert startup.obstacle() == "the models are loading"
        startup.load(threading.Event())
        return repository, startup.obstacle

    monkeypatch.chdir(tmp_path)
    save(affine(), tmp_path / "models" / "good.onnx")
    save(b"junk", tmp_path / "models" / "bad.onnx")
    (tmp_path / "empty").mkdir()
    with ExitStack() as stack:
        yield load


def settle(repository):
    repository.poll()
    repository.poll()


STARTS = {
    "no path": ([], {}, None),
    "a good model": (["models/good.onnx", "empty"], {}, None),
    "a broken one beside it": (["models"], {}, "failed to load 'bad'"),
    "not strict": (["models", "absent"], {"strict_readiness": False}, None),
    "the broken one is not asked for": (["models"], {"load_model": ("g*",)}, None),
    "only a broken one, watched": (["models/bad.onnx"], {"watch": 1}, "failed to load 'bad'"),
    "an absent path": (["models/good.onnx", "absent"], {}, "failed to load 'absent'"),
    "an absent path, watched": (["models/good.onnx", "absent"], {"watch": 1}, None),
    "only an absent path, watched": (["absent"], {"watch": 1}, NONE),
    "an empty folder": (["empty"], {}, NONE),
    "a misspelt name": (["models"], {"load_model": ("god",)}, NONE),
    "none is asked for": (["models"], {"load_model": ("",)}, None),
}


@pytest.mark.parametrize(("paths", "options", "expected"), STARTS.values(), ids=STARTS)
def test_readiness_at_start(start, paths, options, expected):
    _, obstacle = start(*paths, **options)
    assert obstacle() == expected


def test_a_folder_that_may_not_be_entered_is_a_failed_model(start, tmp_path, monkeypatch):
    def stat(path, **options):  # Permissions would not stop a test that runs as root.
        if path.parent.name in ("private", "lost+found"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return os.stat(path, **options)

    for name in ("private", "lost+found"):
        (tmp_path / "empty" / name).mkdir()
    monkeypatch.setattr(Path, "stat", stat)
    repository, obstacle = start("models/good.onnx", "empty")
    assert obstacle() == "failed to load 'private'" and "Permission denied" in repository.index()[1]["reason"]


def test_a_failed_download_spares_the_other_models(start, monkeypatch):
    def download(address):
        raise FoxfireError(Status.INVALID_MODEL, f"{address} is gone")

    monkeypatch.setattr(hub, "download", download)
    repository, obstacle = start("hf://o/r", "models/good.onnx")
    assert repository.serving("good") and obstacle() == "failed to load 'hf://o/r'"
    with refused(Status.INVALID_MODEL, "hf://o/r is gone"):
        start("hf://o/r", watch=1)


@pytest.mark.parametrize("remedy", ["mend", "remove", "unload"])
def test_readiness_returns_and_later_failures_leave_it_alone(start, tmp_path, remedy):
    repository, obstacle = start("models", watch=1)
    if remedy == "mend":
        save(affine(), tmp_path / "models" / "bad.onnx")
    elif remedy == "remove":
        os.remove("models/bad.onnx")
    else:
        repository.unload("bad")
    settle(repository)
    assert obstacle() is None
    for name in ("good", "new"):
        save(b"junk", tmp_path / "models" / f"{name}.onnx")
    settle(repository)
    assert obstacle() is None and repository.serving("good")
    assert all(each["reason"] for each in repository.index() if each["name"] != "bad")


def test_the_last_model_may_be_unloaded_but_not_lost(start):
    repository, obstacle = start("models", load_model=("other",), watch=1)
    repository.load("good")
    assert obstacle() is None
    repository.unload("good")
    assert obstacle() is None
    repository.load("good")
    shutil.rmtree("models")
    settle(repository)
    assert obstacle() == NONE


def test_every_probe_follows_the_models(tmp_path):
    def probes():
        states = health.Check(health_pb2.HealthCheckRequest()).status, stub.call("ServerReady").ready
        return (*states, server.request("GET", "/v2/health/ready").status)

    save(affine(), tmp_path / "good.onnx")
    save(b"junk", tmp_path / "bad.onnx")
    with Server(tmp_path, "--device", "interpreter") as server, Stub(server.grpc) as stub:
        health = health_pb2_grpc.HealthStub(stub.channel)
        assert probes() == (health_pb2.HealthCheckResponse.NOT_SERVING, False, 503)
        assert server.events("not ready")[0]["reason"] == "failed to load 'bad'"
        assert stub.infer("good", {"x": X})["y"].tolist() == [[3, 9, 5, 7]]
        save(affine(), tmp_path / "bad.onnx")
        stub.load("bad")
        assert probes() == (health_pb2.HealthCheckResponse.SERVING, True, 200)


@pytest.mark.slow
def test_a_server_is_live_and_can_stop_during_a_download(tmp_path):
    asked, finished = threading.Event(), threading.Event()

    class SilentHub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.set()
            finished.wait(PATIENCE_SECONDS)

    with ThreadingHTTPServer(("127.0.0.1", 0), SilentHub) as silent:
        threading.Thread(target=silent.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.server_port}", "HF_HOME": tmp_path, "HF_HUB_OFFLINE": 0}
        env["HF_HUB_DISABLE_TELEMETRY"] = 1
        try:
            with Server("hf://o/r", env=env, ready=False) as server, Stub(server.grpc) as stub:
                assert asked.wait(PATIENCE_SECONDS)
                assert server.request("GET", "/v2/health/live").status == 200 and stub.call("ServerLive").live
                assert server.request("GET", "/v2/health/ready").status == 503
                with fails(Code.UNAVAILABLE, "loading"):
                    stub.infer("r", {"x": X})
        finally:
            finished.set()
            silent.shutdown()


def save_external(path, offset, location):
    """The affine model, with its two constants in a file of this name."""
    data = path.parent / location
    data.parent.mkdir(parents=True, exist_ok=True)
    data.unlink(missing_ok=True)
    onnx.save(affine(offset), path, save_as_external_data=True, location=location, size_threshold=0)
    return data


def offset(repository):
    return repository.find("m").network.run({"x": 0 * X})["y"].max()


@pytest.mark.parametrize("location", ["weights.bin", "m.onnx_data", "parts/0"])
def test_a_watch_follows_external_data(start, tmp_path, location):
    data = save_external(tmp_path / "empty" / "m.onnx", 1, location)
    newer = save_external(tmp_path / "newer" / "m.onnx", 5, location).read_bytes()
    repository, _ = start("empty")
    model, before = repository.find("m"), data.stat()
    save(b"notes", tmp_path / "empty" / "m.txt")
    settle(repository)
    assert repository.find("m") is model
    data.write_bytes(newer)
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` of a build with fixed dates does.
    settle(repository)
    assert offset(repository) == 5


def test_a_watch_waits_for_data_that_a_new_model_names(start, tmp_path):
    path = save(affine(1), tmp_path / "empty" / "m.onnx")
    repository, _ = start("empty")
    data = save_external(tmp_path / "newer" / "m.onnx", 5, "other")
    os.replace("newer/m.onnx", path)
    settle(repository)
    assert offset(repository) == 1
    data.rename("empty/other")
    settle(repository)
    assert offset(repository) == 5


@pytest.mark.parametrize("file", ["labels", "warmup/row", "1/model.onnx/model.onnx"])
def test_a_watch_follows_files_behind_links(start, tmp_path, file):
    config = """output { name: "y" label_filename: "labels" }
        model_warmup { inputs { key: "x" value { dims: [1, 4] input_data_file: "row" } } }"""
    folder, store = tmp_path / "m", tmp_path / "store"
    save(b"north", store / "labels")
    save(np.zeros(4, np.float32).tobytes(), store / "warmup" / "row")
    save(affine(), store / "1" / "model.onnx" / "model.onnx")
    (folder / "1").mkdir(parents=True)
    for link in ("labels", "warmup", "1/model.onnx"):
        (folder / link).symlink_to(store / link)
    repository, _ = start(str(save_folder(folder, {}, config)))
    model = repository.find("m")
    settle(repository)
    assert repository.find("m") is model
    save((store / file).read_bytes(), store / file)
    settle(repository)
    assert repository.find("m") is not model
