import sys
import threading

import numpy as np
import pytest

from foxfire import backends
from foxfire.graph.loader import load
from foxfire.host.manager import HostManager
from foxfire.operators import record
from foxfire.operators.traits import Trait
from tests.support import card
from tests.support.host import PATIENCE, model_of, wait_for


class Gate:
    """The operator test.Gate, an identity that notes its input and holds its device until the gate is opened."""

    def __init__(self):
        self.seen = []
        self.threads = []
        self._opened = threading.Event()

    def kernel(self, x):
        self.threads.append(threading.current_thread())
        self.seen.append(float(x.flat[0]))
        assert self._opened.wait(PATIENCE)
        return x

    def open(self):
        self._opened.set()

    def add_to(self, host, **options):
        return host.add(load(model_of("g (float[N] x) => (float[N] y) { y = test.Gate(x) }")), name="gated", **options)

    def occupy(self, network):
        """Start a run, of input 0, and wait until it holds its device."""
        before = len(self.seen)
        run = network.submit({"x": np.zeros(1, np.float32)})
        wait_for(lambda: len(self.seen) > before)
        return run


@pytest.fixture
def operator(monkeypatch):
    """Registers a function as an operator of the domain `test`, for one test."""

    def register(op_type, function):
        entry = record.Operator(op_type, "test", {1: function}, traits=Trait.OPAQUE)
        monkeypatch.setitem(record._OPERATORS, ("test", op_type), entry)

    return register


@pytest.fixture
def gate(operator):
    gate = Gate()
    operator("Gate", gate.kernel)
    return gate


@pytest.fixture
def new_host(gate, monkeypatch):
    """Its devices may also be of the backend `card`, which has a memory of its own."""
    monkeypatch.setitem(backends.BACKENDS, "card", ())
    monkeypatch.setitem(sys.modules, "foxfire.backends.card", card)
    hosts = []

    def create(*devices, **options):
        hosts.append(HostManager(devices or ["interpreter"], **options))
        return hosts[-1]

    yield create
    gate.open()
    for host in hosts:
        host.close(cancel=True)
