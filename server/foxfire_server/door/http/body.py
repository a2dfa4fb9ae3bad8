"""Reads an HTTP body within the server's limits."""

import asyncio
import zlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.budgets import too_large
from foxfire_server.door.entrance import Door
from foxfire_server.door.visit import Visit

WINDOW_BITS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}
_PIECE_BYTES = 1 << 20


class BodyReader:
    """The visit holds the bytes from when they arrive or are decompressed."""

    def __init__(self, door: Door, request: web.Request, visit: Visit) -> None:
        self._door, self._request, self._visit = door, request, visit
        self._pieces: list[bytes] = []
        self._size = 0

    async def read(self) -> list[bytes]:
        encoding = self._request.headers.get("Content-Encoding", "identity").strip().lower() or "identity"
        if encoding not in ("identity", *WINDOW_BITS):
            raise FoxfireError(Status.UNSUPPORTED_PROPERTY, f"Content-Encoding {encoding!r} is not gzip or deflate")
        self._check_size(self._request.content_length or 0)
        try:
            if encoding == "identity":
                while piece := await self._receive():
                    self._keep(piece)
            else:
                await self._inflate(WINDOW_BITS[encoding])
        except zlib.error as error:
            raise FoxfireError(Status.INVALID_VALUE, f"the body is not {encoding} data: {error}") from None
        return self._pieces

    async def _inflate(self, window_bits: int) -> None:
        inflater, content = zlib.decompressobj(window_bits), self._request.content
        while data := await self._receive():
            while piece := inflater.decompress(data, _PIECE_BYTES):
                self._keep(piece)
                data = inflater.unconsumed_tail
                await asyncio.sleep(0)  # A small body may inflate for long, and health checks share this thread.
            if inflater.unused_data:
                raise zlib.error("more follows its end")
            self._check_size(content.total_bytes)
        if not inflater.eof and content.total_bytes:
            raise zlib.error("it is cut off")

    def _keep(self, piece: bytes) -> None:
        self._check_size(self._size + len(piece))
        self._visit.hold_request(len(piece))
        self._size += len(piece)
        self._pieces.append(piece)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._door.settings.max_message_bytes):
            raise too_large("the body", "max_message_bytes", limit)

    async def _receive(self) -> bytes:
        """The next piece, or nothing at the end."""
        content, seconds = self._request.content, self._door.settings.max_stall_seconds
        try:
            if content.is_eof():
                return content.read_nowait()
            async with asyncio.timeout(seconds):
                return await content.readany()
        except TimeoutError:
            message = f"no more of the body came; the limit max_stall_seconds is {seconds:g}"
            raise FoxfireError(Status.DEADLINE_EXCEEDED, message) from None
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError) as error:
            cause = " ".join(str(error).split())
            raise FoxfireError(Status.INVALID_SIZE, f"the body is broken off: {cause}") from None
