"""Has a route answer an admitted request, and reports the outcome."""

import asyncio
import contextlib
from collections.abc import Coroutine, Mapping
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire.tracing import TRACEPARENT
from foxfire_server.door.codes import http_code
from foxfire_server.door.entrance import Door
from foxfire_server.door.http.json_text import dump
from foxfire_server.door.http.routes import JSON_HEADERS, Answer, Ask, ErrorForm, Route, StreamedAnswer
from foxfire_server.door.http.sending import Sender
from foxfire_server.door.visit import Visit


class Responder:
    def __init__(
        self, door: Door, route: Route, error_form: ErrorForm, path: Mapping[str, str], visit: Visit, sender: Sender
    ) -> None:
        self.route, self.visit = route, visit
        self._door, self._error_form, self._path, self._sender = door, error_form, path, sender

    def respond(self, body: list[bytes]) -> Answer | None:
        """What to send, or None if it has been streamed. This empties `body`."""
        visit = self.visit
        TRACEPARENT.set(visit.headers.get("traceparent", ""))
        try:
            ask = Ask(self._path, b"".join(body), visit)
            body.clear()
            answer = self.route.answer(ask)
            if isinstance(answer, StreamedAnswer):
                self._stream(answer)
                return None
            if self.route.takes_place:
                visit.hold_answer(sum(map(len, answer.pieces)))
        except Exception as error:
            return self.refuse(error)
        visit.succeed()
        return answer

    def refuse(self, cause: Exception) -> Answer:
        error = self.visit.fail(cause)
        code = http_code(error)
        headers = {**JSON_HEADERS, "WWW-Authenticate": "Bearer"} if code == 401 else JSON_HEADERS
        return Answer([dump(self._error_form(error, code))], code, headers)

    def _stream(self, answer: StreamedAnswer) -> None:
        """Raises only while an ordinary error can still be sent."""
        visit, sender = self.visit, self._sender
        try:
            with contextlib.closing(answer.pieces) as pieces:
                visit.take_place(self._door.budgets.streams)
                for piece in pieces:
                    visit.hold_answer(len(piece))
                    self._wait_for(self._write(answer, piece))
                self._wait_for(self._write(answer, b""))  # There may have been no piece to send the headers with.
        except Exception as cause:
            if sender.response is None:
                raise
            error = visit.fail(cause)
            if answer.describe_error is None:
                self._wait_for(sender.break_off())
            else:
                with contextlib.suppress(FoxfireError):
                    self._wait_for(self._write(answer, answer.describe_error(error)))
        else:
            visit.succeed()

    async def _write(self, answer: StreamedAnswer, piece: bytes) -> None:
        self.visit.check_present()
        if self._sender.response is None:
            await self._sender.begin(200, answer.headers)
        await self._sender.write([piece])

    def _wait_for(self, step: Coroutine[Any, Any, None]) -> None:
        try:
            asyncio.run_coroutine_threadsafe(step, self._sender.loop).result()
        except ConnectionError:
            raise FoxfireError(Status.CANCELLED, "the client has left") from None
