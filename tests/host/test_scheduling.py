import threading
import weakref

import numpy as np
import pytest

from foxfire import FoxfireError, Status, Trace, TraceLevel
from foxfire.graph.loader import load
from foxfire.host.running.lane import PATIENCE as TURNS
from foxfire.limits import LIMITS
from tests.support.host import PATIENCE, endless_loop, model_of, wait_for

TWO_GATES = {"partitions": [{"device": "a", "nodes": "first"}, {"device": "b", "nodes": "second"}]}


def feed(value):
    return {"x": np.float32([value])}


def finish(runs):
    for run in runs:
        assert run.wait(PATIENCE)
    return [run.error and run.error.status for run in runs]


def test_an_idle_device_computes_on_the_callers_thread(gate, new_host):
    gate.open()
    assert gate.add_to(new_host()).run(feed(3))["y"] == [3]
    assert gate.threads == [threading.current_thread()]


def test_lower_priority_numbers_go_first_and_ties_in_order(gate, new_host):
    network = gate.add_to(new_host())
    gate.occupy(network)
    runs = [network.submit(feed(value), priority=priority) for value, priority in [(1, 5), (2, 0), (3, 5), (4, -1)]]
    gate.open()
    finish(runs)
    assert gate.seen == [0, 4, 2, 1, 3]


@pytest.mark.parametrize(("priority", "latest"), [(0, 2), (9, TURNS + 2)], ids=["equal priority", "low priority"])
def test_a_backlog_starves_no_other_model(gate, new_host, priority, latest):
    host = new_host()
    busy, quiet = gate.add_to(host), gate.add_to(host)
    gate.occupy(busy)
    runs = [*(busy.submit(feed(1)) for _ in range(3 * TURNS)), quiet.submit(feed(2), priority=priority)]
    gate.open()
    finish(runs)
    assert latest - 1 <= gate.seen.index(2) <= latest


def test_many_busy_models_neither_starve_a_meek_one_nor_hold_up_an_urgent_one(gate, new_host):
    host = new_host()
    busy = [gate.add_to(host) for _ in range(TURNS + 4)]
    meek, urgent = gate.add_to(host), gate.add_to(host)
    gate.occupy(busy[0])
    runs = [*(network.submit(feed(1)) for network in busy * 4), meek.submit(feed(2), priority=9)]
    runs[2 * TURNS].add_done_callback(lambda _: runs.append(urgent.submit(feed(3), priority=-1)))
    gate.open()
    wait_for(lambda: len(gate.seen) == 4 * len(busy) + 3)
    assert gate.seen.index(2) == TURNS + 1
    assert sum(runs[-1].queued_ns < run.started_ns < runs[-1].started_ns for run in runs) == 0


def test_a_failed_run_keeps_none_of_what_it_computed(operator, new_host):
    made = []

    def fail(x):
        made.append(weakref.ref(x))
        raise FoxfireError(Status.INVALID_VALUE, "no")

    operator("Fail", fail)
    model = model_of("g (float[1] x) => (float[1] y) { h = Neg(x) y = test.Fail(h) }")
    run = new_host().add(load(model), name="m").submit(feed(1))
    assert finish([run]) == [Status.INVALID_VALUE]
    assert made[0]() is None


def test_a_full_queue_refuses_at_once_and_only_its_own_model(gate, new_host):
    host = new_host(max_queue=2, max_host_queue=2)
    busy, quiet = gate.add_to(host), gate.add_to(host)
    runs = [gate.occupy(busy), busy.submit(feed(1)), busy.submit(feed(2)), quiet.submit(feed(3))]
    for network, limit in ((busy, "max_queue is 2"), (quiet, "max_host_queue is 2")):
        with pytest.raises(FoxfireError, match=limit) as caught:
            network.run(feed(9))
        assert caught.value.status == Status.NO_DEVICE_RESOURCES
    assert (busy.queue_depth, host.queue_depth) == (2, 3)
    gate.open()
    assert finish(runs) == [None] * 4
    assert 9 not in gate.seen


def test_t16_a_queue_of_zero_still_admits_to_an_idle_device(gate, new_host):
    network = gate.add_to(new_host(max_queue=0))
    run = gate.occupy(network)
    with pytest.raises(FoxfireError, match="max_queue is 0"):
        network.submit(feed(1))
    gate.open()
    assert finish([run]) == [None]


def test_t16_loading_a_narrow_model_does_not_narrow_the_host(gate, new_host):
    host = new_host("interpreter:runs=3")
    gate.add_to(host, max_queue=0)
    network = gate.add_to(host)
    for _ in range(3):
        gate.occupy(network)
    assert not network.submit(feed(1)).started_ns


