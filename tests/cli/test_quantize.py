from pathlib import Path

import numpy as np
import onnx
import pytest

from foxfire_server.demo import MODEL, load_digits
from tests.support.graphs import parse_model
from tests.support.oracle import normal


@pytest.fixture
def samples(tmp_path):
    np.savez(tmp_path / "samples.npz", image=load_digits("train")[0][:64])
    return "--data", "samples.npz"


def test_it_writes_a_model_and_reports_its_error(foxfire, samples):
    (result,) = foxfire("quantize", MODEL, *samples, "--output", "int8.onnx", "--json").json
    assert result["weight_bytes"]["after"] < result["weight_bytes"]["before"] / 3
    assert [each["name"] for each in result["outputs"]] == ["logits"]
    assert all(0.99 < each["cosine"] < 1 for each in result["layers"] + result["outputs"])
    assert "Conv" in foxfire("quantize", MODEL, *samples, "--output", "int8.onnx").stdout
    foxfire("compare", "int8.onnx", "samples.npz", "--reference-model", MODEL)


def test_a_profile_stands_in_for_the_samples(foxfire, samples):
    foxfire("quantize", MODEL, *samples, "--save-profile", "profile.json", "--output", "a.onnx")
    foxfire("quantize", MODEL, "--profile", "profile.json", "--output", "b.onnx")
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


def test_floats_need_no_samples(foxfire):
    foxfire("quantize", MODEL, "--precision", "float16", "--output", "half.onnx")
    assert onnx.TensorProto.FLOAT16 in {each.data_type for each in onnx.load("half.onnx").graph.initializer}


def test_it_says_what_it_chose_and_why(foxfire, tmp_path):
    np.savez(tmp_path / "one.npz", image=load_digits("train")[0][:1])
    said = foxfire("quantize", MODEL, "--data", "one.npz", "--output", "int8.onnx").stdout
    assert "static: too few samples" in said and "Chose int8, dynamic: the fastest" in said


def test_a_named_mode_needs_no_samples(foxfire):
    done = foxfire("quantize", MODEL, "--precision", "int4", "--output", "int4.onnx", "--json")
    assert done.json[0]["mode"] == "weight-only" and "not measured" in done.stderr


def test_a_model_that_is_badly_off_is_written_only_on_request(foxfire, tmp_path):
    onnx.save(parse_model("g (float[N,8] x) => (y) { h = MatMul(x, w) y = Sin(h) }", w=normal(8, 8) * 500), "m.onnx")
    np.savez(tmp_path / "x.npz", x=normal(8, 8))
    call = "quantize", "m.onnx", "--data", "x.npz", "--output", "out.onnx"
    assert "no 8-bit mode" in foxfire(*call, status=1).stderr
    assert "nothing was written" in foxfire(*call, "--mode", "static", "--max-error", "0.5", status=1).stderr
    assert not Path("out.onnx").exists()
    assert "warning: output 'y' has an error of" in foxfire(*call, "--mode", "static").stderr
    assert Path("out.onnx").exists()


WRONG_CALLS = {
    "--bias is for": ["--mode", "dynamic", "--output", "out.onnx", "--bias", "float"],
    "--max-error needs": ["--mode", "dynamic", "--output", "out.onnx", "--max-error", "0.1"],
    "--data": ["--output", "out.onnx"],
    "--output": ["--data", "samples.npz"],
    "overwrite": ["--data", "samples.npz", "--output", "samples.npz"],
    "no folder": ["--data", "samples.npz", "--output", "missing/out.onnx"],
    "--clip is for": ["--data", "samples.npz", "--output", "out.onnx", "--clip"],
}


@pytest.mark.parametrize("cause", WRONG_CALLS)
def test_a_wrong_call(foxfire, samples, cause):
    assert cause in foxfire("quantize", MODEL, *WRONG_CALLS[cause], status=2).stderr
