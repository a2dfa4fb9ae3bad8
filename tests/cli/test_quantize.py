from pathlib import Path

import numpy as np
import onnx
import pytest

from foxfire_server.demo import MODEL, load_digits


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


WRONG_CALLS = {
    "--data": ["--output", "out.onnx"],
    "--output": ["--data", "samples.npz"],
    "overwrite": ["--data", "samples.npz", "--output", "samples.npz"],
    "no folder": ["--data", "samples.npz", "--output", "missing/out.onnx"],
    "--clip is for": ["--data", "samples.npz", "--output", "out.onnx", "--clip"],
}


@pytest.mark.parametrize("cause", WRONG_CALLS)
def test_a_wrong_call(foxfire, samples, cause):
    assert cause in foxfire("quantize", MODEL, *WRONG_CALLS[cause], status=2).stderr
