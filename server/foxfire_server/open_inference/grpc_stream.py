"""One call of ModelStreamInfer."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from foxfire.errors import FoxfireError
from foxfire_proto.open_inference import messages
from foxfire_server.door.codes import grpc_code, shorten
from foxfire_server.open_inference import grpc_codec
from foxfire_server.open_inference.core import Call, Core
from foxfire_server.open_inference.tensors import Request

MAX_PENDING = 64

Send = Callable[[bytes | None], None]  # None ends the call.


class Stream:
    """Requests run side by side, and are answered in the order in which they came.

    The thread that reads a request also answers it if it is done at once and none is ahead of it. Any other is left
    to a second thread, so that reading goes on; past MAX_PENDING, gRPC's flow control holds the client back.
    """

    def __init__(self, core: Core, context: grpc.ServicerContext, send: Send) -> None:
        self._core, self._context, self._send = core, context, send
        metadata = dict(context.invocation_metadata())
        self._end_on_error, self._traceparent = (
            metadata.get("triton_grpc_error") == "true",
            metadata.get("traceparent", ""),
        )
        self._writer = ThreadPoolExecutor(1, "foxfire-stream")
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._pending = 0
        self._cancels: dict[int, Callable[[], None]] = {}
        self._reading = 0  # The number of the request that was read last.
        self._ending: FoxfireError | None = None
        self._ended = False
        self._left = not context.add_callback(self._cancel_all)

    def serve(self, requests: Iterator[bytes]) -> None:
        try:
            for data in requests:
                with self._lock:
                    while self._pending >= MAX_PENDING:
                        self._room.wait()
                    if self._ending is not None:
                        break
                    alone = not self._pending
                    self._pending += 1
                self._accept(data, alone)
        except grpc.RpcError:
            pass  # The client has left, or has sent a message over the limit and been told so by gRPC.
        finally:
            self._writer.shutdown()
            with self._lock:
                self._end()

    def close(self, cause: FoxfireError) -> None:
        """Accept no more, and end with `cause` once what was accepted has been answered."""
        with self._lock:
            self._ending = self._ending or cause
            if not self._pending:
                self._end()

    def _accept(self, data: bytes, alone: bool) -> None:
        self._reading += 1
        request, request_id, held = None, "", 0
        outcome: Call | Exception
        try:
            message = grpc_codec.parse(messages.ModelInferRequest, data)
            request_id = message.id
            self._core.bytes.take(len(data))
            held = len(data)
            request = grpc_codec.read_request(message)
            outcome = self._core.start(request, None, self._on_leave, self._traceparent, wait=False)
        except Exception as error:
            outcome = error
        if alone and (not isinstance(outcome, Call) or outcome.run.done):
            self._answer(self._reading, request_id, request, outcome, held)
        else:
            self._writer.submit(self._answer, self._reading, request_id, request, outcome, held)

    def _answer(self, number: int, id: str, request: Request | None, outcome: Call | Exception, held: int) -> None:
        reply = messages.ModelStreamInferResponse()
        try:
            if isinstance(outcome, Exception):
                raise outcome
            assert request is not None
            grpc_codec.write_response(reply.infer_response, request, outcome.version, outcome.finish())
        except Exception as cause:
            error = self._core.metrics.failure(cause, "ModelStreamInfer")
            text = shorten(error.message)
            reply = messages.ModelStreamInferResponse(error_message=text, infer_response={"id": id})
            if self._end_on_error:
                with self._lock:
                    self._ending = FoxfireError(error.status, text)
                    self._end()
        try:
            reply.infer_response.parameters["triton_final_response"].bool_param = True
            self._send(reply.SerializeToString())
        finally:
            self._core.bytes.give_back(held)
            self._cancels.pop(number, None)
            with self._lock:
                self._pending -= 1
                if self._pending == MAX_PENDING - 1:
                    self._room.notify()
                if self._ending is not None and not self._pending:
                    self._end()

    def _on_leave(self, cancel: Callable[[], None]) -> bool:
        self._cancels[self._reading] = cancel
        return not self._left

    def _cancel_all(self) -> None:
        self._left = True
        for cancel in self._cancels.copy().values():
            cancel()

    def _end(self) -> None:
        """Called with the lock held."""
        if not self._ended:
            self._ended = True
            if self._ending is not None:
                self._context.set_code(grpc_code(self._ending.status))
                self._context.set_details(self._ending.message)
            self._send(None)
