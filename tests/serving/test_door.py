"""The two ports by themselves, with a protocol that exists only here."""

import contextlib
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2

from foxfire import FoxfireError, Status
from foxfire_server.door import listening
from foxfire_server.door.access import Right
from foxfire_server.door.entrance import Door
from foxfire_server.door.grpc_port import GrpcPort, Unary
from foxfire_server.door.http.port import HttpPort
from foxfire_server.door.http.routes import Answer, Route, RouteSet, StreamedAnswer, json_answer
from foxfire_server.settings import ServerSettings
from foxfire_server.status.measures import Measures
from foxfire_server.status.routes import StatusRoutes
from tests.serving.wire import Code, fails
from tests.support.server import PATIENCE_SECONDS, wait_until

MIB = 1 << 20
SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"]  # Any descriptor will do.
EVENTS = {"Content-Type": "text/event-stream"}


class Ports:
    """`GET /toy/zeros/N` and the gRPC method Zeros give N bytes. `GET /toy/stream` streams `self.pieces(visit)`."""

    def __init__(self, stack, **options):
        self.door = door = Door(ServerSettings(grpc_port=0, **options))
        self.pieces = self.describe_error = None
        self.go_on = threading.Event()
        self.go_on.set()
        routes = [
            Route("GET", "/toy/live", Right.NONE, lambda _: json_answer(True)),
            Route("GET", "/toy/zeros/{size}", Right.INFER, lambda ask: Answer([self.zeros(ask.path["size"])])),
            Route("GET", "/toy/stream", Right.INFER, self.stream),
        ]
        stack.enter_context(door.stalls)
        listener = listening.listen("127.0.0.1", 0, "--http-port")
        self.address = listener.getsockname()
        toy = RouteSet("/toy", routes, lambda error, code: {"toy": error.message, "code": code})
        status = StatusRoutes(door, None, Measures(door, None), None).routes
        stack.callback(HttpPort(door, [toy, status], listener, None).stop, 1)
        port = GrpcPort(door)
        methods = {"Zeros": Unary(Right.INFER, lambda size, _: self.zeros(size)), "Live": Unary(Right.NONE, live)}
        port.add(SERVICE, methods)
        self.channel = stack.enter_context(grpc.insecure_channel(port.start(), [("grpc.http2.bdp_probe", 0)]))
        stack.callback(lambda: port.stop(0)())
        stack.callback(self.go_on.set)
        self._stack = stack

    def zeros(self, size):
        self.go_on.wait()
        return bytes(int(size))

    def stream(self, ask):
        return StreamedAnswer(self.pieces(ask.visit), EVENTS, self.describe_error)

    def get(self, path, method="GET"):
        """The response, of which only the head has been read. Closing it closes its connection."""
        connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE_SECONDS)
        connection.request(method, path, headers={"Connection": "close"})
        return self._stack.enter_context(connection.getresponse())

    def call(self, method, message=b""):
        return self.channel.unary_unary(f"/{SERVICE.full_name}/{method}")(message, timeout=PATIENCE_SECONDS)

    def call_without_reading(self, method, messages):
        """Asked for as a stream, an answer is not received until it is iterated."""
        return self.channel.stream_stream(f"/{SERVICE.full_name}/{method}")(messages)

    def wait_until_idle(self):
        wait_until(lambda: not any(budget.used for budget in self.door.budgets), "the budgets to be given back")


def live(message, visit):
    return b"live"


@pytest.fixture
def open_ports():
    with contextlib.ExitStack() as stack:
        yield lambda **options: Ports(stack, **options)


def test_errors_take_the_form_of_the_protocol_that_owns_the_path(open_ports):
    ports = open_ports()
    assert json.load(ports.get("/toy/absent"))["code"] == 404
    assert json.load(ports.get("/toy/live", "POST")) == {"toy": "this route takes GET", "code": 405}
    assert json.load(ports.get("/toy/zeros/many"))["code"] == 500
    assert json.load(ports.get("/toys"))["status"] == "INVALID_NAME"


def test_each_piece_of_a_stream_arrives_before_the_next_is_made(open_ports):
    ports, seen = open_ports(max_streams=1), threading.Semaphore(0)

    def pieces(visit):
        for word in (b"one\n", b"two\n"):
            yield word
            seen.acquire()

    ports.pieces = pieces
    response = ports.get("/toy/stream")
    assert response.headers["Content-Type"] == "text/event-stream"
    assert "max_streams is 1" in json.load(ports.get("/toy/stream"))["toy"]
    for word in (b"one\n", b"two\n"):
        assert response.readline() == word
        seen.release()
    assert response.read() == b""
    ports.wait_until_idle()


