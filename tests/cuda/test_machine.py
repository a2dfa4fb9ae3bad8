"""The machine, on kernels written by hand: memory, launches, graphs, faults and the choice of tiles."""

import gc
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from foxfire import FoxfireError, Status
from foxfire.backends.cuda import open_driver
from foxfire.backends.cuda.machine import lanes, plans
from foxfire.backends.cuda.machine.calls import Call, Flag, Integer, Kernel, Pointer, Scratch, Tile, ceil_div
from foxfire.backends.cuda.machine.launching import CudaMachine
from foxfire.backends.cuda.machine.simulation import SimulatedDriver
from foxfire.compiler.ir.buffers import Imported
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.ir.steps import Label, Step
from foxfire.compiler.run.machine import Failure, UnplannedError
from foxfire.context import RunContext
from foxfire.graph.symbolic import compile_dims, symbol
from tests.cuda.support import OPTIONS
from tests.support.graphs import refused
from tests.support.host import PATIENCE

N = symbol("n")
X, Y = (Imported(N * 4, slot, "int32", (N,)) for slot in range(2))
SOURCE = """
@triton.jit
def accumulate(y, x, n, flag, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < n, other=0)
    refuse(flag, values < 0, values, n)
    tl.store(y + at, tl.load(y + at, mask=at < n) + values, mask=at < n)

@triton.jit
def total(y, x, n, partial):
    for at in range(n):
        tl.atomic_add(partial, tl.load(x + at))
    tl.store(y, tl.atomic_add(partial, 0))

@triton.jit
def tell_tile(y, n, BLOCK: tl.constexpr):
    tl.store(y, BLOCK)

@triton.jit
def overrun(y, n):
    tl.store(y + n + 1024, 1)
"""
TO_Y, TO_X, COUNT = {"y": Pointer(Y, "int32")}, {"x": Pointer(X, "int32")}, {"n": Integer(N)}
TILES = Tile.of(BLOCK=16), Tile.of(BLOCK=32), Tile.of(BLOCK=64)


def accumulate(tiles=TILES[:1]):
    """y += x, for x that is not negative."""
    arguments = {"flag": Flag(Fault.INDEX)} | TO_X | COUNT | TO_Y
    return Call(Kernel("accumulate", SOURCE, tiles), arguments, lambda v: (ceil_div(v["n"], v["BLOCK"]),))


def tell_tile(suits=None):
    return Call(Kernel("tell_tile", SOURCE, TILES), TO_Y | COUNT, lambda v: (1,), suits)


class Counting:
    """A driver that counts its calls."""

    def __init__(self, driver):
        self.driver, self.calls = driver, Counter()

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self.driver, name)


def new_machine(driver=None, times_tiles=False):
    return CudaMachine(Counting(driver or open_driver(OPTIONS)), 2, times_tiles=times_tiles)


@pytest.fixture
def machine():
    return new_machine()


@pytest.fixture
def one_graph(monkeypatch):
    monkeypatch.setattr(plans, "_PIECE_NS", 1 << 60)


@pytest.fixture
def graph_for_each_step(monkeypatch):
    monkeypatch.setattr(plans, "_PIECE_NS", 1)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FOXFIRE_CACHE_DIR", str(tmp_path))
    return tmp_path


class Steps:
    """Calls that read X and write Y."""

    def __init__(self, machine, *calls):
        self.machine, self._plans = machine, {}
        self._steps = [Step(0, Label(()), call, call.buffers, (Y,)) for call in calls]
        self._code, first = machine.load(self._steps), machine.reserved_addresses
        self._sizes = compile_dims(self._code.sizes(self._steps, {X: first, Y: first + 1}), [N])

    def plan(self, n):
        if n not in self._plans:
            self._plans[n] = self._code.prepare(self._steps, np.array(self._sizes([n])))
        return self._plans[n]

    def launch(self, x, context=None, timed=False):
        """The outcome, and y, which starts as ones."""
        machine, plan, x = self.machine, self.plan(len(x)), np.int32(x)
        self.kept = blocks = machine.as_block(x), machine.as_block(np.ones_like(x))  # So the next ones are elsewhere.
        scratch = machine.allocate(plan.scratch_bytes)
        addresses = np.array([0] * machine.reserved_addresses + [block.address for block in blocks])
        outcome = plan.launch(addresses, scratch.address, context or RunContext(), timed)
        return outcome, machine.download(machine.as_tensor(blocks[1], x.dtype, x.shape)).tolist()

    def run(self, x):
        outcome, y = self.launch(x)
        assert outcome.failure is None
        return y


