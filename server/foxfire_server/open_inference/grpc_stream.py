"""One call of ModelStreamInfer."""

import contextlib
import queue
import threading
from typing import Any

from foxfire.errors import FoxfireError
from foxfire_proto.messages import parse
from foxfire_proto.open_inference import messages
from foxfire_server.door.codes import shorten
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
        self.message: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def complete(self, request: Request, inference: Inference) -> None:
        try:
            response = messages.ModelStreamInferResponse()
            grpc_codec.write_response(response.infer_response, request, inference.version, inference.outputs())
            message = _as_final(response)
            self.visit.hold_answer(len(message))
        except Exception as error:
            self.fail(error)
        else:
            self.visit.succeed()
            self.message.put(message)

    def fail(self, cause: Exception) -> None:
        error = self.visit.fail(cause)
        self.error = FoxfireError(error.status, shorten(error.message))  # Its traceback would keep the arrays.
        fields = {"error_message": self.error.message, "infer_response": {"id": self.visit.id}}
        self.message.put(_as_final(messages.ModelStreamInferResponse(**fields)))


class InferenceStream:
    """Requests run side by side, and are answered in the order in which they came.

    The thread that reads a request also answers it if it is done at once and none is ahead of it. Any other is left
    to a second thread, so that reading goes on; past MAX_PENDING, gRPC's flow control holds the client back.
    """

    def __init__(self, calls: OpenInferenceCalls, exchange: Exchange) -> None:
        self._calls, self._exchange = calls, exchange
        self._end_on_error = exchange.visit.headers.get("triton_grpc_error") == "true"
        self._lock = threading.Lock()
        self._answered = threading.Condition(self._lock)
        self._pending: set[_Reply] = set()
        self._to_write: queue.SimpleQueue[_Reply | None] = queue.SimpleQueue()
        self._ending: FoxfireError | None = None

    def serve(self) -> None:
        self._exchange.visit.on_leave(self._cancel_all)
        self._calls.door.threads.claim()(self._write_replies)
        try:
            with contextlib.suppress(FoxfireError):  # The client has left, or gRPC has told it what was wrong.
                self._read_requests()
        finally:
            self._to_write.put(None)
        with self._lock:
            self._answered.wait_for(lambda: not self._pending)
            self._exchange.end(self._ending)

    def close(self, cause: FoxfireError) -> None:
        """Accept no more, and end with `cause` once what was accepted has been answered."""
        with self._lock:
            self._ending = self._ending or cause
            if not self._pending:
                self._exchange.end(self._ending)

    def _read_requests(self) -> None:
        stream = self._exchange.visit
        while (data := self._exchange.receive()) is not None:
            with self._lock:
                while len(self._pending) >= MAX_PENDING:
                    self._answered.wait()
                if self._ending is not None or stream.left:
                    return
                alone, reply = not self._pending, _Reply(self._calls.door.open_visit(stream.call, stream.headers))
                self._pending.add(reply)
            reply.visit.left |= stream.left  # It may have left just before the reply was listed.
            self._start(data, reply)
            if alone and not reply.message.empty():
                self._send(reply)
            else:
                self._to_write.put(reply)

    def _start(self, data: bytes, reply: _Reply) -> None:
        try:
            request = grpc_codec.read_request(parse(messages.ModelInferRequest, data), reply.visit)
            reply.visit.hold_request(len(data))
            inference = self._calls.start(request, reply.visit, wait=False)
        except Exception as error:
            reply.fail(error)
        else:
            inference.run.add_done_callback(lambda _: reply.complete(request, inference))

    def _write_replies(self) -> None:
        while (reply := self._to_write.get()) is not None:
            self._send(reply)

    def _send(self, reply: _Reply) -> None:
        try:
            message = reply.message.get()
            if reply.error is not None and self._end_on_error:
                with self._lock:
                    self._ending = reply.error
                    self._exchange.end(self._ending)
            self._exchange.send(message)
        finally:
            reply.visit.release()
            with self._lock:
                self._pending.remove(reply)
                self._answered.notify()
                if self._ending is not None and not self._pending:
                    self._exchange.end(self._ending)

    def _cancel_all(self) -> None:
        for reply in self._pending.copy():
            reply.visit.leave()


def _as_final(response: Any) -> bytes:
    response.infer_response.parameters["triton_final_response"].bool_param = True
    return response.SerializeToString()
