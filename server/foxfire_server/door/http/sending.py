"""Sends an answer no faster than its client reads it."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence

from aiohttp import web

from foxfire_server.door.entrance import Door
from foxfire_server.door.http.routes import Answer

_WRITE_BYTES = 1 << 20  # What the transport may have to copy and keep, for each connection.


class Sender:
    """For one request, on the port's own thread. Its calls raise ConnectionError if the client has left or stalls."""

    def __init__(self, door: Door, request: web.Request) -> None:
        self.response: web.StreamResponse | None = None  # Set once the headers may have gone.
        self._door, self._request = door, request
        self.loop = asyncio.get_running_loop()

    async def send(self, answer: Answer) -> web.StreamResponse:
        size = sum(map(len, answer.pieces))
        if size <= _WRITE_BYTES:
            self.response = web.Response(body=b"".join(answer.pieces), status=answer.status, headers=answer.headers)
            await self.response.prepare(self._request)
        else:
            await self.begin(answer.status, {**answer.headers, "Content-Length": str(size)})
            await self.write(answer.pieces)
        return await self.end()

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.response = web.StreamResponse(status=status, headers=headers)
        await self.response.prepare(self._request)

    async def write(self, pieces: Sequence[bytes]) -> None:
        assert self.response is not None
        try:
            for part in _parts(pieces):
                self._door.stalls.allow(self._door.settings.max_stall_seconds, self._cut_off)
                await self.response.write(part)
                await asyncio.sleep(0)  # A quick reader never makes it wait, and probes share this thread.
        finally:
            self._door.stalls.forget(self._cut_off)

    async def end(self) -> web.StreamResponse:
        assert self.response is not None
        self._door.stalls.allow(self._door.settings.max_stall_seconds, self._cut_off)
        try:
            await self.response.write_eof()
        finally:
            self._door.stalls.forget(self._cut_off)
        return self.response

    async def break_off(self) -> None:
        self._abort()

    def _cut_off(self) -> None:
        self.loop.call_soon_threadsafe(self._abort)

    def _abort(self) -> None:
        if (transport := self._request.transport) is not None:
            transport.abort()


def _parts(pieces: Sequence[bytes]) -> Iterator[memoryview]:
    for piece in pieces:
        for start in range(0, len(piece), _WRITE_BYTES):
            yield memoryview(piece)[start : start + _WRITE_BYTES]