@pytest.mark.parametrize("size", [0, 1, 64, 65, 128, 129, 300])
def test_bytes_cross_through_both_staging_buffers(machine, monkeypatch, size):
    monkeypatch.setattr(lanes, "STAGING_BYTES", 64)
    array = np.random.default_rng(size).integers(0, 255, size, np.uint8)
    np.testing.assert_array_equal(machine.download(machine.memory.upload(array)), array, strict=True)


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, ml_dtypes.bfloat16, np.int64, np.complex64])
def test_any_array_crosses(machine, dtype):
    whole = (np.arange(24).reshape(2, 3, 4) % 5).astype(dtype)
    for array in (whole, whole.T, whole[:, ::-1], whole[:, :0], np.broadcast_to(whole[0, 0], (3, 4)), whole[1, 1, 1]):
        tensor = machine.memory.upload(np.asarray(array))
        with pytest.raises(TypeError):
            np.asarray(tensor)
        np.testing.assert_array_equal(machine.download(tensor), array, strict=True)


def test_strings_stay_on_the_host(machine):
    words = np.array(["a", "b"], object)
    machine.memory.copy(machine.memory.upload(words), copy := machine.memory.allocate((2,), words.dtype))
    assert copy.tolist() == ["a", "b"]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
@pytest.mark.parametrize("region", [np.s_[1:3,], np.s_[:, 1:3], np.s_[:, :, 2:2], np.s_[1:, 1:, :2, 1:4]], ids=str)
def test_views_are_read_and_written_in_place(machine, dtype, region):
    memory, whole = machine.memory, np.arange(3 * 4 * 3 * 5).reshape(3, 4, 3, 5).astype(dtype)
    tensor, target = memory.upload(whole), memory.upload(expected := np.zeros_like(whole))
    np.testing.assert_array_equal(memory.download(tensor[region]), whole[region], strict=True)
    memory.copy(tensor[region], target[region])
    expected[region] = whole[region]
    np.testing.assert_array_equal(memory.download(target), expected)
    block = machine.as_block(tensor[region][1:,])
    assert block.address % 16 == 0
    dense = machine.as_tensor(block, whole.dtype, whole[region][1:].shape)
    np.testing.assert_array_equal(memory.download(dense), whole[region][1:])


def test_a_plan_is_one_graph_from_its_second_run_and_follows_its_buffers(machine, one_graph):
    steps, calls = Steps(machine, accumulate(), accumulate(), accumulate()), machine.driver.calls
    for run in range(5):
        assert steps.run([run] * 20) == [1 + 3 * run] * 20
    assert [calls[name] for name in ("load", "launch", "new_graph", "replay")] == [2, 3, 1, 4]
    assert calls["update"] > 0


def test_a_run_like_the_last_allocates_and_updates_nothing(machine, one_graph):
    steps, x, y = Steps(machine, accumulate()), *(machine.as_block(np.int32([1, 2])) for _ in range(2))
    addresses = np.array([0] * machine.reserved_addresses + [x.address, y.address])
    for run in range(4):
        if run == 2:
            machine.driver.calls.clear()
        machine.allocate(1000)
        steps.plan(2).launch(addresses, 0, RunContext(), False)
    assert set(machine.driver.calls) == {"refuse_if_inherited", "replay", "finish"}
    assert machine.download(machine.as_tensor(y, np.dtype(np.int32), (2,))).tolist() == [5, 10]


def test_a_new_shape_loads_nothing(machine):
    steps = Steps(machine, accumulate())
    machine.driver.calls.clear()
    for count in (0, 0, 1, 17, 40):
        assert steps.run([2] * count) == [3] * count
    assert machine.driver.calls["load"] == 0


