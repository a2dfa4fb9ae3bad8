"""The metrics, the status page with the traces that it links to, and /openapi.json."""

from collections.abc import Callable, Sequence

from foxfire_server.door.access import Right
from foxfire_server.door.entrance import Door
from foxfire_server.door.http.routes import JSON_HEADERS, Answer, Ask, Route, RouteSet, json_answer
from foxfire_server.door.metrics import CONTENT_TYPE
from foxfire_server.repository.manager import Repository
from foxfire_server.status import openapi, page
from foxfire_server.status.measures import Measures


def with_description(protocols: Sequence[RouteSet]) -> list[RouteSet]:
    """A port's routes, and one more that describes them all."""

    def describe(_: Ask) -> Answer:
        return json_answer(openapi.describe(route for each in everything for route in each.routes))

    everything = [*protocols, RouteSet("/openapi.json", [_reading("/openapi.json", describe)])]
    return everything


def _reading(path: str, answer: Callable[[Ask], Answer]) -> Route:
    """One that gets through when the server is full, which is when it is needed."""
    return Route("GET", path, Right.INFER, answer, takes_place=False)


class StatusRoutes:
    """The page is served wherever the metrics are. `obstacle` says why the server is not ready, if it is not."""

    def __init__(
        self, door: Door, repository: Repository, measures: Measures, obstacle: Callable[[], str | None]
    ) -> None:
        self._door, self._repository, self._measures, self._obstacle = door, repository, measures, obstacle
        answers = {"/metrics": self._scrape, "/": self._page, "/status/traces/{number}": self._trace}
        self.routes = RouteSet("/metrics", [_reading(path, answer) for path, answer in answers.items()])

    def _scrape(self, _: Ask) -> Answer:
        return Answer([self._measures.metrics()], headers={"Content-Type": CONTENT_TYPE})

    def _page(self, ask: Ask) -> Answer:
        scheme = "https" if self._door.settings.tls_cert else "http"
        origin = f"{scheme}://{ask.visit.headers.get('Host', 'localhost')}"
        text = page.render(self._repository, self._measures.figures(), self._obstacle(), origin)
        return Answer([text.encode(errors="replace")], headers=page.HEADERS)

    def _trace(self, ask: Ask) -> Answer:
        text = ask.path["number"]
        number = int(text) if text.isascii() and text.isdecimal() and len(text) < 20 else 0  # No request has 0.
        answer = json_answer({"traceEvents": self._measures.trace(number)})
        name = f'attachment; filename="trace-{number}.json"'
        return answer._replace(headers={**JSON_HEADERS, "Content-Disposition": name})
