"""Models that are too large for one protobuf message, and real ones, through the client."""

import onnx
import pytest

from benchmarks.models import MODELS
from benchmarks.models.inputs import images
from foxfire_client import Client, Status
from foxfire_server.checking.comparison import relative_error
from tests.support.graphs import parse_model, refused, run_model
from tests.support.server import Server


@pytest.fixture(scope="module")
def client():
    with Server() as server, Client(server.grpc) as connected:
        yield connected


@pytest.mark.slow
def test_a_model_over_2_gb_loads_remotely(client, tmp_path):
    """The client and the server each hold the tensor; on disk it is a sparse file."""
    size, data, path = 2**31 + 16, tmp_path / "table.bin", tmp_path / "model.onnx"
    with data.open("wb") as file:
        file.write(b"\x05")
        file.seek(size - 1)
        file.write(b"\x2a")
    model = parse_model("large (int64[N] index) => (uint8[N] y) { y = Gather(table, index) }")
    table = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.UINT8, dims=[size], data_location=1)
    table.external_data.add(key="location", value=data.name)
    onnx.save(model, path)
    assert client.check(path).memory_bytes >= size
    with client.init_graph(path) as graph:
        assert graph.run({"index": [-1, 0, 2**31]})["y"].tolist() == [42, 5, 0]
    with data.open("r+b") as file:
        file.truncate(size - 1)
    with refused(Status.INVALID_MODEL, "'table'", "cut off"):
        client.init_graph(path)


def sentences(batch, length):
    """Each row is padded by one more token than the row before."""
    feed = {name: array[:batch, :length].copy() for name, array in MODELS["minilm"].feed("b8s128").items()}
    for row in range(batch):
        feed["attention_mask"][row, length - row :] = 0
    return feed


FEEDS = {
    "minilm": lambda: [sentences(*shape) for shape in ((1, 128), (1, 1), (3, 17), (2, 64), (8, 33))],
    "resnet18": lambda: [images(batch) for batch in (1, 2, 5)],
}


@pytest.mark.models
@pytest.mark.parametrize("name", FEEDS)
def test_a_real_model_matches_onnxruntime(client, name):
    path = MODELS[name].path
    assert client.check(path).ok
    with client.init_graph(path) as graph:
        for feed in FEEDS[name]():
            expected = run_model(str(path), feed, "oracle")
            for outputs in (graph.run(feed), graph.set_io_and_run(feed, trace=True).wait().outputs):
                assert relative_error(list(outputs.values()), expected) <= 1e-4