def test_t16_racing_callers_never_overfill_the_queue(gate, new_host):
    network = gate.add_to(new_host(max_queue=5))
    gate.occupy(network)
    start, admitted = threading.Barrier(16), []

    def call():
        start.wait(PATIENCE)
        for _ in range(10):
            try:
                admitted.append(network.submit(feed(1)))
            except FoxfireError:
                continue

    threads = [threading.Thread(target=call) for _ in range(16)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert len(admitted) == 5


@pytest.mark.parametrize("kind", ["timeout", "queue_timeout"])
def test_a_timeout_behind_a_long_run_fails_on_time_and_never_runs(gate, new_host, kind):
    network = gate.add_to(new_host())
    long = gate.occupy(network)
    late = network.submit(feed(1), **{kind: 0.1})
    assert finish([late]) == [Status.DEADLINE_EXCEEDED]
    assert not long.done
    assert late.ended_ns - late.created_ns >= 1e8
    gate.open()
    network.run(feed(2))
    assert gate.seen == [0, 2]


def test_a_queue_timeout_does_not_stop_a_run_that_has_started(gate, new_host):
    network = gate.add_to(new_host("interpreter:runs=2"))
    first = gate.occupy(network)
    started = network.submit(feed(1), queue_timeout=0.2)
    assert finish([network.submit(feed(2), queue_timeout=0.25)]) == [Status.DEADLINE_EXCEEDED]
    gate.open()
    assert finish([first, started]) == [None, None]


def test_a_run_that_has_waited_too_long_yields_to_its_own_priority_only(gate, new_host):
    network = gate.add_to(new_host())
    gate.occupy(network)
    runs = [network.submit(feed(1), yield_after=0.01), network.submit(feed(2), priority=1), network.submit(feed(3))]
    wait_for(lambda: runs[0].has_yielded)
    gate.open()
    assert finish(runs) == [None] * 3
    assert gate.seen == [0, 3, 1, 2]


def test_a_priority_can_have_a_queue_size_of_its_own(gate, new_host):
    network = gate.add_to(new_host())
    gate.occupy(network)
    runs = [network.submit(feed(1), priority=priority, max_peers=1) for priority in (0, 1)]
    with pytest.raises(FoxfireError, match="for its priority is 1") as caught:
        network.submit(feed(2), max_peers=1)
    assert caught.value.status == Status.NO_DEVICE_RESOURCES
    gate.open()
    assert finish(runs) == [None] * 2


def test_a_deadline_that_has_passed_never_runs(gate, new_host):
    with pytest.raises(FoxfireError, match="queued"):
        gate.add_to(new_host()).run(feed(1), timeout=0)
    assert not gate.seen


def test_cancelling_a_queued_run_calls_back_once_and_frees_its_place(gate, new_host):
    network = gate.add_to(new_host(max_queue=1))
    gate.occupy(network)
    run, calls = network.submit(feed(1)), []
    run.add_done_callback(calls.append)
    run.cancel()
    run.cancel()
    assert (calls, run.error.status) == ([run], Status.CANCELLED)
    following = network.submit(feed(2))
    gate.open()
    finish([following])
    assert gate.seen == [0, 2]


def test_cancelling_stops_a_run_in_progress_and_frees_its_device(backend, new_host):
    host = new_host(backend)
    run = host.add(load(endless_loop()), name="endless").submit(feed(1))
    after = host.add(load(model_of("g (float[1] x) => (float[1] y) { y = Neg(x) }")), name="m").submit(feed(1))
    assert not run.wait(0.05)
    run.cancel()
    assert finish([run, after]) == [Status.CANCELLED, None]


def test_the_limit_on_run_time_ends_an_endless_loop(backend, new_host, monkeypatch):
    monkeypatch.setattr(LIMITS, "max_run_seconds", 0.05)
    with pytest.raises(FoxfireError, match="max_run_seconds") as caught:
        new_host(backend).add(load(endless_loop()), name="endless").run(feed(1))
    assert caught.value.status == Status.DEADLINE_EXCEEDED


def test_release_waits_for_the_runs_in_flight(gate, new_host):
    host = new_host()
    network = gate.add_to(host)
    runs = [gate.occupy(network), network.submit(feed(1))]
    releasing = threading.Thread(target=network.release)
    releasing.start()
    wait_for(lambda: network.lane.closed)
    with pytest.raises(FoxfireError, match="released"):
        network.submit(feed(2))
    assert releasing.is_alive()
    gate.open()
    releasing.join(PATIENCE)
    assert [run.outputs["y"] for run in runs] == [0, 1]
    assert not host.networks


def test_a_callback_may_release_its_own_network(gate, new_host):
    host = new_host()
    network = gate.add_to(host)
    gate.occupy(network).add_done_callback(lambda _: network.release())
    network.submit(feed(1))
    gate.open()
    wait_for(lambda: not host.networks)


@pytest.mark.parametrize("fault", [ZeroDivisionError, RuntimeError, MemoryError, KeyboardInterrupt])
def test_any_failure_frees_the_device(operator, new_host, fault):
    def fragile(x):
        if x[0]:
            raise fault
        return x

    operator("Fragile", fragile)
    model = model_of("g (float[1] x) => (float[1] y) { y = test.Fragile(x) }")
    network = new_host(max_queue=0).add(load(model), name="m")
    with pytest.raises((FoxfireError, KeyboardInterrupt)):
        network.run(feed(1))
    assert network.run(feed(0))["y"] == [0]


def test_observers_see_each_run_before_its_waiter_and_cannot_break_it(gate, new_host):
    host, seen = new_host(), []
    host.add_observer(lambda run: 1 / 0)
    host.add_observer(lambda run: seen.append((run.done, run.outputs["y"][0])))
    gate.open()
    assert gate.add_to(host).submit(feed(4)).result()["y"] == [4]
    assert seen == [(False, 4)]


def test_independent_partitions_run_side_by_side(gate, new_host):
    model = model_of("""g (float[1] x) => (float[1] y, float[1] z) {
        [first] y = test.Gate(x)
        [second] z = test.Gate(x)
    }""")
    network = new_host("interpreter:name=a", "interpreter:name=b").add(load(model), name="m", plan=TWO_GATES)
    run = network.submit(feed(1))
    wait_for(lambda: gate.seen == [1, 1])
    gate.open()
    assert run.result() == {"y": [1], "z": [1]}
    network.run(feed(2), ["z"])
    assert gate.seen == [1, 1, 2], "the partition that no requested output needs is skipped"


def test_successive_requests_pipeline_and_do_not_pile_up_between_stages(gate, operator, new_host):
    passed = []
    operator("Note", lambda x: passed.append(x[0]) or x)
    model = model_of("g (float[1] x) => (float[1] y) { [first] h = test.Note(x) [second] y = test.Gate(h) }")
    network = new_host("interpreter:name=a", "interpreter:name=b").add(load(model), name="m", plan=TWO_GATES)
    runs = [network.submit(feed(value)) for value in range(10)]
    wait_for(lambda: passed == [0, 1, 2] and gate.seen == [0])
    assert network.queue_depth == 7
    runs[1].cancel()
    gate.open()
    assert finish(runs) == [None, Status.CANCELLED] + [None] * 8
    assert gate.seen == [0, *range(2, 10)]


def test_replicas_share_the_load(gate, new_host):
    network = gate.add_to(new_host("interpreter", "interpreter"), plan="replicated")
    assert network.report.partitions[0].devices == ("interpreter0", "interpreter1")
    gate.occupy(network)
    gate.occupy(network)


def spans(trace):
    return {span.name: span for span in trace.spans}


LOOKUP = model_of("g (float[3] x, int64[1] i) => (float[1] y) { [first] h = Neg(x) [second] y = Gather(h, i) }")


@pytest.mark.parametrize(("index", "status"), [(0, Status.SUCCESS), (7, Status.INVALID_VALUE)])
def test_a_trace_covers_every_phase_even_of_a_failed_run(new_host, index, status):
    network = new_host("interpreter:name=a", "interpreter:name=b").add(load(LOOKUP), name="m", plan=TWO_GATES)
    run = network.submit({"x": [1, 2, 3], "i": [index]}, trace=Trace())
    finish([run])
    found = spans(run.trace)
    phases = [found[name] for name in ("bind", "queue", "partition 0", "first", "transfer", "partition 1")]
    assert [span.start_ns for span in phases] == sorted(span.start_ns for span in phases)
    assert found["run"].start_ns + found["run"].duration_ns >= phases[-1].start_ns + phases[-1].duration_ns
    assert found["run"].args["status"] == status.name
    assert (found["transfer"].level, found["transfer"].args["bytes"]) == (TraceLevel.COPY, str(3 * 4 + 8))
    assert found["partition 1"].args["device"] == "b"


def test_a_trace_keeps_only_its_levels_and_tells_of_a_failed_binding(new_host):
    network, trace = new_host().add(load(LOOKUP), name="m"), Trace(TraceLevel.REQUEST)
    network.run({"x": [1, 2, 3], "i": [0]}, trace=trace)
    assert list(spans(trace)) == ["run"]
    with pytest.raises(FoxfireError):
        network.run({}, trace=(trace := Trace()))
    assert spans(trace)["bind"].args["status"] == "UNIDENTIFIED_NAME"
