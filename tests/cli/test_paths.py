"""Every command takes what `serve` takes."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import HfApi

from tests.support.graphs import parse_model
from tests.support.hub import Hub

QUICKLY = ["--device", "interpreter"]


def constant(value, location=None):
    """The files of a model that answers `value`, whatever its input."""
    text = "g (float[N,2000] x) => (float y) { y = ReduceMax<keepdims = 0>(w) }"
    proto, data = parse_model(text, w=np.full(2000, value, np.float32)), {}
    if location:
        (weights,) = proto.graph.initializer
        data[location.removeprefix("./")] = weights.raw_data
        onnx.external_data_helper.set_external_data(weights, location)
        weights.ClearField("raw_data")
    return {"model.onnx": proto.SerializeToString(), **data}


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def answer(foxfire, path):
    return foxfire("run", path, "--json", *QUICKLY).json[0]["outputs"]["y"]["data"][0]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    revisions = {
        "main": under("onnx", constant(1, "./parts/Constant_7") | {"model.onnx.unread": b""}),
        "refs/pr/3": constant(2, "weights") | under("small", constant(3)),
        "team/draft": constant(4),
    }
    with Hub(revisions) as hub:
        api = HfApi(endpoint=hub.url, token=False)
        for name in ("model_info", "hf_hub_download", "snapshot_download"):
            monkeypatch.setattr(f"huggingface_hub.{name}", getattr(api, name))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        yield hub


ADDRESSES = {
    "hf://owner/tiny": 1,
    "hf://models/owner/tiny/": 1,
    "hf://owner/tiny@refs/pr/3": 2,
    "hf://owner/tiny@refs/pr/3/small/model.onnx": 3,
    "hf://owner/tiny@refs%2Fpr%2F3/small": 3,
    "hf://owner/tiny@team%2Fdraft/model.onnx": 4,
}


@pytest.mark.parametrize(("address", "expected"), ADDRESSES.items())
def test_an_address_on_the_hub(foxfire, hub, address, expected):
    assert answer(foxfire, address) == expected


def test_only_what_the_model_names_is_fetched_and_then_serves_offline(foxfire, hub, monkeypatch):
    assert answer(foxfire, "hf://owner/tiny") == 1
    assert hub.fetched == {"onnx/model.onnx", "onnx/parts/Constant_7"}
    hub.repositories["tiny"] = {}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert answer(foxfire, "hf://owner/tiny") == 1


@pytest.mark.parametrize("path", ["hf://owner/tiny", "repository", "repository/m"])
@pytest.mark.parametrize(
    "call",
    [
        "check {}",
        "bench {} --runs 1 --device interpreter",
        "compare {0} --reference-model {0} --device interpreter",
        "quantize {} --precision float16 -o out.onnx",
    ],
)
def test_every_command_takes_it(foxfire, hub, call, path):
    write(under("repository/m/1", constant(1)))
    assert foxfire(*call.format(path).split(), "--json").json


FOLDERS = {
    "the highest version": ({}, 10),
    "a version that is pinned": ({"m/config.pbtxt": b"version_policy { specific { versions: 2 } }"}, 2),
    "a file that is named": (
        {"m/config.pbtxt": b'default_model_filename: "b.onnx"', "m/10/b.onnx": constant(7)["model.onnx"]},
        7,
    ),
}


@pytest.mark.parametrize(("files", "expected"), FOLDERS.values(), ids=FOLDERS)
def test_a_folder_gives_the_version_that_a_server_would_answer_from(foxfire, files, expected):
    write(under("m/2", constant(2)) | under("m/10", constant(10)) | files)
    assert answer(foxfire, "m") == expected


def test_a_folder_with_no_model_or_several_is_refused(foxfire):
    assert "found no model" in foxfire("check", ".", status=1).stderr
    write({"a.onnx": constant(1)["model.onnx"]} | under("b/1", constant(2)))
    assert foxfire("bench", ".", "--json", status=1).json[0]["message"].endswith("one: a, b")
    foxfire("check", ".", "--draw", "plan.svg", status=2)
    write(constant(3))
    assert answer(foxfire, ".") == 3


def test_a_configuration_is_not_overwritten(foxfire):
    write(under("m/1", constant(1)) | {"m/config.pbtxt": b""})
    assert "would overwrite" in foxfire("run", "m", "--trace", "m/config.pbtxt", status=2).stderr


CONFIGS = {
    "both": "version_policy { all {} }",
    "misspelt": "dynamic_batching { max_queue_delay: 5 }",
    "unparsed": "max_batch_size: many",
    "misfit": 'input { name: "z" }',
    "unlabelled": 'output { name: "y" label_filename: "absent.txt" }',
}


def test_check_takes_a_repository_with_its_configurations(foxfire):
    for name, config in CONFIGS.items():
        write(under(f"r/{name}/1", constant(1)) | {f"r/{name}/config.pbtxt": config.encode()})
    write(under("r/both/2", constant(2)) | {"r/page.onnx": b"<html>", "r/bare.onnx": constant(1, "gone")["model.onnx"]})
    lines = {
        (each["model"], each["version"]): each for each in foxfire("check", "r", "--json", *QUICKLY, status=1).json
    }
    causes = {
        ("bare", "1"): "gone",
        ("misfit", "1"): "'z'",
        ("page", "1"): "HTML",
        ("unlabelled", "1"): "absent.txt",
        ("unparsed", None): "config.pbtxt",
    }
    assert [key for key, each in lines.items() if each["status"] == "SUCCESS"] == [
        ("both", "1"),
        ("both", "2"),
        ("misspelt", "1"),
    ]
    assert all(cause in lines[key]["message"] for key, cause in causes.items())
    assert lines["misspelt", "1"]["ignored_fields"] == ["dynamic_batching.max_queue_delay"]
    last = foxfire("check", "r/both", "r/misspelt", *QUICKLY).stdout.splitlines()[-1]
    assert last.split() == ["misspelt", "1", "SUCCESS", "dynamic_batching.max_queue_delay"]
