"""A long run gives way to other work, and goes on where it stopped."""

import contextlib
import multiprocessing
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from foxfire import FoxfireError, Status, Trace
from foxfire.context import RunContext
from foxfire.graph.loader import load
from foxfire.host.manager import Batching
from foxfire.host.running import sharing
from foxfire.tracing import TraceLevel
from tests.support.host import PATIENCE, endless_loop, layers, model_of, rows, wait_for

ONE = {"x": np.float32([1])}
FOR_EVER = 1 << 62
NEGATE = model_of("g (float[N] x) => (float[N] y) { y = Neg(x) }")
# Adds 1, n times. Every step shows in the answer.
COUNT = model_of("""
    count (float[N] x, int64 n) => (float[N] y) <bool go = {1}, float one = {1}> {
        y = Loop(n, go, x) <body = body (int64 i, bool c, float[N] a) => (bool d, float[N] b) {
            d = Identity(c)
            b = Add(a, one)
        }>
    }""")
backends = pytest.mark.parametrize("backend", ["cpu", "interpreter"])


def counting(steps, size=1):
    return {"x": np.zeros(size, np.float32), "n": np.array(steps)}


def add(host, model, **options):
    return host.add(load(model), name=f"m{len(host.networks)}", **options)


def begin(network, feed, **options):
    run = network.submit(feed, **options)
    wait_for(lambda: run.started_ns)
    return run


def answer(run):
    assert run.wait(PATIENCE)
    return run.result()["y"]


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(sharing, "TURN_NS", 200_000)


@pytest.fixture
def pause(gate):
    """Starts an endless run, and leaves it paused behind the gate."""

    def start(host, size=1, **options):
        network = add(host, COUNT)
        run = begin(network, counting(FOR_EVER, size), **options)
        wait_for(lambda: host.devices[0].used_bytes >= 4 * size)
        gate.occupy(gate.add_to(host))
        wait_for(lambda: all(context.is_waiting for context in host.devices[0].paused))
        assert len(host.devices[0].paused) == 1
        return network, run

    return start


@backends
def test_other_models_are_answered_beside_endless_runs(new_host, backend):
    host = new_host(backend)
    small, endless = add(host, NEGATE), [begin(add(host, endless_loop()), ONE) for _ in range(3)]
    for number in range(5):
        assert answer(small.submit({"x": np.float32([number])})) == -number
    assert not any(run.done for run in endless)


@backends
def test_a_long_run_ends_beside_an_endless_one_with_every_step_taken_once(new_host, short_turns, backend):
    host, steps = new_host(backend), 300_000 if backend == "cpu" else 5_000
    network = add(host, COUNT)
    begin(add(host, endless_loop()), ONE)

    def is_paused_twice():
        run = network.submit(counting(steps), trace=Trace(TraceLevel.RUNTIME))
        assert answer(run) == steps
        pauses = [span for span in run.trace.spans if span.name == "paused"]
        assert run.queue_ns == run.started_ns - run.queued_ns + sum(span.duration_ns for span in pauses)
        assert run.queue_ns + run.compute_ns == run.ended_ns - run.queued_ns
        return len(pauses) > 1

    wait_for(is_paused_twice)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_one_step_is_left_between_its_chunks_and_gives_the_same_bytes(new_host, threads):
    class Pestered(RunContext):
        pauses = 0

        def give_way(self):
            self.pauses += 1
            self.pause_flag.value = 0

    def pester():
        while not done.wait(0.0001):
            context.pause_flag.value = 1

    model = model_of("g (float[N,512] x) => (float[N,512] y) { y = MatMul(x, w) }", w=rows(512, 512))
    executable = new_host(f"cpu:threads={threads}").devices[0].backend.compile(load(model))
    feed, trace, context, done = {"x": rows(4096, 512)}, Trace(), Pestered(), threading.Event()
    expected = executable.run(feed, ["y"], RunContext(trace))["y"].tobytes()
    steps, deadline = sum(span.level == TraceLevel.OPERATOR for span in trace.spans), time.monotonic() + PATIENCE
    threading.Thread(target=pester).start()
    try:
        while context.pauses <= steps + 4:  # More than there are places between steps.
            assert time.monotonic() < deadline
            context.pauses = 0
            assert executable.run(feed, ["y"], context)["y"].tobytes() == expected
    finally:
        done.set()


def test_a_paused_batch_gives_the_same_bytes(new_host, short_turns):
    host, x = new_host("cpu:threads=2"), rows(4096, 256)
    network = add(host, layers(6, 256), batching=Batching(4096, max_delay=PATIENCE))
    expected = network.run({"x": x})["y"].tobytes()
    begin(add(host, endless_loop()), ONE)

    def is_paused():
        runs = [network.submit({"x": part}) for part in np.split(x, 4)]
        assert np.concatenate([answer(run) for run in runs]).tobytes() == expected
        return all(run.merged == 4 and run.paused_ns for run in runs)

    wait_for(is_paused)


