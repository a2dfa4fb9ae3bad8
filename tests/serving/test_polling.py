"""Requests that are answered by the thread that polls a port, and what happens when they are not quick after all."""

import contextlib
import gc
import http.client
import queue
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock, Mock

import grpc
import pytest
from grpc_health.v1 import health_pb2

from foxfire_server.door import listening, polling
from foxfire_server.door.access import Right
from foxfire_server.door.entrance import Door
from foxfire_server.door.grpc_port import GrpcPort, Unary
from foxfire_server.door.http.port import HttpPort
from foxfire_server.door.http.routes import Answer, Route, RouteSet
from foxfire_server.open_inference import calls
from foxfire_server.repository.executors.ensemble import EnsembleExecutor
from foxfire_server.repository.executors.network import NetworkExecutor
from foxfire_server.repository.executors.python.executor import PythonExecutor
from foxfire_server.repository.executors.sequences import SequenceExecutor
from foxfire_server.repository.served import ServedModel
from foxfire_server.settings import ServerSettings
from tests.serving.wire import Code, fails
from tests.support.server import PATIENCE_SECONDS, wait_until

SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"]  # Any descriptor will do.
BOTH_PORTS = pytest.mark.parametrize("protocol", ["grpc", "http"])


class Ports:
    """Both answer with `self.answer(message, visit)`."""

    seems_quick = True

    def __init__(self, stack):
        self.door = door = Door(ServerSettings(grpc_port=0))
        self.go_on, self.held = threading.Event(), queue.SimpleQueue()
        listener = listening.listen("127.0.0.1", 0, "--http-port")
        self.address = listener.getsockname()
        route = Route("POST", "/toy", Right.INFER, lambda ask: Answer([self.answer(ask.body, ask.visit)]))
        routes = [route._replace(is_quick=lambda _: self.seems_quick)]
        stack.callback(HttpPort(door, [RouteSet("/toy", routes)], listener, None).stop, 1)
        self.port = GrpcPort(door)
        method = Unary(Right.INFER, lambda *asked: self.answer(*asked), is_quick=lambda _: self.seems_quick)
        self.port.add(SERVICE, {"Toy": method})
        self.channel = stack.enter_context(grpc.insecure_channel(self.port.start()))
        self.call = self.channel.unary_unary(f"/{SERVICE.full_name}/Toy")
        stack.callback(lambda: self.port.stop(0)())
        stack.callback(self.go_on.set)

    def answer(self, message, visit):
        if message.startswith(b"aside"):
            polling.step_aside()
        if message.endswith(b"hold"):
            self.held.put(visit)
            self.go_on.wait()
        return b"%d" % threading.get_ident() if message == b"thread" else message

    def ask(self, protocol, message):
        if protocol == "grpc":
            return self.call(message, timeout=PATIENCE_SECONDS)
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("POST", "/toy", message)
            return connection.getresponse().read()

    def wait_until_idle(self):
        wait_until(lambda: not any(budget.used for budget in self.door.budgets), "the budgets to be given back")


@pytest.fixture
def ports():
    with contextlib.ExitStack() as stack:
        yield Ports(stack)


@pytest.fixture
def no_watch(monkeypatch):
    monkeypatch.setattr(polling, "WATCH_SECONDS", 2 * PATIENCE_SECONDS)


@BOTH_PORTS
@pytest.mark.usefixtures("no_watch")
def test_one_thread_answers_quick_requests_until_one_steps_aside(protocol, ports):
    with ThreadPoolExecutor(8) as pool:
        (first,) = set(pool.map(ports.ask, [protocol] * 40, [b"thread"] * 40))
        held = pool.submit(ports.ask, protocol, b"aside, hold")
        ports.held.get(timeout=PATIENCE_SECONDS)
        assert ports.ask(protocol, b"thread") != first
        ports.go_on.set()
        assert held.result() == b"aside, hold"


@BOTH_PORTS
@pytest.mark.usefixtures("no_watch")
@pytest.mark.parametrize(("seems_quick", "padding"), [(False, 0), (True, 1 << 17)], ids=["slow", "long"])
def test_other_requests_leave_the_port_its_thread(protocol, ports, seems_quick, padding):
    first, ports.seems_quick = ports.ask(protocol, b"thread"), seems_quick
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(ports.ask, protocol, bytes(padding) + b"hold")
        ports.held.get(timeout=PATIENCE_SECONDS)
        ports.seems_quick = True
        assert ports.ask(protocol, b"thread") == first
        ports.go_on.set()
        assert held.result() == bytes(padding) + b"hold"


@BOTH_PORTS
@pytest.mark.usefixtures("no_watch")
def test_an_inference_that_is_no_longer_quick_when_it_starts_steps_aside(protocol, ports, monkeypatch):
    """Of many that are admitted together, only the first should have to be found out by the watch."""
    host, repository, request = Mock(), Mock(), Mock()
    host.scheduler.has_work_older_than.return_value = True
    repository.acquire().executor.is_full = False
    inferences, answer = calls.OpenInferenceCalls(ports.door, host, repository, Mock()), ports.answer
    monkeypatch.setattr(calls, "Inference", lambda *_: answer(b"hold", None))
    ports.answer = lambda message, visit: inferences.start(request, visit, wait=True) if message == b"run" else message
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(ports.ask, protocol, b"run")
        ports.held.get(timeout=PATIENCE_SECONDS)
        try:
            assert ports.ask(protocol, b"quick") == b"quick"
        finally:
            ports.go_on.set()
        assert held.result() == b"hold"


