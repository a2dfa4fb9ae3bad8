"""The HTTP port. One thread speaks HTTP and answers probes; each admitted request is worked on in a pool."""

import asyncio
import contextlib
import functools
import logging
import socket
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.access import Right, UnauthenticatedError
from foxfire_server.door.codes import http_code, shorten
from foxfire_server.open_inference import rest_codec
from foxfire_server.open_inference.core import Core
from foxfire_server.open_inference.rest_body import Body
from foxfire_server.open_inference.rest_routes import Answer, Ask, Route, Routes

_IDLE_SECONDS = 630  # Above the idle time of common load balancers, so that it is they who close.


class _Departure:
    """Cancels a request's run if its client leaves, whichever of the two comes first."""

    def __init__(self) -> None:
        self._cancel: Callable[[], None] | None = None
        self._left = False

    def on_leave(self, cancel: Callable[[], None]) -> bool:
        self._cancel = cancel
        return not self._left

    def leave(self) -> None:
        self._left = True
        if self._cancel is not None:
            self._cancel()


class RestServer:
    """It serves from when it is made."""

    def __init__(self, core: Core, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._core = core
        self._pool = ThreadPoolExecutor(core.requests.limit, "foxfire-rest")
        application = web.Application(middlewares=[self._report_failures])
        for route in Routes(core):
            path = route.path.replace("}", ":[^/]+}")  # The default pattern leaves out names with braces.
            application.router.add_route(route.method, path, functools.partial(self._handle, route))
        logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
        self._runner = web.AppRunner(
            application,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            keepalive_timeout=_IDLE_SECONDS,
        )
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="foxfire-http", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start(listener, tls), self._loop).result()

    def stop(self, grace: float) -> None:
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(asyncio.wait_for(self._runner.cleanup(), grace), self._loop).result()

    async def _start(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listener, ssl_context=tls, backlog=socket.SOMAXCONN).start()

    @web.middleware
    async def _report_failures(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = {}
        try:
            return await handler(request)
        except web.HTTPMethodNotAllowed as refusal:
            headers["Allow"] = refusal.headers["Allow"]
            code, error = 405, FoxfireError(Status.INVALID_NAME, f"this route takes {headers['Allow']}")
        except web.HTTPNotFound:
            code, error = 404, FoxfireError(Status.INVALID_NAME, f"there is no route {request.path!r}; see /v2")
        except Exception as cause:
            error = self._core.metrics.failure(cause, request.path)
            code = http_code(error.status)
            if isinstance(error, UnauthenticatedError):
                code, headers["WWW-Authenticate"] = 401, "Bearer"
        body = rest_codec.dump({"error": shorten(error.message), "status": error.status.name})
        return web.Response(body=body, status=code, headers=headers, content_type="application/json")

    async def _handle(self, route: Route, request: web.Request) -> web.Response:
        departure, path = _Departure(), request.match_info
        ask = Ask(path.get("name", ""), path.get("version", ""), request.headers, b"", departure.on_leave)
        if route.right is Right.NONE:
            return _response(route.answer(ask))
        core = self._core
        self._authorize(route.right, request)
        # A scrape must get through when the server is full, since that is when it matters.
        place = 0 if route.path == "/metrics" else 1
        core.requests.take(place)
        body = Body(core.bytes, core.settings.max_message_bytes)
        try:
            work = self._loop.run_in_executor(
                self._pool if place else None, route.answer, ask._replace(body=await body.read(request))
            )
            try:
                return _response(await asyncio.shield(work))
            except asyncio.CancelledError:
                departure.leave()
                await asyncio.gather(work, return_exceptions=True)  # Its place is taken until its thread is free.
                raise
        finally:
            body.release()
            core.requests.give_back(place)

    def _authorize(self, right: Right, request: web.Request) -> None:
        authorization = request.headers.get("Authorization")
        self._core.policy.require(right, authorization)
        # Any web page can make a browser post to loopback, but cannot hide that it did.
        if right is Right.LOAD and "Origin" in request.headers and authorization is None:
            raise FoxfireError(Status.PERMISSION_DENIED, "a web page needs a token to load or unload models")


def _response(answer: Answer) -> web.Response:
    return web.Response(body=answer.body, status=answer.status, headers=answer.headers)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each request that is not HTTP, and has told the client already."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))
