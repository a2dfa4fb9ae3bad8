"""One call of ModelStreamInfer."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from foxfire.errors import FoxfireError
from foxfire_proto.messages import parse
from foxfire_proto.open_inference import messages
from foxfire_server.door.codes import shorten
from foxfire_server.door.elsewhere import OwnedElsewhereError
from foxfire_server.door.grpc_port import Exchange
from foxfire_server.door.visit import Visit
from foxfire_server.open_inference import grpc_codec
from foxfire_server.open_inference.calls import OpenInferenceCalls
from foxfire_server.open_inference.inference import Inference
from foxfire_server.open_inference.tensors import Request

MAX_PENDING = 64


class _Reply:
    """Its message is made as soon as its run ends, so that it counts against the budget while it waits its turn."""

    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self.error: FoxfireError | None = None
        self.message: bytes | None = None

    def complete(self, request: Request, inference: Inference) -> None:
        try:
            message = _answer(request, inference)
            self.visit.hold_answer(len(message))
        except Exception as error:
            self.fail(error)
        else:
            self.visit.succeed()
            self.message = message

    def relay(self, passed: Future[bytes]) -> None:
        """The answer of another worker, which has counted it."""
        try:
            self.visit.hold_answer(len(passed.result()))
        except FoxfireError as error:
            self.fail(error)
            error.__traceback__ = None  # The future keeps the error.
        else:
            self.message = passed.result()

    def fail(self, cause: Exception) -> None:
        error = self.visit.fail(cause)
        self.error = FoxfireError(error.status, shorten(error.message))  # Its traceback would keep the arrays.
        fields = {"error_message": self.error.message, "infer_response": {"id": self.visit.id}}
        self.message = _as_final(messages.ModelStreamInferResponse(**fields))


class InferenceStream:
    """Requests run side by side, and are answered in the order in which they came.

    It has no thread. Whichever brings a request, ends a run or has sent an answer also takes the steps that this
    allows. Past MAX_PENDING it reads no more, and gRPC's flow control holds the client back.
    """

    def __init__(
        self, calls: OpenInferenceCalls, exchange: Exchange, on_finished: Callable[["InferenceStream"], None]
    ) -> None:
        self._calls, self._exchange, self._on_finished = calls, exchange, on_finished
        self._end_on_error = exchange.visit.headers.get("triton_grpc_error") == "true"
        self._lock = threading.Lock()
        self._pending: deque[_Reply] = deque()
        self._ending: FoxfireError | None = None
        self._may_read = self._is_sending = self._has_read_all = self._is_finished = False

    def serve(self) -> None:
        """It returns at once, and keeps the stream's places until its last request has been answered."""
        self._exchange.visit.on_leave(self._cancel_all)
        self._exchange.visit.retain()
        self._exchange.receive_then(self._on_message)

    def close(self, cause: FoxfireError) -> None:
        """Accept no more, and end with `cause` once what was accepted has been answered."""
        with self._lock:
            self._ending = self._ending or cause
        self._advance()

    def _on_message(self, data: bytes | None) -> None:
        stream, reply = self._exchange.visit, None
        with self._lock:
            if data is None or self._ending is not None or stream.left:
                self._has_read_all = True
            else:
                reply = _Reply(self._calls.door.open_visit(stream.call, stream.headers))
                self._pending.append(reply)
        if data is not None and reply is not None:
            reply.visit.left |= stream.left  # It may have left just before the reply was listed.
            self._start(data, reply)
            self._may_read = True  # Only now, so that runs start in the order of their requests.
        self._advance()

    def _start(self, data: bytes, reply: _Reply) -> None:
        def complete(_: object) -> None:
            reply.complete(request, inference)
            self._advance()

        def relay(passed: Future[bytes]) -> None:
            reply.relay(passed)
            self._advance()

        try:
            self._exchange.begin_work(data)
            request = grpc_codec.read_request(parse(messages.ModelInferRequest, data), reply.visit)
            reply.visit.hold_request(len(data))
            inference = self._calls.start(request, reply.visit, wait=False)
        except OwnedElsewhereError as elsewhere:
            elsewhere.pass_streamed(data, reply.visit).add_done_callback(relay)
        except Exception as error:
            reply.fail(error)
        else:
            if inference.run.done:
                reply.complete(request, inference)
            else:
                inference.run.add_done_callback(complete)

    def _advance(self) -> None:
        """Take each step that is possible now. They are chosen under the lock, and taken outside it."""
        with self._lock:
            pending, message, is_last = self._pending, None, False
            if reads := self._may_read and len(pending) < MAX_PENDING:
                self._may_read = False
            if pending and not self._is_sending and (message := pending[0].message) is not None:
                self._is_sending = True
                if is_last := self._end_on_error and pending[0].error is not None:
                    self._ending = pending[0].error
            if finishes := self._has_read_all and not pending and not self._is_finished:
                self._is_finished = True
            ending = self._ending
            ends = is_last or finishes or (ending is not None and not pending)
        if ends:
            self._exchange.end(ending)
        if message is not None:
            self._exchange.send_then(message, self._on_sent)
        if reads:
            self._exchange.receive_then(self._on_message)
        if finishes:
            self._on_finished(self)
            self._exchange.visit.release()

    def _on_sent(self) -> None:
        with self._lock:
            reply, self._is_sending = self._pending.popleft(), False
        reply.visit.release()
        self._advance()

    def _cancel_all(self) -> None:
        with self._lock:
            replies = list(self._pending)
        for reply in replies:
            reply.visit.leave()


def answer_passed(calls: OpenInferenceCalls, data: bytes, visit: Visit, on_queued: Callable[[], None]) -> bytes:
    """Answer one request of a stream that another worker has."""
    request = grpc_codec.read_request(parse(messages.ModelInferRequest, data), visit)
    inference = calls.start(request, visit, wait=False)
    on_queued()
    return _answer(request, inference)


def _answer(request: Request, inference: Inference) -> bytes:
    response = messages.ModelStreamInferResponse()
    grpc_codec.write_response(response.infer_response, request, inference.version, inference.outputs())
    return _as_final(response)


def _as_final(response: Any) -> bytes:
    response.infer_response.parameters["triton_final_response"].bool_param = True
    return response.SerializeToString()
