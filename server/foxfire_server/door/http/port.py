"""One thread speaks HTTP, and answers probes and quick inferences. Every other request has a thread of its own."""

import asyncio
import contextlib
import functools
import logging
import socket
import ssl
from collections.abc import Callable, Sequence

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from foxfire.errors import FoxfireError, Status
from foxfire_server.door import listening
from foxfire_server.door.access import HostNames, Right
from foxfire_server.door.entrance import Door
from foxfire_server.door.http.body import BodyReader
from foxfire_server.door.http.connections import Connections
from foxfire_server.door.http.json_text import dump
from foxfire_server.door.http.loop import WorkingLoop
from foxfire_server.door.http.responder import Responder
from foxfire_server.door.http.routes import (
    JSON_HEADERS,
    Answer,
    ErrorForm,
    Route,
    RouteSet,
    plain_error,
)
from foxfire_server.door.http.sending import Sender
from foxfire_server.door.threads import StandingThreads, Work

_SCRAPE_THREADS = 2
_WORDLESS_FAULT = Answer([], 500)  # For when not even the error could be put into words.
_QUICK_BODY_BYTES = 16 << 10  # So much JSON takes about as long to read as a thread does to wake.


class HttpPort:
    """It serves the protocols' routes from when it is made."""

    def __init__(
        self, door: Door, protocols: Sequence[RouteSet], listener: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        self._door = door
        self._host_names = HostNames(listener.getsockname()[0], door.settings.allowed_host)
        self._connections = Connections(door, listener, tls)
        self._scrapes = StandingThreads("foxfire-scrapes", _SCRAPE_THREADS)
        application = web.Application(middlewares=[self._refuse_unknown_routes])
        self._protocols = protocols
        for protocol in self._protocols:
            for route in protocol.routes:
                path = route.path.replace("}", ":[^/]+}")  # The default pattern leaves out names with braces.
                handler = functools.partial(self._handle, route, protocol.error_form)
                application.router.add_route(route.method, path, handler)
        logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
        self._runner = web.AppRunner(
            application,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            keepalive_timeout=listening.IDLE_SECONDS,
            max_field_size=listening.MAX_HEADER_BYTES,
        )
        self._working = WorkingLoop(door.threads)
        self._loop = self._working.loop
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def stop(self, grace: float) -> None:
        self._loop.call_soon_threadsafe(self._connections.stop)
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(asyncio.wait_for(self._runner.cleanup(), grace), self._loop).result()

    async def _start(self) -> None:
        await self._runner.setup()
        assert self._runner.server is not None
        self._connections.start(self._runner.server)

    @web.middleware
    async def _refuse_unknown_routes(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (refusal := request.match_info.http_exception) is None:
            return await handler(request)
        headers = dict(JSON_HEADERS)
        if isinstance(refusal, web.HTTPMethodNotAllowed):
            headers["Allow"] = refusal.headers["Allow"]
            message = f"this route takes {headers['Allow']}"
        else:
            message = f"there is no route {request.path!r}; see {' or '.join(each.prefix for each in self._protocols)}"
        owners = [each for each in self._protocols if f"{request.path}/".startswith(f"{each.prefix}/")]
        error_form = max(owners, key=lambda each: len(each.prefix)).error_form if owners else plain_error
        body = dump(error_form(FoxfireError(Status.INVALID_NAME, message), refusal.status))
        return web.Response(body=body, status=refusal.status, headers=headers)

    async def _handle(self, route: Route, error_form: ErrorForm, request: web.Request) -> web.StreamResponse:
        visit, sender = self._door.open_visit(request.path, request.headers), Sender(self._door, request)
        visit.model, visit.version = request.match_info.get("model", ""), request.match_info.get("version", "")
        responder = Responder(self._door, route, error_form, request.match_info, visit, sender)
        try:
            answer = responder.respond([]) if route.right is Right.NONE else await self._admit(responder, request)
            return await (sender.end() if answer is None else sender.send(answer))
        except ConnectionError:
            raise asyncio.CancelledError from None  # As when aiohttp is the first to see that the client has left.
        finally:
            visit.leave()
            visit.release()
            self._connections.end_request(request.transport)

    async def _admit(self, responder: Responder, request: web.Request) -> Answer | None:
        route, visit, body = responder.route, responder.visit, []
        try:
            self._host_names.require(request.headers.get("Host"))
            self._door.admit(visit, route.right, takes_place=route.takes_place)
            if route.takes_place:
                self._connections.begin_request(request.transport)
                body = await BodyReader(self._door, request, visit).read()
            if begins_here := sum(map(len, body)) <= _QUICK_BODY_BYTES and route.is_quick(visit):
                hand_over: Callable[[Work], None] = self._working.submit
            else:
                hand_over = self._door.threads.claim() if route.takes_place else self._scrapes.submit
        except Exception as error:
            return responder.refuse(error)
        outcome: asyncio.Future[Answer | None] = self._loop.create_future()

        def settle(answer: Answer | None) -> None:
            visit.release()
            if not outcome.cancelled():
                outcome.set_result(answer)

        def work() -> None:
            answer: Answer | None = _WORDLESS_FAULT
            try:
                if begins_here:
                    self._working.begin_work()
                answer = responder.respond(body)
            except FoxfireError as refusal:
                answer = responder.refuse(refusal)
            finally:
                self._working.end_work(functools.partial(settle, answer))

        visit.retain()  # If the client leaves, its place stays taken until its thread is free.
        hand_over(work)
        return await outcome


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each request that is not HTTP, and has told the client already."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))
