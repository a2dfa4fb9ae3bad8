import pytest

from tests.serving.pipelines import estate
from tests.serving.wire import Stub
from tests.support.server import Server


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return estate.write(tmp_path_factory.mktemp("estate"))


@pytest.fixture(scope="session")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="session")
def server(root, traces):
    """Tests may add models under new names."""
    options = ("--allow-python-models", "--allow-uploads", "--verify", "--trace-dir", traces, "--trace-every", 0)
    with Server(root, "--device", "interpreter", *options) as server:
        yield server


@pytest.fixture(scope="session")
def stub(server):
    with Stub(server.grpc) as stub:
        yield stub
