"""What all the commands share, and the demo."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from foxfire_server.cli import serve
from foxfire_server.demo import MODEL

BAD_MODELS = {
    "missing": (None, "no such file"),
    "empty": (b"", "empty"),
    "Git LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90405214\n", "git lfs"),
    "HTML": (b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", "html"),
    "cut off": (MODEL.read_bytes()[:9000], "cut off"),
}


@pytest.mark.parametrize("command", ["check", "run", "bench", "compare"])
@pytest.mark.parametrize(("contents", "cause"), BAD_MODELS.values(), ids=BAD_MODELS)
def test_a_bad_model_file_is_one_line_with_the_cause(foxfire, command, contents, cause):
    if contents is not None:
        Path("m.onnx").write_bytes(contents)
    (line,) = foxfire(command, "m.onnx", status=1).output.splitlines()
    assert "m.onnx" in line and cause in line.lower()


def test_a_refusal_is_json_too(foxfire, model):
    path = model("g (float[2] x) => (float[2] y) { y = acme.Warp(x) }")
    (refusal,) = foxfire("run", path, "--json", status=1).json
    assert refusal["status"] == "UNSUPPORTED_OPERATOR"
    assert "make_y" in refusal["message"] and "Warp" in refusal["message"]


@pytest.mark.parametrize("arguments", ["fly", "run", "run m.onnx --shape x=two", "bench m.onnx --threads 0"])
def test_a_wrong_call_exits_with_2(foxfire, arguments):
    (line,) = foxfire(*arguments.split(), status=2).stderr.splitlines()
    assert line.endswith("--help'")


@pytest.mark.parametrize(
    ("arguments", "variable", "expected"),
    [([], "", False), (["--allow-uploads"], "", True), ([], "false", False), ([], "0", False), ([], "true", True)],
)
def test_a_flag_is_on_only_if_it_is_set(monkeypatch, arguments, variable, expected):
    """Click 8.2.0 ignores such a flag, and 8.2.1 takes a variable of `false` for true."""
    monkeypatch.setenv("FOXFIRE_ALLOW_UPLOADS", variable)
    assert serve.command.make_context("serve", arguments).params["allow_uploads"] is expected


def test_help_does_not_import_the_runtime():
    command = [sys.executable, "-X", "importtime", "-m", "foxfire_server.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "compare" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and not imported & {"onnx", "ml_dtypes", "llvmlite", "scipy"}


def test_demo(foxfire, monkeypatch):
    monkeypatch.setenv("FOXFIRE_INFER_TOKEN", "meant for another server")
    (result,) = foxfire("demo", "--json").json
    assert result["samples"] == 360 and result["accuracy"] > 0.95
    events = json.loads(Path(result["trace"]).read_text())["traceEvents"]
    assert any(event["ph"] == "X" and "/conv1/Conv" in event["args"].get("nodes", "") for event in events)
