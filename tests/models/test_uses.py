"""Real models through the client, and quantized."""

import numpy as np
import onnx
import pytest

from benchmarks import runners
from benchmarks.models import MODELS
from benchmarks.models.inputs import images
from foxfire import Status, quantization
from foxfire_client import Client
from foxfire_server.checking.comparison import relative_error
from tests.support.server import Server

pytestmark = pytest.mark.models


def sentences():
    feed = MODELS["minilm"].feed("b8s128")
    for rows, length in (1, 16), (3, 7), (8, 128), (2, 61):
        yield {name: array[:rows, :length] for name, array in feed.items()}


@pytest.mark.parametrize(("name", "feeds"), [("minilm", sentences), ("resnet18", lambda: map(images, (1, 2, 5)))])
def test_through_the_client(name, feeds):
    path = MODELS[name].path
    oracle = runners.onnxruntime(path, 1)
    with Server() as server, Client(server.grpc) as client:
        assert client.check(path).status == Status.SUCCESS
        with client.init_graph(path) as graph:
            for feed in feeds():
                assert relative_error(list(graph.run(feed).values()), oracle(feed)) <= 1e-4


def test_resnet18_in_int8(tmp_path):
    path, small, unseen = MODELS["resnet18"].path, tmp_path / "int8.onnx", images(4)
    small.write_bytes(quantization.quantize(path, quantization.profile(path, images(16))).SerializeToString())
    assert small.stat().st_size < path.stat().st_size / 3
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(small).graph.node}

    def directions(run):
        (logits,) = run(unseen)
        centred = logits - logits.mean(1, keepdims=True)
        return centred / np.linalg.norm(centred, axis=1, keepdims=True)

    expected = directions(runners.onnxruntime(path, 1))
    for runtime in runners.foxfire, runners.onnxruntime:
        cosines = (directions(runtime(small, 2)) * expected).sum(1)
        assert cosines.min() >= 0.99


def short_texts(rows):
    """The first 20 tokens of some passages, ended or padded as the tokenizer would."""
    whole = {name: array[rows] for name, array in MODELS["minilm"].feed("b8s128").items()}
    feed = {name: array[:, :20].copy() for name, array in whole.items()}
    ends = whole["input_ids"][np.arange(len(feed["input_ids"])), whole["attention_mask"].sum(1) - 1]
    feed["input_ids"][:, -1] = ends * feed["attention_mask"][:, -1]
    return feed


@pytest.mark.parametrize("mode", ["auto", "dynamic"])
def test_minilm_in_int8(tmp_path, mode):
    path, small, unseen = MODELS["minilm"].path, tmp_path / "int8.onnx", short_texts(slice(4, 8))
    onnx.save(quantization.quantize(path, quantization.profile(path, short_texts(slice(4))), mode=mode), small)
    assert small.stat().st_size < 0.27 * path.stat().st_size

    def directions(run):
        """Of each text's pooled embedding, and of each token's."""
        (tokens,), is_token = run(unseen), unseen["attention_mask"] == 1
        vectors = np.concatenate([tokens.sum(1, where=is_token[..., None]), tokens[is_token]])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    expected = directions(runners.onnxruntime(path, 1))
    for runtime in runners.foxfire, runners.onnxruntime:
        assert (directions(runtime(small, 2)) * expected).sum(1).min() >= 0.99
