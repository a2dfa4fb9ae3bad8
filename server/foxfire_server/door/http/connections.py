"""Accepts HTTP connections, and keeps their number within a limit by closing those that have been idle longest."""

import asyncio
import contextlib
import errno
import os
import socket
import ssl
import time
from collections.abc import Callable

from foxfire_server.door import listening
from foxfire_server.door.budgets import busy
from foxfire_server.door.entrance import Door

_ACCEPTS_AT_ONCE = 16
_GRACE_SECONDS = 0.1  # A connection is not closed for another until it has had this long to begin a request.
_RETRY_SECONDS = 0.02


class _Socket(socket.socket):
    """It tells when it is closed, which asyncio does not for a connection that never finished its TLS handshake."""

    on_close: Callable[["_Socket"], None]

    def close(self) -> None:
        self.on_close(self)
        super().close()


class Connections:
    """All of it runs on the port's own thread. A connection is idle unless it has a request that takes a place."""

    def __init__(self, door: Door, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._door, self._listener, self._tls = door, listener, tls
        self._limit = listening.connection_limit(door.settings)
        self._open: dict[int, _Socket] = {}
        self._idle_since: dict[_Socket, float] = {}  # The longest idle comes first.
        self._handshakes: set[asyncio.Task[None]] = set()
        self._spare: int | None = None  # A descriptor to give up, when something else has used all the others.
        self._accepting = False
        door.metrics.http_connections.set_function(lambda: len(self._open))

    def start(self, make_protocol: Callable[[], asyncio.Protocol]) -> None:
        self._loop, self._make_protocol, self._accepting = asyncio.get_running_loop(), make_protocol, True
        self._listener.setblocking(False)
        self._resume()

    def stop(self) -> None:
        self._accepting = False
        self._loop.remove_reader(self._listener)
        self._listener.close()
        self._give_up_spare()

    def begin_request(self, transport: asyncio.Transport | None) -> None:
        """Some of the limit is kept from requests, so that a probe always finds a place or an idle connection."""
        if len(self._open) - len(self._idle_since) >= self._limit - max(self._limit // 8, 1):
            raise busy("max_connections", self._limit)
        if (connection := self._find(transport)) is not None:
            self._idle_since.pop(connection, None)

    def end_request(self, transport: asyncio.Transport | None) -> None:
        if (connection := self._find(transport)) is not None:
            self._idle_since.pop(connection, None)
            self._idle_since[connection] = time.monotonic()

    def _find(self, transport: asyncio.Transport | None) -> _Socket | None:
        wrapper = None if transport is None else transport.get_extra_info("socket")
        return None if wrapper is None else self._open.get(wrapper.fileno())

    def _accept(self) -> None:
        self._limit = listening.connection_limit(
            self._door.settings
        )  # The process's own limit can change while it runs.
        for _ in range(_ACCEPTS_AT_ONCE):
            if len(self._open) > self._limit:
                if self._displace_one():
                    continue
                self._pause()
                return
            try:
                accepted, _address = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    if self._give_up_spare():
                        continue
                    self._displace_one()
                self._pause()
                return
            self._adopt(accepted)

    def _adopt(self, accepted: socket.socket) -> None:
        connection = _Socket(accepted.family, accepted.type, accepted.proto, accepted.detach())
        connection.on_close = self._on_close
        self._open[connection.fileno()], self._idle_since[connection] = connection, time.monotonic()
        handshake = self._loop.create_task(self._shake_hands(connection))
        self._handshakes.add(handshake)
        handshake.add_done_callback(self._handshakes.discard)

    async def _shake_hands(self, connection: _Socket) -> None:
        with contextlib.suppress(OSError):  # The client has left or does not speak TLS, and asyncio has closed it.
            await self._loop.connect_accepted_socket(self._make_protocol, connection, ssl=self._tls)

    def _displace_one(self) -> bool:
        connection, since = next(iter(self._idle_since.items()), (None, 0.0))
        if connection is None or time.monotonic() - since < _GRACE_SECONDS:
            return False
        self._forget(connection)
        self._door.metrics.displaced_connections.inc()
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)  # Its transport sees the end, and closes it.
        return True

    def _forget(self, connection: _Socket) -> None:
        self._open.pop(connection.fileno(), None)
        self._idle_since.pop(connection, None)

    def _on_close(self, connection: _Socket) -> None:
        self._forget(connection)
        if self._spare is None:
            self._loop.call_soon(self._take_spare)

    def _pause(self) -> None:
        self._loop.remove_reader(self._listener)
        self._loop.call_later(_RETRY_SECONDS, self._resume)

    def _resume(self) -> None:
        if self._accepting:
            self._take_spare()
            self._loop.add_reader(self._listener, self._accept)

    def _take_spare(self) -> None:
        if self._spare is None and self._accepting:
            with contextlib.suppress(OSError):
                self._spare = os.open(os.devnull, os.O_RDONLY)

    def _give_up_spare(self) -> bool:
        spare, self._spare = self._spare, None
        if spare is not None:
            os.close(spare)
        return spare is not None
