"""The gRPC listener: who gets in, and on which threads."""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FileDescriptor
from grpc_reflection.v1alpha import reflection, reflection_pb2

from foxfire.errors import FoxfireError
from foxfire_server.door.access import Right, UnauthenticatedError
from foxfire_server.door.budgets import Budget
from foxfire_server.door.codes import abort
from foxfire_server.open_inference.core import Core

_SIDE_THREADS = 8
_PENDING_CALLS = 1 << 16  # gRPC cancels calls that it has received beyond this, before we can refuse them properly.

Handler: TypeAlias = grpc.RpcMethodHandler


class _AdmittedPool(ThreadPoolExecutor):
    """A thread for each call that the gate has admitted, which gives its place back when it ends."""

    def __init__(self, requests: Budget) -> None:
        super().__init__(requests.limit, "foxfire-grpc")
        self._requests = requests

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._run, fn, args, kwargs)

    def _run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return fn(*args, **kwargs)
        finally:
            self._requests.give_back()


class _Gate(grpc.ServerInterceptor):
    """Decides before a call's message is read. Probes and refusals have their own threads, so load cannot hold them."""

    def __init__(self, core: Core, probes: Collection[str], loading: Collection[str]) -> None:
        self._core, self._probes, self._loading = core, probes, loading
        self._probe_pool = ThreadPoolExecutor(_SIDE_THREADS, "foxfire-health")
        self._refusal_pool = ThreadPoolExecutor(1, "foxfire-refusals")

    def intercept_service(self, continuation: Callable[[Any], Handler | None], details: Any) -> Handler | None:
        handler, method, policy = continuation(details), details.method, self._core.policy
        if handler is None:
            return None
        if method in self._probes:
            return _moved(handler, self._probe_pool)
        try:
            right = Right.LOAD if method in self._loading else Right.INFER
            if right > policy.anonymous:
                policy.require(right, dict(details.invocation_metadata).get("authorization"))
            self._core.requests.take()
        except FoxfireError as error:
            return self._refusal(error.with_traceback(None), method)
        return handler

    def _refusal(self, error: FoxfireError, method: str) -> Handler:
        def refuse(_: Any, context: grpc.ServicerContext) -> None:
            code = grpc.StatusCode.UNAUTHENTICATED if isinstance(error, UnauthenticatedError) else None
            abort(context, self._core.metrics.failure(error, method.rpartition("/")[2]), code)

        refuse.experimental_thread_pool = self._refusal_pool  # type: ignore[attr-defined]
        return grpc.stream_unary_rpc_method_handler(refuse)


def _moved(handler: Any, pool: ThreadPoolExecutor) -> Handler:
    """The same handler of a unary request, run in `pool`."""
    kind = "unary_stream" if handler.response_streaming else "unary_unary"
    original = getattr(handler, kind)

    def behaviour(*arguments: Any) -> Any:
        return original(*arguments)

    vars(behaviour).update(getattr(original, "__dict__", {}), experimental_thread_pool=pool)
    return handler._replace(**{kind: behaviour})


def create(core: Core, probes: Collection[str], loading: Collection[str]) -> grpc.Server:
    """`probes` are the methods open to all, and `loading` those that need the right to load."""
    options = {
        "grpc.max_receive_message_length": core.settings.max_message_bytes,
        "grpc.so_reuseport": 0,  # Or a second server on the same port would take part of the traffic.
        "grpc.server.max_pending_requests": _PENDING_CALLS,
        "grpc.server.max_pending_requests_hard_limit": _PENDING_CALLS,
        # Calls of a peer that vanished without closing its connection end within 80 s.
        "grpc.keepalive_time_ms": 60_000,
        "grpc.keepalive_timeout_ms": 20_000,
        # Clients that keep idle connections alive would otherwise be cut off for it.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    }
    gate = _Gate(core, probes, loading)
    return grpc.server(_AdmittedPool(core.requests), interceptors=[gate], options=list(options.items()))


def add_reflection(server: grpc.Server, files: Iterable[FileDescriptor]) -> None:
    """Describe the services of `files`, which come from different descriptor pools."""
    pool, services = descriptor_pool.DescriptorPool(), []

    def add(file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            add(dependency)
        pool.AddSerializedFile(file.serialized_pb)

    for file in (*files, reflection_pb2.DESCRIPTOR):
        add(file)
        services += [service.full_name for service in file.services_by_name.values()]
    reflection.enable_server_reflection(services, server, pool)
