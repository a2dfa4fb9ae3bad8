"""No command or call loses a file: not one that it reads, and not the earlier one when it fails."""

import json
import os
import resource
import stat
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from foxfire import Session, Status, drafts
from foxfire.graph import writer
from foxfire.graph.loader import load
from foxfire.training import Trainer
from tests.support.graphs import refused

X = np.ones((1, 64), np.float32)


def save_model(path, weight, location=None):
    """y = x @ w, where every element of w is `weight`."""
    graph = "g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }"
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}')
    proto.graph.initializer.append(numpy_helper.from_array(np.full((64, 64), weight, np.float32), "w"))
    onnx.save(proto, path, save_as_external_data=bool(location), location=location)
    return path


def weight_of(path):
    return Session(path, backend="interpreter").run(None, {"x": X})[0][0, 0] / 64


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, before[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):  # An import would leave a .pyc file cut short.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def files(foxfire):
    save_model("model.onnx", 1, "weights.bin")
    np.savez("in.npz", x=X)
    Path("plan.json").write_text("{}")
    Path("test_data_set_0").mkdir()
    tensor = numpy_helper.from_array(X, "x")
    onnx.save_tensor(tensor, "test_data_set_0/input_0.pb")
    Path("x.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "x.bin")
    tensor.ClearField("raw_data")
    onnx.save_tensor(tensor, "x.pb")
    os.symlink("weights.bin", "link.svg")
    os.link("in.npz", "twin.npz")
    os.symlink(".", "here")


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(writer, "_MAX_INLINE_BYTES", 1000)


WRONG_CALLS = {
    "run model.onnx in.npz --save in.npz": "would overwrite",
    "run model.onnx x=in.npz --save here/in.npz": "would overwrite 'in.npz'",
    "run model.onnx in.npz --save twin.npz": "would overwrite 'in.npz'",
    "run model.onnx --trace model.onnx": "would overwrite",
    "run model.onnx --trace weights.bin": "would overwrite",
    "run model.onnx x.pb --trace x.bin": "would overwrite",
    "run model.onnx --plan plan.json --trace plan.json": "would overwrite",
    "run . --trace test_data_set_0/input_0.pb": "would overwrite",
    "run model.onnx --save out.npz --trace here/out.npz": "two results",
    "run model.onnx --trace absent/trace.json": "no folder",
    "run model.onnx --trace test_data_set_0": "is a folder",
    "check model.onnx --draw link.svg": "would overwrite 'weights.bin'",
    "quantize model.onnx --precision float16 -o weights.bin": "would overwrite",
    "quantize model.onnx --data x=in.npz -o in.npz": "would overwrite",
}


@pytest.mark.parametrize(("call", "cause"), WRONG_CALLS.items(), ids=WRONG_CALLS)
def test_a_call_that_would_lose_a_file_is_refused_at_once(foxfire, files, call, cause):
    before = contents()
    assert cause in foxfire(*call.split(), status=2).stderr
    assert contents() == before


@pytest.mark.parametrize(
    "call",
    [
        "run model.onnx --device interpreter --save out.npz",
        "run model.onnx --device interpreter --trace out.json",
        "check model.onnx --device interpreter --draw out.svg",
        "quantize model.onnx --precision float16 -o out.onnx",
        "quantize model.onnx --data in.npz --save-profile out.json",
    ],
)
def test_a_full_disk_leaves_the_earlier_file_and_no_draft(foxfire, files, call):
    Path(call.split()[-1]).write_text("earlier")
    before = contents()
    with full_disk():
        result = foxfire(*call.split(), status=1)
    assert f"cannot write {call.split()[-1]!r}: File too large" in result.stderr
    assert contents() == before


def test_a_data_file_of_another_model_is_left_alone(foxfire, small_files):
    os.rename(save_model("out.onnx", 1, "out.onnx.data"), "renamed.onnx")
    for weight in (2, 3):
        writer.save(load(save_model("new.onnx", weight)), "out.onnx")
        assert (weight_of("renamed.onnx"), weight_of("out.onnx")) == (1, weight)
    assert sorted(map(str, Path().glob("*.data"))) == ["out.onnx.1.data", "out.onnx.data"]


def test_a_data_file_that_the_original_shares_with_the_output_is_left_alone(foxfire, small_files):
    Path("copy.onnx").write_bytes(Path(save_model("out.onnx", 1, "out.onnx.data")).read_bytes())
    foxfire("quantize", "copy.onnx", "--precision", "float16", "-o", "out.onnx")
    assert (weight_of("copy.onnx"), weight_of("out.onnx")) == (1, 1)


@pytest.mark.parametrize("failing", range(4))
def test_a_model_and_its_data_are_replaced_together_or_not_at_all(foxfire, small_files, monkeypatch, failing):
    save_model("out.onnx", 1, "out.onnx.data")
    function, replace, calls = load(save_model("new.onnx", 2)), os.replace, iter(range(99))
    before = contents()

    def replace_or_fail(source, destination):
        assert not os.path.exists("out.onnx") or weight_of("out.onnx") == 1  # What a kill would leave.
        if next(calls) == failing:
            raise OSError(5, "Input/output error")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    with refused(Status.INVALID_NAME, "cannot write 'out.onnx': Input/output error"):
        writer.save(function, "out.onnx")
    assert contents() == before


def test_a_trainer_replaces_its_original_only_when_told_to(foxfire, small_files):
    trainer = Trainer(save_model("model.onnx", 1, "model.onnx.data"), "squared_error", backend="interpreter")
    trainer.weights["w"] = np.full((64, 64), 2, np.float32)
    with refused(Status.INVALID_NAME, "would overwrite"):
        trainer.save("model.onnx.data")
    assert weight_of("model.onnx") == 1
    for _ in range(2):
        trainer.save("model.onnx")
    assert weight_of("model.onnx") == 2
    assert sorted(os.listdir()) == ["model.onnx", "model.onnx.data"]


def test_links_and_permissions_survive(tmp_path):
    private, link, new, usual = (tmp_path / name for name in ("private", "link", "n" * 255, "usual"))
    private.touch(0o600)
    link.symlink_to(private)
    usual.touch()
    for path in (link, new):
        drafts.write_text(path, "new")
    assert link.is_symlink() and private.read_text() == "new"
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    assert new.stat().st_mode == usual.stat().st_mode


def test_a_pipe_is_written_to_and_not_replaced(foxfire, files):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        foxfire("run", "model.onnx", "--device", "interpreter", "--trace", "pipe")
        assert json.load(reader)["traceEvents"]
    assert Path("pipe").is_fifo()


def test_standard_output_keeps_what_was_printed(capfd):
    os.write(1, b"before ")
    drafts.write_text("/dev/stdout", "text")
    os.write(1, b" after")
    assert capfd.readouterr().out == "before text after"
