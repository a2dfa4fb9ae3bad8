"""Passes a call on, as the bytes that came, to the worker that owns its state.

The worker that the client reached has checked its rights, and holds its bytes against the budgets. The owner counts
and logs it.
"""

import functools
import socket
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, cast

from foxfire.errors import FoxfireError, Status
from foxfire.tracing import TRACEPARENT
from foxfire_server.door.elsewhere import CountedElsewhereError, OwnedElsewhereError
from foxfire_server.door.entrance import Door
from foxfire_server.door.grpc_port import Exchange, GrpcPort, Method, Receiving, Unary
from foxfire_server.door.http.routes import Answer, Ask, Route, RouteSet, StreamedAnswer
from foxfire_server.door.polling import step_aside
from foxfire_server.door.visit import Visit
from foxfire_server.onnxifi import service as onnxifi
from foxfire_server.workers.link import Call, Caller, Handlers, Link, LinkLostError

HANDLES_OWNER = 0
STREAMED_INFERENCE = "a request on a stream"


class Peers:
    """This worker's links to the others."""

    def __init__(self, index: int, count: int) -> None:
        self.index, self.count = index, count
        self.handlers: dict[str, Callable[..., Any]] = {}
        self._links: dict[int, Link] = {}

    def meet(self, index: int, descriptor: int) -> None:
        loss = f"worker {index} ended during the call, and its sequences and handles are lost; start again"
        self._links[index] = Link(socket.socket(fileno=descriptor), cast(Handlers, self.handlers), loss)

    def link_to(self, index: int, owned: str) -> Link:
        if (link := self._links.get(index)) is None or link.closed.done():
            cause = "is starting" if link is None else "has ended with its state and is being replaced"
            raise FoxfireError(Status.BACKEND_UNAVAILABLE, f"worker {index}, which owns {owned}, {cause}; try later")
        return link

    def finish_calls(self, deadline: float) -> None:
        for link in self._links.copy().values():
            link.finish_calls(deadline)

    def owner_of_sequence(self, id: object) -> int:
        """Whatever the model, so that an ensemble finds the sequence in its members."""
        text = str(int(id) if isinstance(id, float) and id.is_integer() else id)  # JSON's 7.0 is 7.
        return zlib.crc32(text.encode(errors="replace")) % self.count


class _Passed(NamedTuple):
    """What the owner needs of a visit."""

    call: str
    headers: Mapping[str, str]
    timeout: float | None
    model: str
    version: str


class _PassedUpload:
    """Stands for the Exchange of a call whose messages come through another worker, one whenever it is asked for."""

    def __init__(self, caller: Caller, visit: Visit) -> None:
        self.receive, self.visit = caller.ask, visit


