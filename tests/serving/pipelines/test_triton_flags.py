"""Triton's command line, and the settings that its clients change."""

import http.client
import json
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from foxfire_server.cli import main
from foxfire_server.door import logs
from foxfire_server.repository.hub import root_of
from foxfire_server.repository.layout import discover
from tests.serving.models import affine, save, save_folder
from tests.serving.wire import Code, X, assert_refused, fails, parameters
from tests.support.server import Server, wait_until


@pytest.fixture
def translated(monkeypatch):
    """The paths and settings with which a command line would start a server, or why it would not."""

    def stop(paths, settings, _, observers):
        raise click.ClickException(json.dumps({"paths": paths} | vars(settings) | vars(observers), default=str))

    def translate(line):
        result = CliRunner().invoke(main, ["serve", *line.split()])
        return json.loads(result.stderr.removeprefix("Error: ")) if result.exit_code == 1 else result.stderr

    monkeypatch.setattr("foxfire_server.server.Server", stop)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    monkeypatch.setattr(logs.Verbosity, "change", lambda *_, **__: None)
    monkeypatch.setattr(logs, "log", lambda *_, **__: None)
    return translate


CERTIFICATES = "--grpc-server-cert=c --grpc-server-key=k --grpc-root-cert=r"
TRANSLATED = {
    "--model-repository=a --model-store b": {"paths": ["a", "b"], "metrics_port": 8002, "watch": 0},
    "--model-store=a --http-port=8080": {"metrics_port": None},
    "--model-control-mode=poll": {"watch": 15},
    "--model-control-mode=poll --repository-poll-secs=5": {"watch": 5},
    "--repository-poll-secs=5": {"watch": 0},
    "--model-control-mode=explicit": {"load_model": []},
    "--model-control-mode=EXPLICIT --load-model=a --load-model=b": {"load_model": ["a", "b"]},
    "--exit-on-error=0 --exit-timeout-secs 7": {"exit_on_error": False, "grace_seconds": 7},
    "--http-address=::1 --grpc-address=::1 --rate-limit=off": {"host": "::1"},
    "--http-max-input-size=1000 --allow-client-shm=true": {"max_message_bytes": 1000, "allow_shared_memory": True},
    f"--grpc-use-ssl=false {CERTIFICATES}": {"tls_cert": None},
    f"--grpc-use-ssl=true {CERTIFICATES}": {"tls_cert": "c", "tls_key": "k", "tls_client_ca": None},
    f"--grpc-use-ssl-mutual=1 {CERTIFICATES}": {"tls_cert": "c", "tls_client_ca": "r"},
    "--grpc-keepalive-permit-without-calls=false": {"grpc_option": ["grpc.keepalive_permit_without_calls=0"]},
    "--trace-config triton,file=/t/x.json --trace-config rate=50": {"trace_dir": "/t", "trace_every": 50},
}


@pytest.mark.parametrize(("line", "expected"), TRANSLATED.items())
def test_a_flag_gives_its_setting(translated, line, expected):
    settings = translated(line)
    assert {name: settings[name] for name in expected} == expected


REFUSED = {
    "--http-restricted-api=health:key=value": "--load-token",
    "--grpc-restricted-protocol=health:key=value": "--load-token",
    "--rate-limit=execution_count": "not safe to ignore",
    "--grpc-use-ssl=true": "needs --grpc-server-cert",
    "--grpc-use-ssl-mutual=true --grpc-server-cert=c --grpc-server-key=k": "needs --grpc-root-cert",
    "--http-address=127.0.0.1 --grpc-address=::1": "must be the same",
    "--host=::1 --http-address=127.0.0.1": "--host contradicts",
}


@pytest.mark.parametrize(("line", "cause"), REFUSED.items())
def test_no_flag_that_protects_is_ignored(translated, line, cause):
    assert cause in translated(line)


def test_a_path_may_name_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in ("mounted/model.onnx", "mounted/model_int8.onnx", "lone/a.onnx", "lr=1.onnx", "run=2/b.onnx"):
        save(affine(), tmp_path / file)
    save_folder(tmp_path / "versioned", {1: affine()})
    for path in ("mounted", "lone", "lone/a.onnx", "versioned", "lr=1.onnx"):
        assert {name: len(paths) for name, paths in discover([root_of(f"mine={path}")]).items()} == {"mine": 1}
    assert list(discover([root_of("lr=1.onnx"), root_of("run=2/b.onnx")])) == ["lr=1", "b"]


