"""Reads an HTTP body within the server's limits."""

import asyncio
import zlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.budgets import Budget
from foxfire_server.open_inference.rest_codec import WINDOW_BITS, too_large

SILENCE_SECONDS = 60
_PIECE_BYTES = 1 << 20


class Body:
    """Its bytes count against `budget` from when they arrive or are decompressed, until `release`."""

    def __init__(self, budget: Budget, max_bytes: int) -> None:
        self._budget, self._max_bytes = budget, max_bytes
        self._pieces: list[bytes] = []
        self._held = 0

    async def read(self, request: web.Request) -> bytes:
        encoding = request.headers.get("Content-Encoding", "identity").strip().lower() or "identity"
        if encoding not in ("identity", *WINDOW_BITS):
            raise FoxfireError(Status.UNSUPPORTED_PROPERTY, f"Content-Encoding {encoding!r} is not gzip or deflate")
        self._check_size(request.content_length or 0)
        try:
            if encoding == "identity":
                while piece := await _receive(request):
                    self._keep(piece)
            else:
                await self._inflate(request, WINDOW_BITS[encoding])
        except zlib.error as error:
            raise FoxfireError(Status.INVALID_VALUE, f"the body is not {encoding} data: {error}") from None
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)

    def release(self) -> None:
        self._budget.give_back(self._held)

    async def _inflate(self, request: web.Request, window_bits: int) -> None:
        inflater = zlib.decompressobj(window_bits)
        while data := await _receive(request):
            while piece := inflater.decompress(data, _PIECE_BYTES):
                self._keep(piece)
                data = inflater.unconsumed_tail
                await asyncio.sleep(0)  # A small body may inflate for long, and health checks share this thread.
            if inflater.unused_data:
                raise zlib.error("more follows its end")
            self._check_size(request.content.total_bytes)
        if not inflater.eof and request.content.total_bytes:
            raise zlib.error("it is cut off")

    def _keep(self, piece: bytes) -> None:
        self._check_size(self._held + len(piece))
        self._budget.take(len(piece))
        self._held += len(piece)
        self._pieces.append(piece)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise too_large("the body", "max_message_bytes", self._max_bytes)


async def _receive(request: web.Request) -> bytes:
    """The next piece, or nothing at the end."""
    try:
        if request.content.is_eof():
            return request.content.read_nowait()
        async with asyncio.timeout(SILENCE_SECONDS):
            return await request.content.readany()
    except TimeoutError:
        raise FoxfireError(Status.DEADLINE_EXCEEDED, f"no more of the body came for {SILENCE_SECONDS} s") from None
    except (HttpProcessingError, web.RequestPayloadError, ConnectionError) as error:
        raise FoxfireError(Status.INVALID_SIZE, f"the body is broken off: {' '.join(str(error).split())}") from None