def test_a_stream_waits_for_its_reader_and_is_closed_if_it_stalls(open_ports):
    ports, progress = open_ports(max_stall_seconds=1), SimpleNamespace(pieces=0, closed=False)

    def pieces(visit):
        try:
            for progress.pieces in range(1000):
                yield bytes(MIB)
        finally:
            progress.closed = True

    ports.pieces = pieces
    ports.get("/toy/stream")
    wait_until(lambda: progress.closed)
    assert progress.pieces < 32 and ports.door.stalls.count == 1
    ports.wait_until_idle()


def test_a_client_that_leaves_a_stream_cancels_its_work(open_ports):
    ports, cancelled, made = open_ports(), threading.Event(), []

    def pieces(visit):
        visit.on_leave(cancelled.set)
        for index in range(3):
            made.append(index)
            yield b"piece"
            cancelled.wait()

    ports.pieces = pieces
    ports.get("/toy/stream").close()
    ports.wait_until_idle()
    assert made == [0, 1]
    assert b'foxfire_errors_total{status="CANCELLED"} 1' in ports.get("/metrics").read()


def test_a_stream_that_fails_never_looks_whole(open_ports):
    def failing_after(*words):
        def pieces(visit):
            yield from words
            raise FoxfireError(Status.INVALID_VALUE, "no more")

        return pieces

    ports = open_ports()
    ports.pieces = failing_after()
    assert json.load(ports.get("/toy/stream")) == {"toy": "no more", "code": 400}
    ports.pieces = failing_after(b"one ")
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        ports.get("/toy/stream").read()
    ports.describe_error = lambda error: error.message.encode()
    assert ports.get("/toy/stream").read() == b"one no more"


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_an_unread_answer_stays_in_the_budgets(open_ports, protocol):
    ports, size = open_ports(max_answer_bytes=16 * MIB), 24 * MIB  # Alone, it may be larger than the budget.
    if protocol == "http":
        give_up = ports.get(f"/toy/zeros/{size}").close
    else:
        give_up = ports.call_without_reading("Zeros", iter([b"%d" % size])).cancel
    wait_until(lambda: ports.door.budgets.answer_bytes.used == size)
    assert "max_answer_bytes" in json.load(ports.get(f"/toy/zeros/{MIB}"))["toy"]
    with fails(Code.UNAVAILABLE, "max_answer_bytes"):
        ports.call("Zeros", b"%d" % MIB)
    assert ports.get("/toy/zeros/9").read() == ports.call("Zeros", b"9") == bytes(9)
    wait_until(lambda: ports.door.budgets.requests.used == 1)
    give_up()
    ports.wait_until_idle()
    assert ports.get(f"/toy/zeros/{size}").read() == bytes(size)


def test_clients_that_stall_are_cut_off(open_ports):
    ports, done = open_ports(max_stall_seconds=1, max_message_bytes=MIB), threading.Event()
    unread = ports.get(f"/toy/zeros/{24 * MIB}")
    calls = [ports.call_without_reading("Zeros", each) for each in (iter([b"%d" % MIB]), iter(done.wait, True))]
    wait_until(lambda: ports.door.stalls.count == 3)
    done.set()
    ports.wait_until_idle()
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        unread.read()
    with fails(Code.CANCELLED):
        next(calls[1])


def test_idle_connections_give_way_and_busy_ones_do_not(open_ports):
    ports = open_ports(max_connections=4)
    ports.go_on.clear()
    with ThreadPoolExecutor(3) as pool, contextlib.ExitStack() as stack:
        stack.callback(ports.go_on.set)
        busy = [pool.submit(ports.get, "/toy/zeros/1") for _ in range(3)]
        wait_until(lambda: ports.door.budgets.requests.used == 3)
        idle = [stack.enter_context(socket.create_connection(ports.address)) for _ in range(8)]
        idle[0].sendall(b"GET /toy/live HT")
        assert ports.get("/toy/live").read() == b"true"
        assert "max_connections is 4" in json.load(ports.get("/toy/zeros/1"))["toy"]
        figures = dict(line.rsplit(maxsplit=1) for line in ports.get("/metrics").read().decode().splitlines())
        assert float(figures["foxfire_http_connections"]) == 4
        assert float(figures["foxfire_http_connections_displaced_total"]) >= 8
    assert [each.result().read() for each in busy] == [b"\0"] * 3


def test_a_thread_that_cannot_start_is_a_refusal_and_both_ports_recover(open_ports, monkeypatch):
    def start(thread, start=threading.Thread.start):
        if thread.name.startswith("foxfire"):
            raise RuntimeError("can't start new thread")
        start(thread)

    ports = open_ports()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start)
        with fails(Code.UNAVAILABLE, "no more threads", status="NO_DEVICE_RESOURCES"):
            ports.call("Zeros", b"1")
        assert json.load(ports.get("/toy/zeros/1"))["code"] == 503
        assert ports.call("Live") == b"live" and ports.get("/toy/live").status == ports.get("/metrics").status == 200
    ports.wait_until_idle()
    assert ports.call("Zeros", b"1") == ports.get("/toy/zeros/1").read() == b"\0"