def test_a_charts_command_line_serves(tmp_path):
    save_folder(tmp_path / "affine", {1: affine()})
    line = "--model-control-mode=poll --strict-model-config=false --allow-gpu-metrics=false --metrics-port=0"
    line += " --allow-grpc=true --log-verbose=1 --device interpreter --load-token secret"
    with Server(f"--model-store={tmp_path}", *line.split()) as server:
        assert server.events("options ignored")[0]["options"] == "--strict-model-config --allow-gpu-metrics"
        connection = http.client.HTTPConnection(server.events("serving metrics")[0]["address"])
        for path, status in (("/metrics", 200), ("/v2/models/affine", 404)):
            connection.request("GET", path)
            with connection.getresponse() as response:
                assert response.read() and response.status == status
        connection.close()
        token = {"Authorization": "Bearer secret"}
        assert_refused(server.request("POST", "/v2/repository/models/affine/unload", None, token), 403, "mode=poll")
        assert_refused(server.request("POST", "/v2/logging", {"log_info": False}), 401)
        assert_refused(server.request("POST", "/v2/trace/setting", {"trace_rate": "1"}), 401)
        assert server.request("GET", "/v2/logging", None, token).json()["log_verbose_level"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("port", ["http", "grpc"])
def test_a_server_can_exit_on_error_and_do_without_a_port(tmp_path, port):
    save(affine(), tmp_path / "sound.onnx")
    save(b"not a model", tmp_path / "broken.onnx")
    arguments = ["serve", tmp_path, "--grpc-port=0", "--http-port=0", f"--allow-{port}=false", "--exit-on-error=true"]
    ended = subprocess.run([sys.executable, "-m", "foxfire_server.cli", *arguments], capture_output=True, text=True)
    assert ended.returncode == 1 and f"{port}=off" in ended.stderr and "'broken'" in ended.stderr


def test_there_is_no_cuda_region(server, stub):
    assert server.request("GET", "/v2/cudasharedmemory/status").json() == []
    assert server.request("POST", "/v2/cudasharedmemory/region/a/unregister").status == 200
    stub.call("CudaSharedMemoryStatus"), stub.call("CudaSharedMemoryUnregister")
    with fails(Code.UNIMPLEMENTED, "CUDA"):
        stub.call("CudaSharedMemoryRegister", name="a")


def test_trace_settings_decide_what_is_traced(server, stub, traces):
    def change(path, **settings):
        return server.request("POST", f"/v2{path}/trace/setting", settings)

    def runs():
        text = "".join(file.read_text() for file in traces.iterdir())
        return {name: text.count(f'"model": "{name}"') for name in ("chain", "scripted", "affine")}

    assert change("/models/chain", trace_rate="2", trace_count=2).json()["trace_level"] == ["TIMESTAMPS"]
    for _ in range(6):
        stub.infer("chain", {"x": X}), stub.infer("affine", {"x": X})
    wait_until(lambda: runs()["chain"] == 2)
    assert runs() == {"chain": 2, "scripted": 2, "affine": 2}
    assert stub.call("TraceSetting", model_name="chain").settings["trace_count"].value == ["0"]
    assert_refused(change("", trace_rate="7", trace_file="/tmp/mine"), 501, "may not name a file")
    assert_refused(change("", trace_rate="-1"), 400, "trace_rate")
    assert_refused(change("/models/absent", trace_rate="1"), 404)
    after = change("/models/chain", trace_rate=None, trace_count=None).json()
    assert (after["trace_rate"], after["trace_count"]) == ("0", "-1")


def test_log_settings_decide_what_is_logged(server, stub, name):
    def is_logged(id):
        server.request("POST", "/v2/models/absent/infer", {"id": id, "inputs": []})
        return id in server.log()

    changed = stub.call("LogSettings", settings={"log_verbose_level": {"uint32_param": 2}}).settings
    assert changed["log_info"].bool_param and is_logged(f"{name}-1")
    assert server.request("POST", "/v2/logging", {"log_verbose_level": 0}).status == 200 and not is_logged(f"{name}-2")
    with fails(Code.UNIMPLEMENTED, "may not name a file"):
        stub.call("LogSettings", settings=parameters(log_file="mine.log"))
