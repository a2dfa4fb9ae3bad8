"""`foxfire compile` stores what a server then finds."""

import json
import os
import re
import shutil

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from foxfire.cache.entries import FOLDER
from foxfire.limits import LIMITS
from foxfire_server.cli import main
from tests.support.graphs import parse_model
from tests.support.server import Server

STEP = 'backend: "python" input { name: "x" data_type: TYPE_FP32 dims: 1 }'
ENSEMBLE = """
platform: "ensemble"
input { name: "x" data_type: TYPE_FP32 dims: [-1, 4] }
output { name: "y" data_type: TYPE_FP32 dims: [-1, 4] }
ensemble_scheduling {
  step { model_name: "%s" input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } }
}
"""


def adding(amount):
    return parse_model("g (float[N,4] x) => (float[N,4] y) { y = Add(x, w) }", w=np.full(4, amount, np.float32))


@pytest.fixture
def repository(tmp_path):
    def write(files):
        for name, contents in files.items():
            path = tmp_path / "repository" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(contents) if isinstance(contents, str) else onnx.save(contents, path)
        return tmp_path / "repository"

    return write


@pytest.fixture
def fill(entries, monkeypatch):
    """Gives what became of each model, and stderr."""
    for name, value in vars(LIMITS).items():  # The command sets them.
        monkeypatch.setattr(LIMITS, name, value)

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, ["compile", "--json", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return {each.pop("model", ""): each for each in map(json.loads, result.stdout.splitlines())}, result.stderr

    return invoke


def states(results):
    return {name: each["cache"] for name, each in results.items()}


def test_it_stores_every_version_and_runs_no_python_step(repository, fill, entries):
    root = repository(
        {
            "a/1/model.onnx": adding(1),
            "a/2/model.onnx": adding(2),
            "a/config.pbtxt": "version_policy { all {} }",
            "step/1/model.py": "raise SystemExit",
            "step/config.pbtxt": STEP,
        }
    )
    results, _ = fill(root)
    assert states(results) == {"a": "stored", "step": "no graph"}
    assert results["a"]["versions"] == [1, 2]
    assert results["a"]["bytes"] == sum(sorted(each.stat().st_size for each in entries.iterdir())[-2:])
    assert states(fill(root)[0])["a"] == "found"
    assert states(fill(root, "--precision", "fast")[0])["a"] == "stored"


def test_an_ensemble_brings_its_members(repository, fill):
    root = repository({"a.onnx": adding(1), "b.onnx": adding(2), "both/config.pbtxt": ENSEMBLE % "b"})
    assert states(fill(root, "--load-model", "both")[0]) == {"b": "stored", "both": "no graph"}


def test_a_model_that_fails_does_not_stop_the_rest(repository, fill):
    root = repository({"a.onnx": "no model", "b.onnx": adding(1), "c/config.pbtxt": ENSEMBLE % "absent"})
    results, errors = fill(root, status=1)
    assert states(results) == {"a": "failed", "b": "stored", "absent": "failed", "c": "no graph"}
    assert re.findall(r"^error: model '(\w+)'", errors, re.MULTILINE) == ["a", "absent"]


def test_a_cache_that_cannot_be_written_is_a_failure(repository, fill, entries):
    entries.write_text("a file is in the folder's way")
    results, errors = fill(repository({"a.onnx": adding(1)}), status=1)
    assert results["a"]["status"] == "NO_SYSTEM_RESOURCES"
    assert f"model 'a' is not stored in '{FOLDER.path().parent}': File exists" in errors


def test_so_is_a_model_that_a_later_one_pushes_out(repository, fill, entries):
    room = fill(repository({"a.onnx": adding(1)}))[0]["a"]["bytes"] * 3 // 2
    results, errors = fill(repository({"b.onnx": adding(2)}), "--max-cache-bytes", room, status=1)
    assert states(results) == {"a": "failed", "b": "stored"}
    assert "together exceed max_cache_bytes" in errors


@pytest.mark.parametrize(("path", "cause"), [("", "found no model"), ("absent", "no file or folder")])
def test_so_is_a_path_without_models(repository, fill, path, cause):
    assert cause in fill(repository({"notes.txt": ""}) / path, status=1)[1]


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--threads", "3"], ["--workers=2", "--device=cpu", "--device=cpu"]], ids=" ".join)
def test_a_server_finds_it_all_in_a_copy(repository, fill, entries, tmp_path, options):
    root = repository({"a.onnx": adding(1), "b/config.pbtxt": ENSEMBLE % "d", "c.onnx": adding(3), "d.onnx": adding(4)})
    fill(root, *options)
    cache = tmp_path / "image"
    shutil.copytree(entries, cache / f"models-{os.geteuid()}")
    shutil.copytree(entries.with_name(kernels := f"objects-{os.geteuid()}"), cache / kernels)
    before = set(cache.rglob("*"))
    with Server(shutil.copytree(root, tmp_path / "models"), *options, env={"FOXFIRE_CACHE_DIR": cache}) as server:
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [0, 1, 2, 3]}]}
        reply = server.request("POST", "/v2/models/b/infer", body)
        assert reply.json()["outputs"][0]["data"] == [4, 5, 6, 7]
    assert set(cache.rglob("*")) - before == set()