def test_a_step_that_cannot_be_left_does_not_hold_up_others(new_host, monkeypatch):
    inside, released = threading.Event(), threading.Event()

    def dawdle(context, nbytes):
        if not inside.is_set():
            inside.set()
            assert released.wait(PATIENCE)

    host = new_host()
    slow, small = add(host, NEGATE), add(host, NEGATE)
    monkeypatch.setattr(RunContext, "claim_memory", dawdle)
    run = slow.submit(ONE)
    assert inside.wait(PATIENCE)
    assert answer(small.submit(ONE)) == -1
    released.set()
    assert answer(run) == -1


def test_a_users_operator_keeps_its_slot_and_the_run_gives_way_after_it(gate, new_host):
    model = model_of("""g (float[1] x) => (float[1] y) <bool go = {1}> {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[1] a) => (bool d, float[1] e) {
            d = Identity(c)  e = test.Gate(a) }> }""")
    host = new_host()
    endless, small = add(host, model), add(host, NEGATE)
    gate.occupy(endless)
    run = small.submit(ONE)
    wait_for(lambda: any(context.pause_flag.value for context in host.devices[0].busy))
    assert not run.started_ns
    gate.open()
    assert answer(run) == -1


def test_a_users_operator_does_not_keep_the_run_in_another_slot_from_giving_way(gate, new_host):
    host = new_host("cpu:runs=2")
    small, endless = add(host, NEGATE), add(host, endless_loop())
    gate.occupy(gate.add_to(host))
    begin(endless, ONE)
    assert answer(small.submit(ONE)) == -1


def test_a_run_gives_way_to_more_urgent_work_and_not_to_less(new_host):
    host = new_host("cpu")
    network, other = add(host, COUNT), add(host, NEGATE)
    endless = begin(network, counting(FOR_EVER))
    idle = other.submit(ONE, priority=1)
    assert answer(network.submit(counting(3), priority=-1)) == 3
    assert not idle.started_ns
    endless.cancel()
    assert answer(idle) == -1


def test_no_run_starves_beside_more_urgent_ones_that_never_end(new_host, short_turns):
    host = new_host("cpu")
    network, small = add(host, COUNT), add(host, NEGATE)
    paused = begin(network, counting(300_000), priority=1)
    network.submit(counting(FOR_EVER))
    add(host, endless_loop()).submit(ONE)
    assert answer(paused) == 300_000
    assert answer(small.submit(ONE, priority=1)) == -1


def test_only_a_much_smaller_request_overtakes_one_of_its_own_model(new_host):
    network = add(new_host("cpu"), COUNT)
    endless = begin(network, counting(FOR_EVER, 1000))
    alike, small = network.submit(counting(2, 500)), network.submit(counting(3))
    assert answer(small) == 3
    assert answer(network.submit(counting(4))) == 4
    assert not alike.started_ns
    endless.cancel()
    assert answer(alike)[0] == 2


def test_so_many_runs_are_paused_at_most(new_host, short_turns, monkeypatch):
    monkeypatch.setattr(sharing, "MAX_PAUSED", 2)
    host = new_host()
    endless = [begin(add(host, endless_loop()), ONE) for _ in range(3)]
    run = add(host, NEGATE).submit(ONE)
    waited = [each.paused_ns for each in endless]
    wait_for(lambda: all(each.paused_ns > before for each, before in zip(endless, waited, strict=True)))
    assert not run.started_ns
    endless[0].cancel()
    assert answer(run) == -1


@backends
def test_a_paused_run_keeps_its_memory_until_it_is_cancelled(new_host, pause, backend):
    host = new_host(backend)
    _, run = pause(host, size=100_000)
    assert host.devices[0].used_bytes >= 400_000
    run.cancel()
    assert run.wait(PATIENCE) and run.error.status == Status.CANCELLED
    assert host.devices[0].used_bytes < 1000 and not host.devices[0].paused


@backends
def test_a_deadline_ends_a_paused_run(new_host, pause, backend):
    host = new_host(backend)
    _, run = pause(host, timeout=PATIENCE)
    with host.scheduler.lock:
        run.expires_ns = run.deadline_ns = time.monotonic_ns()
        host.scheduler._roster.alarm.set(run.expires_ns)
    assert run.wait(PATIENCE) and run.error.status == Status.DEADLINE_EXCEEDED


def test_the_limit_on_a_runs_time_leaves_out_its_pauses(gate, new_host, pause):
    host = new_host()
    _, run = pause(host)
    limit_ns = run.expires_ns
    gate.open()
    wait_for(lambda: run.paused_ns)
    with host.scheduler.lock:
        assert run.expires_ns == pytest.approx(limit_ns + run.paused_ns, abs=100, rel=0)


def test_a_pause_that_outlasts_the_limit_on_a_runs_time_does_not_end_it(gate, new_host, pause):
    host = new_host()
    network, run = pause(host)
    with host.scheduler.lock:  # As if it had been paused with a moment left.
        run.expires_ns = time.monotonic_ns()
    later = network.submit(counting(1), priority=1, timeout=0.01)
    assert later.wait(PATIENCE) and later.error.status == Status.DEADLINE_EXCEEDED
    assert run.error is None
    gate.open()
    assert run.wait(PATIENCE) and "max_run_seconds" in run.error.message


