import uuid
from pathlib import Path

import pytest

from tests.serving import models
from tests.serving.wire import Stub
from tests.support.server import Server

collect_ignore = ["clients"]  # They need an environment of their own: make test-clients.


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    return models.write_repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="session")
def server(repository):
    """Shared by the tests that leave its first models as they are. They may add models under new names."""
    limits = ("--max-message-bytes", 8 << 20, "--max-json-bytes", 1 << 20, "--max-queue", 16, "--max-streams", 4)
    options = ("--allow-shared-memory", "--allow-uploads", "--strict-readiness=false", "--log-level", "debug")
    with Server(repository, *options, *limits) as server:
        yield server


@pytest.fixture(scope="session")
def stub(server):
    with Stub(server.grpc) as stub:
        yield stub


@pytest.fixture
def name():
    """A new name for a model or a region."""
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def shared_object(name):
    """A shared memory object of 256 bytes, whose key is `name`."""
    path = Path("/dev/shm", name)
    path.write_bytes(bytes(256))
    yield path
    path.unlink()
