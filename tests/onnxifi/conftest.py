from contextlib import suppress

import onnx
import pytest

from foxfire import FoxfireError, onnxifi
from foxfire_client import Client
from tests.support.onnxifi import Remote, doubling
from tests.support.server import Server

# The first device takes only Relu, so that a model can have two partitions.
DEVICES = ("interpreter:ops=Relu", "interpreter:memory=64MiB")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """It serves the model `double`."""
    path = tmp_path_factory.mktemp("served") / "double.onnx"
    onnx.save(doubling(), path)
    devices = [f"--device={each}" for each in DEVICES]
    with Server(path, *devices, "--threads=2", "--allow-shared-memory", "--max-message-bytes=8388608") as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.grpc) as connected:
        yield connected


@pytest.fixture
def remote(server):
    with Remote(server.grpc) as connected:
        yield connected


@pytest.fixture
def local():
    """`foxfire.onnxifi`, on the devices that the server has. Its options are put back afterwards."""
    names = ("devices", "threads", "trace_level", "trace_dir", "otel_endpoint", "capture_dir", "trace_every")
    names += ("export_level", "trace_files", "trace_file_bytes", "max_capture_runs", "max_capture_bytes")
    before = {name: onnxifi.get_option(name) for name in names}
    onnxifi.set_option("devices", " ".join(DEVICES))
    onnxifi.set_option("threads", "2")
    yield onnxifi
    for name, value in before.items():
        if onnxifi.get_option(name) != value:
            onnxifi.set_option(name, value)


@pytest.fixture(params=["local", "remote"])
def api(request):
    return request.getfixturevalue(request.param)


class Loaded:
    """Graphs that are released when the test ends."""

    def __init__(self, api):
        self._api, self._graphs = api, []

    def __call__(self, model, weights=(), **options):
        self._graphs.append(self._api.init_graph("", model, weights, **options))
        return self._graphs[-1]

    def run(self, graph, inputs, outputs=None, **options):
        event = self._api.set_io_and_run(graph, inputs, outputs, **options)
        try:
            return self._api.wait_event(event)
        finally:
            self._api.release_event(event)

    def release(self):
        for graph in self._graphs:
            with suppress(FoxfireError):
                self._api.release_graph(graph)


@pytest.fixture
def load(api):
    loaded = Loaded(api)
    yield loaded
    loaded.release()
