import re
import resource
from pathlib import Path

import numpy as np
import pytest

from foxfire_client import Client
from tests.support.graphs import parse_model
from tests.support.server import Server

LIMITS = {"FOXFIRE_MAX_TENSOR_BYTES": 32 << 20, "FOXFIRE_MAX_RUN_BYTES": 128 << 20, "FOXFIRE_MAX_RUN_SECONDS": 3}
MAX_RESIDENT_BYTES = 1 << 30


@pytest.fixture(scope="session")
def server(backend, tmp_path_factory):
    with Server("--device", backend, env=LIMITS, cwd=tmp_path_factory.mktemp("server")) as server:
        # If a limit fails to hold, the test fails and the machine is spared.
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        yield server


@pytest.fixture
def client(server):
    """After the test, the server must never have been large, and must give a right answer."""
    with Client(server.grpc) as client:
        yield client
        with client.init_graph(parse_model("g (float x) => (float y) { y = Neg(x) }").SerializeToString()) as graph:
            assert graph.run({"x": np.array(2, np.float32)})["y"] == -2
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
    assert int(peak_kib) << 10 < MAX_RESIDENT_BYTES