class Passing:
    """It takes the services' methods in the port's stead, and gives them to the port with the passing around them."""

    def __init__(self, door: Door, peers: Peers) -> None:
        self._door, self._peers = door, peers
        # By name: from the caller, the visit and what came, to the answer.
        self.answers: dict[str, Callable[[Caller, Visit, Any], Any]] = {}
        peers.handlers["answer"] = self._answer_passed

    # Where the call has arrived

    def wrap_methods(self, service: str, methods: Mapping[str, Method]) -> dict[str, Method]:
        return {name: self._wrap_method(service, name, method) for name, method in methods.items()}

    def wrap_routes(self, protocol: RouteSet) -> RouteSet:
        return protocol._replace(routes=[self._wrap_route(route) for route in protocol.routes])

    def begin_streamed(self, owner: int, message: bytes, visit: Visit) -> Future[bytes]:
        """Returns once the owner has queued the run, so that the stream's next request cannot overtake it."""
        answer: Future[bytes] = Future()
        try:
            call = self._start(owner, "that sequence", STREAMED_INFERENCE, visit, message)
        except FoxfireError as error:
            answer.set_exception(error)
            return answer
        call.questions.get()

        def settle(_: object) -> None:
            try:
                answer.set_result(_result(call))
            except FoxfireError as error:
                answer.set_exception(error.with_traceback(None))

        call.outcome.add_done_callback(settle)
        return answer

    def _wrap_method(self, service: str, name: str, method: Method) -> Method:
        key = f"{service}/{name}"
        has_handles = service == onnxifi.SERVICE_NAME and self._peers.index != HANDLES_OWNER
        if isinstance(method, Receiving):
            self.answers[key] = lambda caller, visit, _: method.answer(cast(Exchange, _PassedUpload(caller, visit)))
            return method._replace(answer=functools.partial(self._pass_upload, key)) if has_handles else method
        if not isinstance(method, Unary):
            return method
        self.answers[key] = lambda _, visit, message: method.answer(message, visit)

        def answer(message: bytes, visit: Visit) -> bytes:
            owner, owned = HANDLES_OWNER, "the ONNXIFI handles"
            if not has_handles or onnxifi.is_stateless(name, message):
                try:
                    return method.answer(message, visit)
                except OwnedElsewhereError as elsewhere:
                    owner, owned = elsewhere.owner, "that sequence"
            return cast(bytes, _result(self._start(owner, owned, key, visit, message)))

        return method._replace(answer=answer)

    def _wrap_route(self, route: Route) -> Route:
        key = f"{route.method} {route.path}"

        def answer_passed(_: Caller, visit: Visit, asked: tuple[dict[str, str], bytes]) -> Answer:
            answer = route.answer(Ask(*asked, visit))
            assert isinstance(answer, Answer)
            return Answer(list(map(bytes, answer.pieces)), answer.status, dict(answer.headers))

        def answer(ask: Ask) -> Answer | StreamedAnswer:
            try:
                return route.answer(ask)
            except OwnedElsewhereError as elsewhere:
                owner = elsewhere.owner
            return cast(Answer, _result(self._start(owner, "that sequence", key, ask.visit, ({**ask.path}, ask.body))))

        self.answers[key] = answer_passed
        return route._replace(answer=answer)

    def _pass_upload(self, key: str, exchange: Exchange) -> bytes:
        call = self._start(HANDLES_OWNER, "the ONNXIFI handles", key, exchange.visit, None)
        while (question := call.questions.get()) is not None:
            try:
                call.answer(exchange.receive(*question))
            except FoxfireError as error:
                call.answer(error)
        return cast(bytes, _result(call))

    def _start(self, owner: int, owned: str, key: str, visit: Visit, content: object) -> Call:
        step_aside()
        visit.check_present()
        headers = visit.headers.copy() if hasattr(visit.headers, "copy") else dict(visit.headers)  # Some ignore case.
        passed = _Passed(visit.call, headers, visit.timeout, visit.model, visit.version)
        call = self._peers.link_to(owner, owned).start("answer", key, passed, content)
        try:
            visit.on_leave(call.cancel)
        except FoxfireError:
            call.cancel()
        return call

    # Where its state is

    def _answer_passed(self, caller: Caller, key: str, passed: _Passed, content: object) -> Any:
        visit = self._door.open_visit(passed.call, passed.headers)
        visit.timeout, visit.model, visit.version = passed.timeout, passed.model, passed.version
        TRACEPARENT.set(passed.headers.get("traceparent", ""))
        caller.gone.add_done_callback(lambda _: visit.leave())
        try:
            if key != STREAMED_INFERENCE:  # As on a stream of this worker's own, only the queues bound those.
                visit.take_place(self._door.budgets.requests)
            answer = self.answers[key](caller, visit, content)
        except Exception as error:
            told = visit.fail(error)
            raise CountedElsewhereError(told.status, told.message) from None
        else:
            visit.succeed()
            return answer
        finally:
            visit.release()


class PassingPort(GrpcPort):
    def __init__(self, door: Door, passing: Passing) -> None:
        super().__init__(door)
        self._passing = passing

    def add(self, service: Any, methods: Mapping[str, Method]) -> None:
        super().add(service, self._passing.wrap_methods(service.full_name, methods))


def _result(call: Call) -> Any:
    """The error is a new one, since the future would keep its traceback, and that the request, in a cycle."""
    if (error := call.outcome.exception()) is None:
        return call.outcome.result()
    assert isinstance(error, FoxfireError)
    raise (FoxfireError if isinstance(error, LinkLostError) else type(error))(error.status, error.message)
