"""A Ray Serve application that answers Open Inference REST requests from several replicas.

Each replica holds a whole server on private loopback ports and relays to it, so its answers and limits are those of
`foxfire serve`. `app` is public; docs/deployment.md shows how to run it.
"""

import secrets
from collections.abc import Mapping
from typing import Any

import aiohttp
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from yarl import URL

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.codes import http_code

__all__ = ["app"]

_DEFAULTS = {"replicas": 2, "threads": 1}
_HOP_HEADERS = ("connection", "date", "expect", "host", "keep-alive", "server", "transfer-encoding")


def app(arguments: Mapping[str, Any]) -> Any:
    """`models` is a PATH of `foxfire serve`, or a list of them, that every node can read. `threads` is per replica."""
    counts: dict[str, Any] = {**_DEFAULTS, **arguments}
    models = counts.pop("models", None)
    if not models or counts.keys() != _DEFAULTS.keys():
        message = f"expected models=PATH, and optionally replicas=N and threads=N, got {sorted(arguments)}"
        raise FoxfireError(Status.INVALID_PROPERTY, message)
    for name, count in counts.items():
        if not str(count).isdecimal() or int(count) < 1:
            raise FoxfireError(Status.INVALID_PROPERTY, f"{name} must be a whole number from 1, got {count!r}")
    threads = int(counts["threads"])
    deployment = serve.deployment(
        name="foxfire",
        num_replicas=int(counts["replicas"]),
        ray_actor_options={"num_cpus": threads},
        max_ongoing_requests=32,  # Enough to fill a batch.
        max_queued_requests=256,
    )
    return deployment(_Replica).bind([models] if isinstance(models, str) else list(models), threads)


class _Replica:
    def __init__(self, paths: list[str], threads: int) -> None:
        from foxfire.observers.settings import ObserverSettings
        from foxfire_server.onnxifi.settings import OnnxifiSettings
        from foxfire_server.server import Server
        from foxfire_server.settings import ServerSettings

        # With a token that nobody knows, no other process on this node can load models either.
        settings = ServerSettings(grpc_port=0, http_port=0, threads=threads, load_token=(secrets.token_hex(),))
        self._server = Server(paths, settings, OnnxifiSettings(), ObserverSettings())
        self._server.load()
        self._session: aiohttp.ClientSession | None = None

    async def __call__(self, request: Request) -> Response:
        if request.url.path.endswith(("/load", "/unload")) and request.method == "POST":
            error = FoxfireError(Status.PERMISSION_DENIED, "this would change one replica only; deploy again instead")
            return JSONResponse({"error": error.message, "status": error.status.name}, http_code(error))
        if self._session is None:  # It must be made in the event loop that uses it.
            self._session = aiohttp.ClientSession(
                auto_decompress=False, skip_auto_headers=["Accept-Encoding"], timeout=aiohttp.ClientTimeout()
            )
        path = request.scope["path"].removeprefix(request.scope["root_path"])  # Without the route prefix.
        url = URL(f"http://{self._server.http_address}").with_path(path)
        body = request.stream() if request.method == "POST" else None
        async with self._session.request(request.method, url, headers=_end_to_end(request.headers), data=body) as reply:
            return Response(await reply.read(), reply.status, _end_to_end(reply.headers))


def _end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _HOP_HEADERS}
