"""Real models against ONNX Runtime, within 1e-4 of each output's largest value."""

import numpy as np
import onnx
import pytest
from onnx.utils import Extractor

from benchmarks import runners
from benchmarks.decoding import Decoder
from benchmarks.models import MODELS
from benchmarks.models.inputs import images
from foxfire_server.checking.comparison import relative_error
from tests.support.graphs import run_model
from tests.support.oracle import assert_model_matches

pytestmark = pytest.mark.models

OTHER_SHAPES = {
    "detr": [images(2, 192, 128)],
    "mobilenet": [images(3)],
    "unet": [images(2, 32, 64)],
}
WHOLE = [name for name, model in MODELS.items() if model.group in ("core", "families") and not model.magnifies_rounding]


def both(name, backend):
    path = MODELS[name].path
    return runners.foxfire(path, 2, backend), runners.onnxruntime(path, 1)


@pytest.mark.parametrize("name", WHOLE)
def test_model_matches_onnxruntime(name, backend):
    model, (ours, oracle) = MODELS[name], both(name, backend)
    for feed in [*map(model.feed, model.cases), *OTHER_SHAPES.get(name, [])]:
        assert relative_error(ours(feed), oracle(feed)) <= model.tolerance


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.group.startswith("wide")])
def test_the_wide_set_matches_onnxruntime(name):
    test_model_matches_onnxruntime(name, "cpu")


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.group == "tabular"])
def test_tabular_models_match_onnxruntime(name, backend):
    test_model_matches_onnxruntime(name, backend)


def test_a_voice_matches_onnxruntime_in_each_half(backend):
    """The vocoder magnifies the rounding of the layers before it twenty times, in any runtime."""
    model, feed = onnx.shape_inference.infer_shapes(onnx.load(MODELS["piper"].path)), MODELS["piper"].feed("phrase")
    (latent,) = (node.input[0] for node in model.graph.node if node.name == "/dec/conv_pre/Conv")
    encoder, vocoder = (Extractor(model).extract_model(*ends) for ends in ((feed, [latent]), ([latent], ["output"])))
    assert_model_matches(encoder, feed, backend, 1e-4)
    assert_model_matches(vocoder, {latent: run_model(encoder, feed, "oracle")[0]}, backend, 1e-4)


def test_decoder_carries_its_cache_from_step_to_step(backend):
    prompt = {name: array.repeat(2, 0) for name, array in MODELS["distilgpt2"].feed("prompt32").items()}
    prompt["input_ids"][1] = np.roll(prompt["input_ids"][1], 14)
    ours, oracle = (Decoder(run, prompt) for run in both("distilgpt2", backend))
    tokens = []
    for _ in range(8):
        got, expected = ours.step(), oracle.step()
        assert relative_error(got, expected) <= 1e-4
        tokens.append(got[0][:, -1].argmax(-1))
    assert got[1].shape == (2, 12, 32 + 7, 64)
    assert len(np.unique(tokens)) > 4  # It writes text, and does not repeat one token.
