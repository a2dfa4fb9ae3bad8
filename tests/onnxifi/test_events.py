"""Events, fences, and the order of runs and releases."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from foxfire import FoxfireError, Status
from foxfire.onnxifi import Descriptor, EventState
from tests.support.graphs import refused
from tests.support.onnxifi import ENDLESS, counting_loop, doubling, lookup
from tests.support.server import wait_until

X = np.float32([1, 2])


def test_an_event_fires_once_and_wakes_every_waiter(api):
    event = api.init_event("")
    assert api.get_event_state(event) == EventState.NONSIGNALLED == 0x16BD
    assert api.wait_event_for(event, 5) is None
    with ThreadPoolExecutor(3) as pool:
        waits = [pool.submit(api.wait_event, event) for _ in range(3)]
        assert not wait(waits, 0.05).done
        api.signal_event(event)
    assert [each.result().status for each in waits] == [Status.SUCCESS] * 3
    assert api.get_event_state(event) == EventState.SIGNALLED == 0x3395
    with refused(Status.INVALID_STATE):
        api.signal_event(event)
    api.release_event(event)
    for call in (api.signal_event, api.get_event_state, api.wait_event, api.cancel_event, api.release_event):
        with refused(Status.INVALID_EVENT):
            call(event)


def test_handles_are_random_and_of_one_kind(api, load):
    events = [api.init_event("") for _ in range(64)]
    bits = np.array([[int(each.partition("-")[2], 16) >> shift & 1 for shift in range(128)] for each in events])
    assert bits.any(0).all()
    assert not bits.all(0).any()
    with refused(Status.INVALID_GRAPH):
        api.release_graph(events[0])
    with refused(Status.INVALID_EVENT):
        api.signal_event(load(doubling()))
    for event in events:
        api.release_event(event)


def test_t14_run_graph_starts_when_its_fence_fires(api, load):
    graph, fence = load(doubling()), api.init_event("")
    with refused(Status.UNIDENTIFIED_NAME, "SetGraphIO"):
        api.run_graph(graph)
    api.set_graph_io(graph, {"x": X})
    fenced = api.run_graph(graph, fence)
    chained = api.run_graph(graph, fenced)
    api.set_graph_io(graph, {"x": X * 10})
    assert_array_equal(api.wait_event(api.run_graph(graph)).outputs["y"], [20, 40])
    assert api.wait_event_for(fenced, 20) is None
    with refused(Status.INVALID_STATE, "belongs to a run"):
        api.signal_event(fenced)
    api.signal_event(fence)
    for event in (chained, fenced):
        assert_array_equal(api.wait_event(event).outputs["y"], [2, 4], "a run keeps the binding that it began with")
    assert api.get_current_batch_size(graph) == 2


def test_a_failed_set_graph_io_wipes_the_binding(api, load):
    graph = load(doubling())
    api.set_graph_io(graph, {"x": X})
    with refused(Status.INVALID_NAME):
        api.set_graph_io(graph, {"z": X})
    with refused(Status.UNIDENTIFIED_NAME):
        api.run_graph(graph)


@pytest.mark.parametrize("api", ["local"], indirect=True)
def test_bound_buffers_are_read_when_the_fence_fires(api, load):
    graph, fence, source, result = load(doubling()), api.init_event(""), X.copy(), np.zeros(2, np.float32)
    api.set_graph_io(graph, [source], [Descriptor(value=result)])
    event = api.run_graph(graph, fence)
    source[:] = 5, 6
    api.signal_event(fence)
    api.wait_event(event)
    assert_array_equal(result, [10, 12])


@pytest.mark.parametrize("end", ["cancel_event", "release_event"])
def test_t11_runs_behind_a_fence_that_can_never_fire_do_fire(api, load, end):
    graph, fence = load(doubling()), api.init_event("")
    api.set_graph_io(graph, [X])
    event = api.run_graph(graph, api.run_graph(graph, fence))
    getattr(api, end)(fence)
    with refused(Status.CANCELLED, "input fence"):
        api.wait_event(event)


@pytest.mark.parametrize("api", ["local"], indirect=True)
def test_a_failure_passes_down_a_long_chain_of_fences(api, load):
    graph = load(doubling())
    api.set_graph_io(graph, [X])
    events = [api.init_event("")]
    for _ in range(2000):
        events.append(api.run_graph(graph, events[-1]))
    api.cancel_event(events[0])
    assert api.wait_event_for(events[-1], 0).status == Status.CANCELLED
    for event in events:
        api.release_event(event)


def test_t10_a_failed_run_fires_with_its_precise_status(api, load):
    graph = load(lookup())
    event = api.set_io_and_run(graph, [np.int64([3])])
    result = api.wait_event_for(event, 0)
    assert (result.status, result.outputs) == (Status.INVALID_VALUE, {})
    with refused(Status.INVALID_VALUE, "'pick'"):
        api.wait_event(event)
    assert load.run(graph, [np.int64([2])]).outputs["y"] == [30]


def test_t11_release_graph_waits_for_its_runs(api, load):
    graph, fence = load(doubling()), api.init_event("")
    api.set_graph_io(graph, [X])
    event = api.run_graph(graph, fence)

    def handle_is_gone():
        try:
            api.get_graph_report(graph)
        except FoxfireError as error:
            return error.status == Status.INVALID_GRAPH

    with ThreadPoolExecutor(1) as pool:
        release = pool.submit(api.release_graph, graph)
        wait_until(handle_is_gone)
        waited = not wait([release], 0.05).done
        api.signal_event(fence)
    release.result()
    assert waited
    assert_array_equal(api.wait_event(event).outputs["y"], [2, 4])


def test_t11_a_run_outlives_its_released_event(api, load):
    graph, fence = load(doubling()), api.init_event("")
    api.set_graph_io(graph, [X])
    first = api.run_graph(graph, fence)
    second = api.run_graph(graph, first)
    api.release_event(first)
    api.signal_event(fence)
    assert_array_equal(api.wait_event(second).outputs["y"], [2, 4])


def test_t9_inputs_are_owned_before_the_call_returns(api, load):
    blocker, graph, x = api.set_io_and_run(load(counting_loop()), ENDLESS, priority=-1), load(doubling()), X.copy()
    event = api.set_io_and_run(graph, [x])
    x[:] = 0
    api.cancel_event(blocker)
    assert_array_equal(api.wait_event(event).outputs["y"], [2, 4])


def test_cancellation_and_deadlines_stop_a_run(api, load):
    graph = load(counting_loop())
    with refused(Status.DEADLINE_EXCEEDED, "0.05 s"):
        load.run(graph, ENDLESS, timeout=0.05)
    event = api.set_io_and_run(graph, ENDLESS)
    assert api.wait_event_for(event, 20) is None
    api.cancel_event(event)
    assert api.wait_event_for(event, 0).status == Status.CANCELLED
    assert load.run(graph, {"steps": np.int64(3)}).outputs["count"] == 3


def test_a_lower_priority_number_goes_first(api, load):
    graph = load(counting_loop())
    blocker = api.set_io_and_run(graph, ENDLESS, priority=-1)
    later = api.set_io_and_run(graph, ENDLESS, priority=1)
    urgent = api.set_io_and_run(graph, {"steps": np.int64(2)}, priority=-1)
    api.cancel_event(blocker)
    try:
        assert api.wait_event_for(urgent, 30_000).outputs["count"] == 2
    finally:
        api.cancel_event(later)


@pytest.mark.parametrize("api", ["local"], indirect=True)
def test_t10_a_full_queue_refuses_at_once_and_may_be_tried_again(api, load):
    blocker, graph, queued = api.set_io_and_run(load(counting_loop()), ENDLESS, priority=-1), load(doubling()), []
    try:
        with refused(Status.NO_DEVICE_RESOURCES, "max_queue is 256"):
            while len(queued) <= 256:
                queued.append(api.set_io_and_run(graph, [X]))
    finally:
        api.cancel_event(blocker)
    assert [api.wait_event(each).outputs["y"].tolist() for each in queued] == [[2, 4]] * 256
    assert_array_equal(load.run(graph, [X]).outputs["y"], [2, 4])
