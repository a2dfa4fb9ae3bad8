"""The whole server: one host manager, behind a gRPC port and an HTTP port."""

import dataclasses
import logging
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack

from foxfire.errors import FoxfireError, Status
from foxfire.host.devices.spec import with_precision
from foxfire.host.manager import HostManager
from foxfire.observers.attach import attach
from foxfire.observers.sampling import TraceSampler
from foxfire.observers.settings import ObserverSettings
from foxfire_server.door import listening
from foxfire_server.door.access import Right, is_loopback
from foxfire_server.door.entrance import Door
from foxfire_server.door.grpc_port import GrpcPort
from foxfire_server.door.health import HealthService
from foxfire_server.door.http.port import HttpPort
from foxfire_server.door.logs import log
from foxfire_server.onnxifi import service as onnxifi
from foxfire_server.onnxifi.settings import OnnxifiSettings
from foxfire_server.open_inference import grpc_service, rest_routes
from foxfire_server.open_inference.calls import OpenInferenceCalls
from foxfire_server.open_inference.diagnostics import TraceSettings
from foxfire_server.openai import routes as openai
from foxfire_server.repository import text
from foxfire_server.repository.manager import Repository
from foxfire_server.repository.startup import Startup
from foxfire_server.settings import ServerSettings
from foxfire_server.status.routes import StatusRoutes, with_description

_FLUSH_SECONDS = 1.0  # The least time left for sending the last answers.
_OFF = "off"  # The address of a port that is not open.


class Server:
    """It listens and is live from when it is made, can be ready after `load`, and ends with `stop`."""

    def __init__(
        self, paths: Sequence[str], settings: ServerSettings, handles: OnnxifiSettings, observers: ObserverSettings
    ) -> None:
        self._settings = settings = _resolved(settings)
        self._stopped = threading.Event()
        self._readiness = threading.Lock()
        self.obstacle: str | None = "the server is starting"  # Why it is not ready.
        text.check_options(settings)
        tls = listening.tls_context(settings)
        listening.make_room_for_connections(settings)
        self._door = door = Door(settings)
        with ExitStack() as stack:
            stack.enter_context(door.stalls)
            http_socket, metrics_socket = _listen(settings, stack)
            devices = with_precision(settings.device, settings.precision)
            host = HostManager(devices, threads=settings.threads, max_queue=settings.max_queue)
            sampler = TraceSampler(observers.trace_every)
            stack.enter_context(attach(host, observers, sampler))
            self.trace_settings = TraceSettings(sampler, exports=host.tracer is not None)
            stack.callback(host.close, cancel=True)
            self.repository = Repository(host, (), settings)
            stack.callback(self.repository.close)
            self._startup = Startup(self.repository, paths, settings)
            door.metrics.add_models(host, self.repository)
            self._onnxifi = onnxifi.OnnxifiService(door, host, self.repository, handles)
            stack.callback(self._onnxifi.close)
            open_inference = OpenInferenceCalls(door, host, self.repository, self.trace_settings)
            self._inference = grpc_service.InferenceService(open_inference)
            self._health = HealthService([grpc_service.SERVICE_NAME, onnxifi.SERVICE_NAME])
            self._grpc = GrpcPort(door)
            for service in (self._onnxifi, self._inference, self._health):
                service.add_to(self._grpc)
            self.grpc_address = self._grpc.start() if settings.allow_grpc else _OFF
            self.http_address = _address_of(http_socket)
            status = StatusRoutes(door, self.repository, lambda: self.obstacle).routes
            # The main port comes last, so that it is the one whose connections the metrics count.
            self._http = [HttpPort(door, with_description([status]), metrics_socket, tls)] if metrics_socket else []
            if http_socket:
                protocols = [rest_routes.routes(open_inference), openai.routes(door, self.repository)]
                if settings.allow_metrics and not settings.metrics_address:
                    protocols.append(status)
                self._http.append(HttpPort(door, with_description(protocols), http_socket, tls))
            self._resources = stack.pop_all()
        log("listening", grpc=self.grpc_address, http=self.http_address, tls=tls is not None)
        if metrics_socket:
            log("serving metrics", address=_address_of(metrics_socket))
        if not is_loopback(settings.host):
            self._warn_of_exposure(encrypted=tls is not None)

    def load(self) -> None:
        """Download and load the models. Raises if some were named, none can be served, and none is watched for."""
        self._startup.load(self._stopped)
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

        self._door.stopping = True
        self._inference.close_streams()
        self._onnxifi.drain(left())  # Its clients need further calls to collect the runs that it accepted.
        requests = self._door.budgets.requests
        requests.close()
        if not requests.wait_until_returned(left()):
            log("requests cut off", logging.WARNING, count=requests.used, limit="grace_seconds")
        self._close_ports(max(left(), _FLUSH_SECONDS))
        log("stopped", answered=sum(model.statistics.success.count for model in self.repository.serving()))

    def _close_ports(self, grace: float) -> None:
        self._health.close()
        wait_for_grpc = self._grpc.stop(grace)
        for port in self._http:
            port.stop(grace)
        wait_for_grpc()
        self._resources.close()

    def _update_readiness(self) -> None:
        with self._readiness:
            stopped = self._stopped.is_set()
            obstacle = "the server is stopping" if stopped else self._startup.obstacle()
            changed, self.obstacle = obstacle != self.obstacle, obstacle
            self._door.ready = obstacle is None
            self._health.set(obstacle is None)
            if changed and obstacle is None:
                log("ready")
            elif changed and not stopped:
                log("not ready", logging.WARNING, reason=obstacle)

    def _warn_of_exposure(self, encrypted: bool) -> None:
        settings, anonymous = self._settings, self._door.policy.anonymous
        if anonymous is not Right.NONE and not settings.tls_client_ca:
            allowed = "run and load models" if anonymous is Right.LOAD else "run models"
            log("no token is needed", logging.WARNING, address=settings.host, anyone_may=allowed)
        if (settings.infer_token or settings.load_token) and not encrypted:
            log("tokens travel unencrypted", logging.WARNING, remedy="--tls-cert")


def _listen(settings: ServerSettings, stack: ExitStack) -> tuple[socket.socket | None, socket.socket | None]:
    """The sockets of the REST port and of the metrics' own, as far as they are asked for."""
    if not settings.allow_grpc and not settings.allow_http:
        raise FoxfireError(Status.INVALID_PROPERTY, "--allow-grpc and --allow-http cannot both be false")
    http = metrics = None
    if settings.allow_http:
        http = stack.enter_context(listening.listen(settings.host, settings.http_port, "--http-port"))
    port = settings.metrics_port
    is_shared = http is not None and port == settings.http_port != 0 and not settings.metrics_address
    if settings.allow_metrics and port is not None and not is_shared:
        address = listening.resolve(settings.metrics_address or settings.host)
        metrics = stack.enter_context(listening.listen(address, port, "--metrics-port"))
    return http, metrics


def _address_of(listener: socket.socket | None) -> str:
    return _OFF if listener is None else listening.join(*listener.getsockname()[:2])


def _resolved(settings: ServerSettings) -> ServerSettings:
    """With a numeric address. A name that was given for loopback is one that clients will use."""
    address, names = listening.resolve(settings.host), settings.allowed_host
    if is_loopback(address) and address != settings.host:
        names = (*names, settings.host)
    return dataclasses.replace(settings, host=address, allowed_host=names)