def test_scratch_memory_is_zeroed_for_each_launch(machine, one_graph):
    scratch = {"partial": Scratch("int32", lambda v: v["n"], is_zeroed=True)}
    call = Call(Kernel("total", SOURCE, (Tile(warps=1),)), TO_Y | TO_X | COUNT | scratch, lambda v: (1,))
    steps = Steps(machine, call, call)
    assert [steps.run([1, 2, last])[0] for last in (3, 4, 5)] == [6, 7, 8]


@pytest.mark.parametrize("pieces", ["one_graph", "graph_for_each_step"])
def test_a_fault_names_the_first_step_and_leaves_the_card_usable(machine, request, pieces):
    request.getfixturevalue(pieces)
    steps = Steps(machine, tell_tile(), accumulate(), accumulate())
    for _ in range(3):
        assert steps.launch([1, -7, 2])[0].failure == Failure(1, Fault.INDEX, [-7, 3])
        assert steps.run([1, 1, 1]) == [18, 3, 3]


def test_runs_of_one_plan_at_once_keep_to_their_own_buffers_and_faults(machine, graph_for_each_step):
    steps, together = Steps(machine, accumulate(), accumulate()), threading.Barrier(4)
    steps.run([0, 0])

    class Meeting(RunContext):
        def give_way(self):
            super().give_way()
            together.wait(PATIENCE)

    def run(value):
        context = Meeting()
        context.pause_flag.value = 1
        outcome, y = steps.launch([value, value], context)
        return outcome.failure.details if outcome.failure else y

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, [1, -2, 3, 4, 5, 6, -7, 8])) == [
            *([3, 3], [-2, 2], [7, 7], [9, 9]),
            *([11, 11], [13, 13], [-7, 2], [17, 17]),
        ]


@pytest.mark.parametrize("is_first_run", [True, False])
def test_a_run_gives_way_and_is_cancelled_between_pieces(machine, monkeypatch, graph_for_each_step, is_first_run):
    monkeypatch.setattr(plans, "_PIECE_STEPS", 1)
    steps = Steps(machine, *[accumulate()] * 5)
    if not is_first_run:
        steps.run([0])

    class Interrupted(RunContext):
        pauses = 0

        def give_way(self):
            self.pauses += 1
            if self.pauses == 3:
                self.cancel(FoxfireError(Status.CANCELLED, "enough"))

    context = Interrupted()
    context.pause_flag.value = 1
    assert steps.launch([1], context)[1] == [3]
    assert steps.run([1]) == [6]


def test_a_traced_run_has_the_time_of_each_step(machine, monkeypatch):
    monkeypatch.setattr(plans, "_PIECE_STEPS", 2)
    steps = Steps(machine, *[accumulate()] * 5)
    for _ in range(2):
        before = time.monotonic_ns()
        outcome, y = steps.launch([1], timed=True)
        times = [before, *outcome.times, time.monotonic_ns()]
        assert y == [6] and len(outcome.times) == 6 and times == sorted(times) and times[1] < times[-2]


def favour(machine, monkeypatch, position):
    """Makes the tile at this position among three seem the quickest."""
    times = iter([1 if each == position else 2 for each in range(3)] * 10)
    measure = machine._tuner._time
    monkeypatch.setattr(machine._tuner, "_time", lambda *given: (measure(*given) > 0) * next(times))


def test_the_quickest_tile_is_chosen_once_for_like_sizes_and_kept_on_disk(monkeypatch, empty_cache, one_graph):
    machine = new_machine(times_tiles=True)
    favour(machine, monkeypatch, 1)
    steps, calls = Steps(machine, tell_tile()), machine.driver.calls
    assert steps.run([0] * 20)[0] == 32
    timing_graphs = calls["new_graph"]
    assert steps.run([0] * 30)[0] == 32 and calls["new_graph"] == timing_graphs >= 3
    favour(machine, monkeypatch, 2)
    assert [steps.run([0] * count)[0] for count in (100, 20, 20)] == [64, 32, 32]

    later = new_machine(times_tiles=True)
    assert Steps(later, tell_tile()).run([0] * 20)[0] == 32 and later.driver.calls["new_graph"] == 0

    for entry in empty_cache.glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-1] + b"\x7f")
    favour(again := new_machine(times_tiles=True), monkeypatch, 0)
    assert Steps(again, tell_tile()).run([0] * 20)[0] == 16


