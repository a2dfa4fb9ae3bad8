"""The program that runs one instance of a Python step. Its arguments are a socket's descriptor and the model's file.

The server sends ("call", method, argument), ("cancel", key), ("answer", number, value) and ("exit",). It is sent
("return", value, failure) for each call, ("log", level, message) and ("ask", number, question, arguments).
"""

import asyncio
import contextlib
import importlib.util
import inspect
import itertools
import os
import queue
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from foxfire_server.repository.executors.python import backend_utils

_ORPHAN_SECONDS = 10  # How long it may go on once the server has gone.
_CANCEL_POLL_SECONDS = 0.05


class _Link:
    """A thread of its own reads, so that cancellations and answers arrive while the model computes."""

    def __init__(self, connection: Connection, model_dir: str) -> None:
        self.model_dir = model_dir
        self.cancelled: set[int] = set()
        self.calls: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()
        self._connection, self._sending = connection, threading.Lock()
        self._numbers = itertools.count()
        self._answers: dict[int, queue.SimpleQueue[Any]] = {}
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, *message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)

    def log(self, level: str, message: str) -> None:
        self.send("log", level, message)

    def ask(self, question: str, **arguments: Any) -> Any:
        number = next(self._numbers)
        answer = self._answers[number] = queue.SimpleQueue()
        self.send("ask", number, question, arguments)
        return answer.get()

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                match self._connection.recv():
                    case "call", method, argument:
                        self.cancelled.clear()
                        self.calls.put((method, argument))
                    case "cancel", key:
                        self.cancelled.add(key)
                    case "answer", number, value:
                        self._answers.pop(number).put(value)
                    case ("exit",):
                        break
        self.calls.put(None)
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)


class _Instance:
    """Its public methods are those that the server calls."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._class: Any = None
        self._model: Any = None
        self._runner = asyncio.Runner()

    def load(self, _: None) -> None:
        if self._class is not None:
            return
        spec = importlib.util.spec_from_file_location(self._file.stem, self._file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self._class = getattr(module, "TritonPythonModel", None)
        if not hasattr(self._class, "execute"):
            raise TypeError(f"{self._file.name} must define a class TritonPythonModel with a method execute")

    def auto_complete_config(self, config: str) -> str | None:
        if not hasattr(self._class, "auto_complete_config"):
            return None
        given = backend_utils.ModelConfig(config)
        return str(self._class.auto_complete_config(given) or given)

    def initialize(self, arguments: dict[str, str]) -> None:
        model = self._class()
        if hasattr(model, "initialize"):
            self._await(model.initialize(arguments))
        self._model = model

    def execute(self, batch: list[dict[str, Any]]) -> list[tuple[dict[str, Any], tuple[str, str] | None]]:
        requests = [_request(**fields) for fields in batch]
        responses = self._await(self._model.execute(list(requests)))
        if responses is None and all(request.sender for request in requests):
            responses = [self._await(_sent_response(request)) for request in requests]
        if not isinstance(responses, list | tuple) or len(responses) != len(batch):
            got = f"a list of {len(responses)}" if isinstance(responses, list | tuple) else type(responses).__name__
            raise TypeError(
                f"execute must return a list with one response for each of {len(batch)} requests, got {got}"
            )
        return [_response(each) for each in responses]

    def finalize(self, _: None) -> None:
        model, self._model = self._model, None
        if hasattr(model, "finalize"):
            self._await(model.finalize())

    def _await(self, result: Any) -> Any:
        return self._runner.run(result) if inspect.iscoroutine(result) else result


def _request(key: int, inputs: dict[str, Any], **fields: Any) -> backend_utils.InferenceRequest:
    request = backend_utils.InferenceRequest(inputs=backend_utils.tensors_of(inputs), **fields)
    request.key = key
    return request


async def _sent_response(request: backend_utils.InferenceRequest) -> backend_utils.InferenceResponse | None:
    """It may come from a thread of the model's, or from a task, which runs only while this waits."""
    sender = request.get_response_sender()
    while not sender.finished.is_set() and not request.is_cancelled():
        await asyncio.to_thread(sender.finished.wait, _CANCEL_POLL_SECONDS)
    return sender.response


def _response(response: object) -> tuple[dict[str, Any], tuple[str, str] | None]:
    if not isinstance(response, backend_utils.InferenceResponse):
        return {}, (f"execute must return InferenceResponse objects, got {type(response).__name__}", "INTERNAL")
    if (error := response.error()) is not None:
        return {}, (error.message(), error.code())
    return backend_utils.arrays_of(response.output_tensors()), None


def main() -> None:
    file, descriptor = Path(sys.argv[2]), int(sys.argv[1])
    os.set_inheritable(descriptor, False)  # Or a program that the model starts would hide this one's end.
    link = backend_utils.server = _Link(Connection(descriptor), str(file.parent))
    sys.modules["triton_python_backend_utils"] = backend_utils
    sys.path[:0] = [str(file.parent), str(file.parent.parent)]
    sys.argv[:] = [str(file)]
    sys.dont_write_bytecode = True  # The repository is the user's, and may be watched.
    instance = _Instance(file)
    while (call := link.calls.get()) is not None:
        method, argument = call
        try:
            link.send("return", getattr(instance, method)(argument), None)
        except (Exception, SystemExit) as error:
            link.send("return", None, (f"{type(error).__name__}: {error}", traceback.format_exc()))
    instance.finalize(None)


if __name__ == "__main__":
    main()
