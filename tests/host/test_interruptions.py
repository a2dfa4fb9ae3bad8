"""Threads that cannot start, Ctrl-C and forks leave the host able to serve."""

import itertools
import multiprocessing
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import foxfire.host
from foxfire import FoxfireError, Status, onnxifi
from foxfire.forking import fork_safe_lock
from foxfire.graph.loader import load
from tests.support.host import PATIENCE, endless_loop, layers, model_of, rows, wait_for

NEGATE_TWICE = model_of("g (float[N] x) => (float[N] y) { [first] h = Neg(x) [second] y = Neg(h) }")
ONE = {"x": np.float32([1])}
forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def refuse_threads(patch, name, error):
    start = threading.Thread.start

    def start_unless_refused(thread):
        if thread.name == name:
            raise error
        start(thread)

    patch.setattr(threading.Thread, "start", start_unless_refused)


@pytest.mark.parametrize("error", [RuntimeError, MemoryError])
@pytest.mark.parametrize("name", ["foxfire-run", "foxfire-deadlines"])
def test_a_thread_that_cannot_start_gives_a_refusal_to_retry(new_host, monkeypatch, name, error):
    host = new_host()
    network, endless = (host.add(load(model), name="m") for model in (NEGATE_TWICE, endless_loop()))
    with monkeypatch.context() as patch, pytest.raises(FoxfireError, match="thread") as caught:
        refuse_threads(patch, name, error)
        network.submit(ONE).result()
    assert caught.value.status == Status.NO_DEVICE_RESOURCES
    assert network.submit(ONE).result()["y"] == [1]
    with pytest.raises(FoxfireError, match="timeout"):
        endless.run(ONE, timeout=0.01)


def test_a_network_is_released_behind_its_runs_without_a_thread(gate, new_host):
    host, released = new_host(), threading.Event()
    network = gate.add_to(host)
    runs = [gate.occupy(network), network.submit(ONE)]
    network.release_then(released.set)
    assert host.networks and not released.is_set()
    gate.open()
    assert released.wait(PATIENCE)
    assert ([run.outputs["y"] for run in runs], host.networks) == ([0, 1], [])


@pytest.fixture
def press_ctrl_c():
    """Interrupts this thread soon after a condition holds."""
    before, main = signal.signal(signal.SIGINT, signal.default_int_handler), threading.get_ident()

    def press(condition):
        wait_for(condition)
        signal.pthread_kill(main, signal.SIGINT)

    yield lambda condition: threading.Timer(0.05, press, [condition]).start()
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_takes_a_queued_run_from_the_queue(gate, new_host, press_ctrl_c):
    network = gate.add_to(new_host())
    gate.occupy(network)
    run = network.prepare(ONE)
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c(lambda: network.queue_depth)
        network.execute(run)
    assert (run.done, run.error.status, network.queue_depth) == (True, Status.CANCELLED, 0)


def test_ctrl_c_stops_a_run_on_another_thread(new_host, press_ctrl_c):
    run = new_host().add(load(endless_loop()), name="m").submit(ONE)
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c(lambda: run.started_ns)
        run.result()
    assert run.wait(PATIENCE) and run.error.status == Status.CANCELLED


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_ctrl_c_stops_a_paused_run(gate, new_host, press_ctrl_c, backend):
    host = new_host(backend)
    endless, gated, (device,) = host.add(load(endless_loop()), name="m"), gate.add_to(host), host.devices
    run = endless.prepare(ONE)

    def pause_it():
        wait_for(lambda: run.started_ns)
        gate.occupy(gated)
        return True

    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c(pause_it)
        endless.execute(run)
    assert (run.error.status, device.paused, len(device.busy)) == (Status.CANCELLED, set(), 1)


def test_ctrl_c_stops_the_run_of_an_event(press_ctrl_c):
    graph = onnxifi.init_graph("", endless_loop().SerializeToString())
    event = onnxifi.set_io_and_run(graph, ONE)
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c(lambda: True)
        onnxifi.wait_event(event)
    assert onnxifi.wait_event_for(event, 1000 * PATIENCE).status == Status.CANCELLED
    onnxifi.release_event(event)
    onnxifi.release_graph(graph)


def is_interrupted(call, point):
    """Raise at the `point`th place in the host's code where Python would look for a signal, if there are so many."""
    places = itertools.count()

    def interrupt(frame, event, _):
        in_host = frame.f_code.co_filename.startswith(foxfire.host.__path__[0])
        if in_host and event in ("call", "c_return") and next(places) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("devices", [["interpreter"], ["interpreter", "interpreter"]], ids=["whole", "cut"])
def test_ctrl_c_anywhere_in_the_host_loses_no_slot_and_no_memory(new_host, devices):
    host = new_host(*devices, max_queue=0)
    network = host.add(load(NEGATE_TWICE), name="m", plan="balanced")
    assert len(network.report.partitions) == len(devices)
    network.run(ONE)
    point = 0
    while is_interrupted(lambda: network.run(ONE), point):
        assert [(each.free_slots, each.used_bytes) for each in host.devices] == [(1, 0)] * len(devices), point
        assert not network.lane.unfinished, point
        assert network.run(ONE)["y"] == [1]
        point += 1
    assert point > 50


def in_a_child(function):
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    process.join(PATIENCE)
    process.kill()
    return process.exitcode


@forks
def test_a_child_forked_during_a_load_has_the_hosts_locks_and_memory(new_host):
    host, lock = new_host("interpreter:memory=24KiB"), fork_safe_lock()
    loading, forked = threading.Event(), threading.Event()

    def dawdle(network, function):
        if network.name == "slow":
            with host.scheduler.lock, host.devices[0]._lock, lock:
                loading.set()
                forked.wait(PATIENCE)

    def child():
        with lock:
            assert host.add(load(layers(1, 64)), name="m").run({"x": rows(1, 64)})["y"].shape == (1, 64)

    host.load_observers.append(dawdle)
    loader = threading.Thread(target=host.add, args=[load(layers(1, 64))], kwargs={"name": "slow"})
    loader.start()
    assert loading.wait(PATIENCE)
    status = in_a_child(child)
    forked.set()
    loader.join(PATIENCE)
    assert (status, len(host.networks)) == (0, 1)


def test_a_fork_waits_for_an_import_that_was_put_off(tmp_path):
    (tmp_path / "slow.py").write_text("import __main__, time\n__main__.importing.set()\ntime.sleep(0.2)\nwhole = True")
    program = """import os, signal, threading
from foxfire.forking import import_module
importing = threading.Event()
threading.Thread(target=import_module, args=["slow"]).start()
importing.wait()
if not os.fork():
    signal.alarm(10)
    os._exit(0 if import_module("slow").whole else 1)
assert os.wait()[1] == 0"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
