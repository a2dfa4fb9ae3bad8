"""One process's part in serving: a host manager and the protocols, behind a gRPC port and an HTTP port."""

from collections.abc import Sequence
from contextlib import ExitStack

from foxfire.host.devices.spec import with_precision
from foxfire.host.manager import HostManager
from foxfire.observers.attach import attach
from foxfire.observers.sampling import TraceSampler
from foxfire.observers.settings import ObserverSettings
from foxfire_server.door import listening
from foxfire_server.door.entrance import Door
from foxfire_server.door.grpc_port import GrpcPort
from foxfire_server.door.health import HealthService
from foxfire_server.door.http.port import HttpPort
from foxfire_server.door.http.routes import RouteSet
from foxfire_server.onnxifi import service as onnxifi
from foxfire_server.onnxifi.settings import OnnxifiSettings
from foxfire_server.open_inference import grpc_service, rest_routes
from foxfire_server.open_inference.calls import OpenInferenceCalls
from foxfire_server.open_inference.diagnostics import TraceSettings
from foxfire_server.openai import routes as openai
from foxfire_server.repository import text
from foxfire_server.repository.manager import Repository
from foxfire_server.repository.startup import Startup
from foxfire_server.status.measures import Measures
from foxfire_server.status.routes import StatusRoutes, with_description

_FLUSH_SECONDS = 1.0  # The least time left for sending the last answers.


class Assembly:
    """It stops in three steps, each given the seconds left: `refuse_new_work`, `finish_requests` and `close`."""

    def __init__(self, door: Door, paths: Sequence[str], handles: OnnxifiSettings, observers: ObserverSettings) -> None:
        self.door, settings = door, door.settings
        self.obstacle: str | None = "the server is starting"  # Why it is not ready.
        self.grpc_address = self.http_address = listening.address_of(None)
        self.metrics_address: str | None = None
        text.check_options(settings)
        self._tls = listening.tls_context(settings)
        listening.make_room_for_connections(settings)
        with ExitStack() as stack:
            stack.enter_context(door.stalls)
            host = self._make_host()
            sampler = TraceSampler(observers.trace_every)
            stack.enter_context(attach(host, observers, sampler))
            self.trace_settings = TraceSettings(sampler, exports=host.tracer is not None)
            stack.callback(host.close, cancel=True)
            self.repository = Repository(host, (), settings)
            stack.callback(self.repository.close)
            self.startup = Startup(self.repository, paths, settings)
            door.metrics.add_models(host, self.repository)
            self._onnxifi = onnxifi.OnnxifiService(door, host, self.repository, handles)
            stack.callback(self._onnxifi.close)
            self._status = StatusRoutes(door, self.repository, self._make_measures(), lambda: self.obstacle).routes
            open_inference = self._make_calls(host)
            self._inference = grpc_service.InferenceService(open_inference)
            self._health = HealthService([grpc_service.SERVICE_NAME, onnxifi.SERVICE_NAME])
            self._grpc = self._make_grpc_port()
            for service in (self._onnxifi, self._inference, self._health):
                service.add_to(self._grpc)
            self._protocols = [self._make_inference_routes(open_inference), openai.routes(door, self.repository)]
            if settings.allow_metrics and not settings.metrics_address:
                self._protocols.append(self._status)
            self._http: list[HttpPort] = []
            self._resources = stack.pop_all()

    def listen(self) -> None:
        """If it fails, all is closed."""
        door, settings = self.door, self.door.settings
        with self._resources as stack:
            listen = listening.listen if settings.workers == 1 else listening.listen_with_others
            http, metrics = listening.http_sockets(settings, stack, listen)
            if settings.allow_grpc:
                self.grpc_address = self._grpc.start()
            self.http_address = listening.address_of(http)
            self.metrics_address = listening.address_of(metrics) if metrics else None
            # The main port comes last, so that it is the one whose connections the metrics count.
            for listener, protocols in ((metrics, [self._status]), (http, self._protocols)):
                if listener:
                    self._http.append(HttpPort(door, with_description(protocols), listener, self._tls))
            self._resources = stack.pop_all()

    def set_obstacle(self, obstacle: str | None) -> None:
        self.obstacle, self.door.ready = obstacle, obstacle is None
        self._health.set(obstacle is None)

    def refuse_new_work(self, seconds: float) -> None:
        self.door.stopping = True
        self._inference.close_streams()
        self._onnxifi.drain(seconds)  # Its clients need further calls to collect the runs that it accepted.

    def finish_requests(self, seconds: float) -> int:
        """Gives how many have not ended in time."""
        requests = self.door.budgets.requests
        requests.close()
        return 0 if requests.wait_until_returned(seconds) else requests.used

    def close(self, seconds: float) -> int:
        """Gives how many inferences the models have answered."""
        grace = max(seconds, _FLUSH_SECONDS)
        self._health.close()
        wait_for_grpc = self._grpc.stop(grace)
        for port in self._http:
            port.stop(grace)
        wait_for_grpc()
        self._resources.close()
        return sum(model.statistics.success.count for model in self.repository.serving())

    # A worker makes these parts differently.

    def _make_host(self) -> HostManager:
        settings = self.door.settings
        devices = with_precision(settings.device, settings.precision)
        return HostManager(devices, threads=settings.threads, max_queue=settings.max_queue)

    def _make_measures(self) -> Measures:
        return Measures(self.door, self.repository)

    def _make_calls(self, host: HostManager) -> OpenInferenceCalls:
        return OpenInferenceCalls(self.door, host, self.repository, self.trace_settings)

    def _make_grpc_port(self) -> GrpcPort:
        return GrpcPort(self.door)

    def _make_inference_routes(self, calls: OpenInferenceCalls) -> RouteSet:
        return rest_routes.routes(calls)