def test_only_tiles_that_suit_are_used(machine):
    steps = Steps(machine, tell_tile(lambda v: v["BLOCK"] >= v["n"]))
    assert [steps.run([0] * count)[0] for count in (16, 17, 64, 65)] == [16, 32, 64, 16]


def test_timing_spoils_no_buffer_and_needs_no_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOXFIRE_CACHE_DIR", str(tmp_path / "file"))
    steps = Steps(new_machine(times_tiles=True), accumulate(), accumulate(TILES), accumulate(TILES))
    assert steps.launch([1, -1, 3])[0].failure.step == 0
    assert steps.machine.driver.calls["new_graph"] == 0  # Nothing is timed after a fault.
    assert steps.run([1, 2, 3]) == [4, 7, 10]
    assert steps.machine.driver.calls["new_graph"] >= 3


def test_sizes_past_a_kernels_reach_have_no_plan(machine):
    steps = Steps(machine, accumulate())
    steps.plan(2**31 - 1)
    with pytest.raises(UnplannedError):
        steps.plan(2**31)
    tall = Steps(machine, Call(Kernel("tell_tile", SOURCE, TILES), TO_Y | COUNT, lambda v: (1, v["n"])))
    tall.plan(65535)
    with pytest.raises(UnplannedError):
        tall.plan(65536)


def test_a_card_gets_back_all_that_it_gave(one_graph):
    driver = SimulatedDriver(64 << 20)
    steps = Steps(new_machine(driver), accumulate())
    assert [steps.run([1]), steps.run([2])] == [[2], [3]] and driver.free_bytes() < 64 << 20
    del steps
    gc.collect()
    assert driver.free_bytes() == 64 << 20 and not driver._allocations


def test_a_full_card_first_takes_back_idle_memory_and_then_says_so():
    machine = new_machine(SimulatedDriver(16 << 20))
    assert machine.memory.capacity() == 12 << 20
    machine.allocate(1 << 20)
    assert machine.memory.pool.idle_bytes() == 1 << 20
    everything = machine.allocate(16 << 20, lasting=True)
    with refused(Status.NO_DEVICE_MEMORY, "256 more bytes", "has 0 free"):
        machine.allocate(1)
    del everything
    machine.allocate(1)
    with refused(Status.NO_DEVICE_MEMORY, "only 1000 bytes free"):
        new_machine(SimulatedDriver(1000))


def test_idle_memory_is_bounded():
    machine = new_machine(SimulatedDriver(16 << 20))
    for size in range(1 << 16, 4 << 20, 1 << 17):
        machine.allocate(size)
        assert machine.driver.free_bytes() >= 14 << 20


@pytest.mark.parametrize("lacking", [{16}, {16, 32, 64}])
def test_a_tile_that_the_card_cannot_hold_is_left_out(machine, monkeypatch, lacking):
    load = machine.driver.load

    def load_some(programs, threads):
        fits = (dict(program.tile.constants)["BLOCK"] not in lacking for program in programs)
        return [function if next(fits) else None for function in load(programs, threads)]

    monkeypatch.setattr(machine.driver, "load", load_some)
    if len(lacking) < len(TILES):
        assert Steps(machine, tell_tile()).run([0]) == [32]
        return
    with refused(Status.NO_DEVICE_RESOURCES, "too little shared memory", "tell_tile"):
        Steps(machine, tell_tile())


def test_the_simulation_catches_an_illegal_address():
    steps = Steps(new_machine(SimulatedDriver()), Call(Kernel("overrun", SOURCE), TO_Y | COUNT, lambda v: (1,)))
    alone = steps.machine.allocate(1024 * 4, lasting=True)
    with refused(Status.FATAL_ERROR, "overrun used an illegal address"):
        steps.plan(0).launch(np.array([0, 0, 0, 0, alone.address]), 0, RunContext(), False)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_and_harms_nothing(machine):
    steps = Steps(machine, accumulate())
    assert steps.run([1]) == [2]
    if not (child := os.fork()):
        try:
            with refused(Status.BACKEND_UNAVAILABLE, "forked", "spawn"):
                steps.run([1])
            machine.memory.pool.release_idle()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert steps.run([2]) == [3]