def test_a_model_is_released_only_after_its_paused_run(gate, new_host, pause):
    host, released = new_host(), threading.Event()
    network, run = pause(host)
    network.release_then(released.set)
    assert not released.is_set()
    gate.open()
    wait_for(lambda: run.paused_ns)
    run.cancel()
    assert released.wait(PATIENCE)


def test_closing_the_host_ends_paused_runs(new_host):
    host = new_host("cpu")
    runs = [begin(add(host, endless_loop()), ONE) for _ in range(3)]
    host.close(cancel=True)
    assert [run.error.status for run in runs] == [Status.BACKEND_UNAVAILABLE] * 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_a_paused_run_to_its_parent(gate, new_host, pause):
    host = new_host("cpu")
    network, run = pause(host, size=1000)

    def child():
        assert run.error.status == Status.CANCELLED and not host.devices[0].paused
        begin(network, counting(FOR_EVER, 1000))
        assert answer(network.submit(counting(3))) == 3

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(PATIENCE)
    process.kill()
    gate.open()
    wait_for(lambda: run.paused_ns)
    assert process.exitcode == 0


@backends
def test_a_run_whose_memory_a_paused_one_holds_waits_for_it(new_host, backend):
    host = new_host(f"{backend}:memory=1MiB")
    network, other, small = add(host, COUNT), add(host, NEGATE), add(host, NEGATE)
    endless = begin(network, counting(FOR_EVER, 50_000))
    wait_for(lambda: host.devices[0].used_bytes >= 200_000)
    crowded = other.submit({"x": np.ones(250_000, np.float32)})
    wait_for(lambda: any(job.rivals for job in other.lane.jobs))
    assert answer(small.submit(ONE)) == -1
    with pytest.raises(FoxfireError, match="the run needs"):  # It would not fit alone either.
        answer(small.submit({"x": np.ones(300_000, np.float32)}))
    assert not crowded.done
    endless.cancel()
    assert (answer(crowded) == -1).all()


def test_a_run_that_is_crowded_out_twice_gets_the_device_to_itself(new_host):
    host = new_host("interpreter:memory=1MiB")
    holders, other = [add(host, COUNT) for _ in range(2)], add(host, NEGATE)

    def hold(network):
        before = host.devices[0].used_bytes
        run = begin(network, counting(FOR_EVER, 50_000))
        wait_for(lambda: host.devices[0].used_bytes >= before + 200_000)
        return run

    first = hold(holders[0])
    crowded = other.submit({"x": np.ones(250_000, np.float32)})
    wait_for(lambda: any(job.rivals for job in other.lane.jobs))
    second = hold(holders[1])
    first.cancel()
    wait_for(lambda: any(job.alone_on for job in other.lane.jobs))
    third = holders[0].submit(counting(FOR_EVER, 50_000))
    second.cancel()
    assert (answer(crowded) == -1).all()
    assert not 0 < third.started_ns < crowded.ended_ns


def test_runs_that_cross_devices_in_opposite_directions_share_both(new_host, short_turns):
    host, x = new_host("cpu:threads=1", "cpu:threads=1"), rows(2048, 128)
    first_half = ["product0", "relu0", "product1", "relu1"]
    networks = [
        add(host, layers(4, 128), plan={"partitions": [{"device": one, "nodes": first_half}, {"device": other}]})
        for one, other in (("cpu0", "cpu1"), ("cpu1", "cpu0"))
    ]
    expected = networks[0].run({"x": x})["y"].tobytes()
    for device in host.devices:
        begin(add(host, endless_loop(), plan={"partitions": [{"device": device.name}]}), ONE)
    runs = [network.submit({"x": x}) for network in networks * 3]
    assert all(answer(run).tobytes() == expected for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", ["cpu:threads=3", "cpu:threads=2,runs=2", "cpu:memory=6MiB", "interpreter:memory=6MiB"]
)
def test_a_mix_of_long_and_short_runs_loses_nothing(new_host, short_turns, device):
    host = new_host(device)
    networks = [add(host, layers(6, 128, seed)) for seed in range(3)]
    feeds = [{"x": rows(count, 128)} for count in (1, 300, 3000)]
    expected = [[network.run(feed)["y"].tobytes() for feed in feeds] for network in networks]
    resting, end = host.devices[0].used_bytes, time.monotonic() + 2

    def call(seed):
        choices, paused = random.Random(seed), 0
        while time.monotonic() < end or not paused:
            model, feed, is_cancelled = choices.randrange(3), choices.randrange(3), choices.random() < 0.2
            run = networks[model].submit(feeds[feed], priority=choices.randrange(2))
            if is_cancelled:
                run.wait(choices.random() / 200)
                run.cancel()
            with contextlib.suppress(FoxfireError):
                assert answer(run).tobytes() == expected[model][feed]
            assert run.error is None or (is_cancelled and run.error.status == Status.CANCELLED)
            paused += run.paused_ns

    with ThreadPoolExecutor(6) as callers:
        list(callers.map(call, range(6)))
    (manager,) = host.devices
    assert (manager.used_bytes, manager.busy, manager.paused) == (resting, set(), set())
