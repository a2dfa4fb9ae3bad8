"""Runs models on the cuda device under test, and compiles their kernels for each kind of card."""

import dataclasses
import os
from unittest import mock

import numpy as np

from foxfire import Support
from foxfire.backends import create_backend
from foxfire.backends.cuda import CudaBackend, open_driver
from foxfire.backends.cuda.machine.binaries import binaries_of
from foxfire.backends.cuda.machine.launching import CudaMachine
from foxfire.backends.cuda.machine.programs import programs_of
from foxfire.backends.cuda.machine.simulation import SimulatedDriver
from foxfire.compiler.ir.steps import Step
from foxfire.compiler.run import resources, stretch
from foxfire.context import RunContext
from foxfire.graph.function import Function
from foxfire.graph.loader import load
from foxfire.host.devices.spec import parse_devices
from foxfire.passes import optimize
from foxfire.passes.decompose import decompose
from foxfire.passes.streamlining import streamline
from foxfire.values import to_host
from tests.support.graphs import as_written

DEVICE = os.environ.get("FOXFIRE_TEST_CUDA") or "cuda:simulate=on"
OPTIONS = parse_devices([DEVICE])[0].options
IS_SIMULATED = OPTIONS.get("simulate") == "on"
# The most shared memory that a block may have, by compute capability: on an A100, an L4 or RTX 4090, and an H100.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}


def device_with(options):
    """DEVICE with more options, such as "precision=fast"."""
    return f"{DEVICE}{',' if ':' in DEVICE else ':'}{options}"


class StrictMachine(CudaMachine):
    """Every buffer is new and of its exact size, so that the simulation catches a stray access or a read of garbage.

    With a `tile`, each kernel has only that one of its tiles, or its last if it has fewer.
    """

    def __init__(self, tile=None):
        super().__init__(open_driver(OPTIONS), len(os.sched_getaffinity(0)), times_tiles=not IS_SIMULATED)
        self.tile, self.steps = tile, []
        take = self.memory.pool.take
        self.memory.pool.take = lambda size, lasting=False: take(size, lasting=True)

    def load(self, steps):
        self.steps += [dataclasses.replace(step) for step in steps]
        for step in steps if self.tile is not None else ():
            kernel = step.call.kernel
            only = kernel.tiles[min(self.tile, len(kernel.tiles) - 1)]
            step.call = dataclasses.replace(step.call, kernel=kernel._replace(tiles=(only,)))
        return super().load(steps)


class Compiled:
    """A model on the device and on the interpreter. Only operators in `emulated` may be emulated."""

    def __init__(self, model, emulated=(), precision="exact", tile=None):
        self._given = model, emulated, precision
        self.machine = StrictMachine(tile)
        function, backend = optimize(load(model)), CudaBackend(self.machine, precision)
        self.assessment = backend.assess(function)
        for node, verdict in self.assessment.verdicts.items():
            assert verdict.support is Support.NATIVE or node.op_type in emulated, f"{node.op_type}: {verdict.reason}"
        self.names = [spec.name for spec in function.outputs]
        self._oracle = create_backend("interpreter", 1).compile(as_written(model))
        with mock.patch.object(resources, "place_constants", _each_apart), _no_shared_places():
            self._executable = backend.compile(function)

    @property
    def steps(self):
        return self.machine.steps

    def run(self, feed, context=None, names=None):
        """A shape that has no plan is a failure here, where a Session would fall back to the interpreter."""
        inputs = {name: self.machine.memory.upload(np.asarray(array)) for name, array in feed.items()}
        with _no_shared_places():
            results = self._executable._compute(inputs, names or self.names, context or RunContext())
        return [to_host(each) for each in results.values()]

    def expected(self, feed):
        return list(self._oracle.run(feed, self.names, RunContext()).values())

    def check(self, feed, tolerance=1e-5):
        for got, expected in zip(self.run(feed), self.expected(feed), strict=True):
            assert_close(got, expected, tolerance)

    def check_every_tile(self, *feeds, tolerance=1e-5):
        for tile in range(max(len(step.call.kernel.tiles) for step in self.steps)):
            forced = Compiled(*self._given, tile=tile)
            for feed in feeds:
                forced.check(feed, tolerance)


def _each_apart(constants, machine):
    return [(machine.allocate(each.size), 0) for each in constants]


def _no_shared_places():
    return mock.patch.object(stretch, "share_places", lambda steps, buffers: [])


def assert_close(got, expected, tolerance=1e-5):
    """Integers agree exactly, NaN and infinity in place, and the rest within a share of the largest result."""
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected, strict=True)
        return
    share = max(tolerance, 2 * np.finfo(expected.dtype).eps)
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(got, expected, rtol=0, atol=share * largest + 1e-37, strict=True)


def programs_in(model, precision="exact"):
    """Each tile of each kernel of a model or Function, once."""
    function = model if isinstance(model, Function) else optimize(load(model))
    backend = CudaBackend(CudaMachine(SimulatedDriver(), 1, times_tiles=False), precision)
    graphs = backend.lower(streamline(decompose(function))).all_graphs()
    calls = [item.call for graph in graphs for item in graph.items if isinstance(item, Step)]
    return list(dict.fromkeys(program for call in calls for program in programs_of(call)))


def assert_compiles(model, precision="exact", capabilities=tuple(SHARED_BYTES)):
    """Every tile of every kernel compiles for each kind of card, within its shared memory."""
    programs = programs_in(model, precision)
    assert programs
    for capability in capabilities:
        binaries = binaries_of(programs, capability, len(os.sched_getaffinity(0)))
        for program, binary in zip(programs, binaries, strict=True):
            assert binary.image.startswith(b"\x7fELF")
            assert binary.shared_bytes <= SHARED_BYTES[capability], (program.name, program.tile, capability)
