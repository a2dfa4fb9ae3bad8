"""What a protocol hands to the HTTP port: routes, their answers, and the form of its errors."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from foxfire.errors import FoxfireError
from foxfire_server.door.access import Right
from foxfire_server.door.codes import shorten
from foxfire_server.door.http.json_text import dump
from foxfire_server.door.visit import Visit

JSON_HEADERS: Mapping[str, str] = {"Content-Type": "application/json"}


class Ask(NamedTuple):
    """`path` holds the parts that the route's path names. Those called `model` and `version` are in `visit` too."""

    path: Mapping[str, str]
    body: bytes
    visit: Visit


class Answer(NamedTuple):
    """The body is its `pieces`, one after another."""

    pieces: Sequence[bytes]
    status: int = 200
    headers: Mapping[str, str] = JSON_HEADERS


class StreamedAnswer(NamedTuple):
    """Each piece is sent as it comes, and the next is asked for only when the client has room for it.

    The generator runs on the request's thread, and is closed if the client leaves or stalls. A failure before its
    first piece is an ordinary error. A later one is sent as the piece that `describe_error` makes of it, or without
    that breaks the connection, so that a part is never taken for the whole.
    """

    pieces: Generator[bytes, None, None]
    headers: Mapping[str, str]
    describe_error: Callable[[FoxfireError], bytes] | None = None


class Route(NamedTuple):
    """One that needs no right is a probe. It is answered on the port's own thread, so it must be quick and whole.

    One that does not `take_place` gets through when the server is full, as a scrape must. It has no body.
    A request with a short body, whose visit `is_quick`, is answered on the port's thread.
    """

    method: str
    path: str
    right: Right
    answer: Callable[[Ask], Answer | StreamedAnswer]
    takes_place: bool = True
    is_quick: Callable[[Visit], bool] = lambda _: False


# From an error and its HTTP status to the JSON value of the body.
ErrorForm: TypeAlias = Callable[[FoxfireError, int], object]


def plain_error(error: FoxfireError, code: int) -> object:
    return {"error": shorten(error.message), "status": error.status.name}


class RouteSet(NamedTuple):
    """A protocol's routes. Its `error_form` also answers for the paths under `prefix` that are no route."""

    prefix: str
    routes: Sequence[Route]
    error_form: ErrorForm = plain_error


def json_answer(value: object, status: int = 200) -> Answer:
    return Answer([dump(value)], status)