@pytest.mark.parametrize("is_refused", [True, False])
def test_a_request_to_a_full_queue_takes_a_thread_only_if_it_gets_in(is_refused, monkeypatch):
    repository, inference, step_aside = Mock(), Mock(), Mock()
    repository.find.return_value = repository.acquire.return_value = Mock(is_quick=False, executor=Mock(is_full=True))
    inference.return_value.run.error = Exception() if is_refused else None
    monkeypatch.setattr(calls, "Inference", inference)
    monkeypatch.setattr(calls, "step_aside", step_aside)
    inferences = calls.OpenInferenceCalls(Mock(), Mock(), repository, Mock())
    assert inferences.is_quick("heavy", "")
    inferences.start(Mock(), Mock(), wait=True)
    assert inference.call_args.kwargs == {"wait": False}
    assert step_aside.called != is_refused


@pytest.mark.parametrize(
    ("kind", "is_quick"), [(NetworkExecutor, True), (EnsembleExecutor, False), (PythonExecutor, False)]
)
def test_a_model_that_is_computed_elsewhere_is_never_quick(kind, is_quick):
    """The port's thread would only wait for it, one request at a time, and the host cannot tell when it hangs."""
    alone = object.__new__(kind)
    alone.target = None
    for executor in (alone, SequenceExecutor(alone, MagicMock(max_batch_size=0), Mock())):
        model = ServedModel("model", "1", executor, Mock(), Mock(), Mock(max_delay=0))
        model.statistics.usual_compute_ns = 1
        assert model.is_quick == is_quick


@BOTH_PORTS
def test_requests_that_turn_out_long_do_not_hold_up_the_port(protocol, ports):
    with ThreadPoolExecutor(5) as pool:
        held = [pool.submit(ports.ask, protocol, b"%d hold" % number) for number in range(5)]
        for _ in held:
            ports.held.get(timeout=PATIENCE_SECONDS)
        assert ports.ask(protocol, b"quick") == b"quick"
        ports.go_on.set()
        assert [each.result() for each in held] == [b"%d hold" % number for number in range(5)]
    ports.wait_until_idle()


@BOTH_PORTS
def test_a_request_that_turns_out_long_learns_that_its_client_has_left(protocol, ports):
    if protocol == "grpc":
        leave = ports.call.future(b"hold").cancel
    else:
        connection = socket.create_connection(ports.address)
        connection.sendall(b"POST /toy HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4\r\n\r\nhold")
        leave = connection.close
    visit = ports.held.get(timeout=PATIENCE_SECONDS)
    leave()
    wait_until(lambda: visit.left)
    assert ports.door.budgets.requests.used == 1, "its place stays taken until its thread is free"
    ports.go_on.set()
    ports.wait_until_idle()


@BOTH_PORTS
def test_each_gets_its_own_answer_while_the_polling_changes_hands(protocol, ports, monkeypatch):
    monkeypatch.setattr(polling, "WATCH_SECONDS", 1e-5)
    messages = [b"%s %d" % (b"stay" if number % 3 else b"aside", number) for number in range(300)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ports.ask, [protocol] * len(messages), messages)) == messages
    ports.wait_until_idle()


@BOTH_PORTS
def test_without_a_spare_thread_a_request_is_refused(protocol, ports, monkeypatch):
    def start(thread, start=threading.Thread.start):
        if thread.name.startswith("foxfire"):
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start)
        if protocol == "grpc":
            with fails(Code.UNAVAILABLE, "no more threads"):
                ports.ask(protocol, b"quick")
        else:
            assert b"no more threads" in ports.ask(protocol, b"quick")
    ports.wait_until_idle()
    assert ports.ask(protocol, b"quick") == b"quick"


def test_a_call_is_freed_without_the_garbage_collector(ports):
    visits = []
    ports.answer = lambda message, visit: visits.append(weakref.ref(visit)) or message
    gc.disable()
    try:
        assert ports.ask("grpc", b"") == b""
        wait_until(lambda: visits[0]() is None, "the visit to be freed")
    finally:
        gc.enable()


def test_a_call_without_a_method_or_a_message_is_refused(ports):
    with fails(Code.UNIMPLEMENTED):
        ports.channel.unary_unary(f"/{SERVICE.full_name}/Absent")(b"")
    with fails(Code.INVALID_ARGUMENT, "the call has no message"):
        ports.channel.stream_unary(f"/{SERVICE.full_name}/Toy")(iter([]))
    ports.wait_until_idle()


def test_a_client_that_leaves_before_its_message_is_counted_as_cancelled(ports):
    call = ports.channel.stream_unary(f"/{SERVICE.full_name}/Toy").future(iter(ports.go_on.wait, True))
    wait_until(lambda: ports.door.budgets.requests.used == 1)
    call.cancel()
    ports.wait_until_idle()
    assert b'foxfire_errors_total{status="CANCELLED"} 1' in ports.door.metrics.render()


@pytest.mark.parametrize("ends_in_time", [True, False])
def test_stopping_gives_calls_their_grace(ports, ends_in_time):
    call = ports.call.future(b"hold")
    ports.held.get(timeout=PATIENCE_SECONDS)
    wait_for_end = ports.port.stop(PATIENCE_SECONDS if ends_in_time else 0.05)
    if ends_in_time:
        ports.go_on.set()
    wait_for_end()
    assert call.code() == Code.OK if ends_in_time else call.code() in (Code.UNAVAILABLE, Code.CANCELLED)
