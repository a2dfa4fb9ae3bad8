"""The whole server, in one process."""

import logging
import threading
import time
from collections.abc import Sequence

from foxfire.observers.settings import ObserverSettings
from foxfire_server.assembly import Assembly
from foxfire_server.door import listening
from foxfire_server.door.entrance import Door
from foxfire_server.door.logs import log
from foxfire_server.door.notices import log_listening, log_readiness
from foxfire_server.onnxifi.settings import OnnxifiSettings
from foxfire_server.open_inference.diagnostics import TraceValues
from foxfire_server.settings import ServerSettings


class Server(Assembly):
    """It listens and is live from when it is made, can be ready after `load`, and ends with `stop`."""

    def __init__(
        self, paths: Sequence[str], settings: ServerSettings, handles: OnnxifiSettings, observers: ObserverSettings
    ) -> None:
        self._settings = settings = listening.resolved(settings)
        self._stopped = threading.Event()
        self._readiness = threading.Lock()
        super().__init__(Door(settings), paths, handles, observers)
        self.listen()
        log_listening(settings, self.grpc_address, self.http_address, self.metrics_address)

    def served_names(self) -> list[str]:
        return list(dict.fromkeys(model.name for model in self.repository.serving()))

    def change_trace_settings(self, changes: TraceValues) -> None:
        self.trace_settings.exchange("", changes)

    def load(self) -> None:
        """Download and load the models. Raises if some were named, none can be served, and none is watched for."""
        self.startup.load(self._stopped)
        self.repository.on_change = self._update_readiness
        self._update_readiness()

    def watch(self) -> None:
        """Follow the disk until the server stops, if that is asked for."""
        while self._settings.watch and not self._stopped.wait(self._settings.watch):
            self.repository.poll()

    def stop(self, drain: bool = True) -> None:
        """Go unready, refuse new requests, and finish those that were accepted."""
        self._stopped.set()
        self._update_readiness()
        log("stopping")
        time.sleep(self._settings.drain_seconds if drain else 0)
        deadline = time.monotonic() + self._settings.grace_seconds

        def left() -> float:
            return max(deadline - time.monotonic(), 0)

        self.refuse_new_work(left())
        if unfinished := self.finish_requests(left()):
            log("requests cut off", logging.WARNING, count=unfinished, limit="grace_seconds")
        log("stopped", answered=self.close(left()))

    def _update_readiness(self) -> None:
        with self._readiness:
            stopped = self._stopped.is_set()
            obstacle = "the server is stopping" if stopped else self.startup.obstacle()
            changed = obstacle != self.obstacle
            self.set_obstacle(obstacle)
            if changed and not stopped:
                log_readiness(obstacle)
