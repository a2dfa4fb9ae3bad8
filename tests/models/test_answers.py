"""Real models against ONNX Runtime, within 1e-4 of each output's largest value."""

import numpy as np
import pytest

from benchmarks import runners
from benchmarks.decoding import Decoder
from benchmarks.models import MODELS
from benchmarks.models.inputs import images
from foxfire_server.comparison import relative_error

pytestmark = pytest.mark.models

OTHER_SHAPES = {
    "detr": [images(2, 192, 128)],
    "mobilenet": [images(3)],
}


def both(name, backend):
    path = MODELS[name].path
    return runners.foxfire(path, 2, backend), runners.onnxruntime(path, 1)


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.group != "held-out"])
def test_model_matches_onnxruntime(name, backend):
    model, (ours, oracle) = MODELS[name], both(name, backend)
    for feed in [*map(model.feed, model.cases), *OTHER_SHAPES.get(name, [])]:
        assert relative_error(ours(feed), oracle(feed)) <= model.tolerance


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
