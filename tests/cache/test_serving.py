"""A server caches its repository, and nothing that a client sends."""

import os
import subprocess
import sys
import threading

import pytest

from foxfire.host.manager import HostManager
from foxfire_client import Client
from foxfire_server.repository.layout import Root
from foxfire_server.repository.manager import Repository
from foxfire_server.repository.served import RequestOptions
from foxfire_server.settings import ServerSettings
from tests.cache.test_same_answers import exactly, forbid_graph_work
from tests.serving.models import affine, save_folder, zipmap
from tests.support import texts
from tests.support.graphs import parse_model
from tests.support.oracle import normal
from tests.support.server import Server

COUNTER = parse_model("g (float[1] x, float[1] h) => (float[1] y, float[1] next) { next = Add(x, h) y = Neg(next) }")
COUNTING = """sequence_batching { state { input_name: "h" output_name: "next" data_type: TYPE_FP32 dims: [1] } }"""


def test_a_repository_starts_again_without_parsing_a_model(tmp_path, entries, monkeypatch):
    def served():
        with HostManager() as host:
            repository = Repository(host, [Root(tmp_path)], ServerSettings())
            repository.load_wanted(threading.Event())
            models = {model.name: (model.signature, model.config) for model in repository.serving(None)}
            run = repository.find("affine", "").executor.submit({"x": normal(2, 4)}, ["y"], RequestOptions(), wait=True)
            return models, exactly(run.result()["y"])

    save_folder(tmp_path / "affine", {1: affine()})
    save_folder(tmp_path / "table", {1: zipmap()})
    save_folder(tmp_path / "counter", {1: COUNTER}, COUNTING)
    expected = served()
    assert sorted(expected[0]) == ["affine", "counter", "table"]
    forbid_graph_work(monkeypatch)
    assert served() == expected


def test_a_small_model_costs_no_full_collection(tmp_path, entries, monkeypatch):
    save_folder(tmp_path / "affine", {1: affine()})
    monkeypatch.setattr("gc.collect", lambda: pytest.fail("it collected"))
    with HostManager() as host:
        Repository(host, [Root(tmp_path)], ServerSettings()).load("affine")
        assert [network.cache_use.state for network in host.networks] == ["stored"]


def test_an_upload_is_not_stored(tmp_path, entries):
    with HostManager() as host:
        repository = Repository(host, [Root(tmp_path)], ServerSettings(allow_uploads=True))
        repository.load("sent", "{}", {1: affine().SerializeToString()})
        assert [model.name for model in repository.serving(None)] == ["sent"]
    assert not entries.exists()


@pytest.mark.slow
def test_nor_is_a_model_that_comes_over_onnxifi(save, tmp_path):
    server = Server(env={"FOXFIRE_CACHE_DIR": tmp_path / "cache"})
    with server, Client(server.grpc) as client, client.init_graph(save(affine())) as graph:
        assert graph.run({"x": normal(2, 4)})["y"].shape == (2, 4)
    assert [folder.name for folder in (tmp_path / "cache").iterdir()] == [f"objects-{os.geteuid()}"]


@pytest.mark.slow
def test_a_language_model_starts_again_without_importing_onnx(tmp_path):
    script = """if True:
        import sys, foxfire.ort, foxfire.text
        text = foxfire.text.TextModel(sys.argv[1]).complete("hello", max_tokens=8).text
        print(ascii(text), "onnx" in sys.modules)"""
    texts.write(tmp_path, texts.decoder_files(texts.babbler()))
    cold, warm = (subprocess.check_output([sys.executable, "-c", script, tmp_path], timeout=300) for _ in range(2))
    assert warm == cold.replace(b" True\n", b" False\n") != cold
