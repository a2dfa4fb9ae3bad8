"""The routes under `/v1`."""

from collections.abc import Callable
from functools import partial

from foxfire_server.door.access import Right
from foxfire_server.door.entrance import Door
from foxfire_server.door.http.json_body import parse_object
from foxfire_server.door.http.routes import Answer, Ask, Route, RouteSet, StreamedAnswer, json_answer
from foxfire_server.door.visit import Visit
from foxfire_server.openai.completions import complete
from foxfire_server.openai.errors import error_form
from foxfire_server.openai.fields import Fields
from foxfire_server.openai.models import TextModels
from foxfire_server.openai.vectors import embeddings, rerank
from foxfire_server.repository.manager import Repository


def routes(door: Door, repository: Repository) -> RouteSet:
    models = TextModels(door, repository)

    def post(path: str, call: Callable[[TextModels, Fields, Visit], Answer | StreamedAnswer]) -> Route:
        def answer(ask: Ask) -> Answer | StreamedAnswer:
            return call(models, Fields(parse_object(ask.body, door.settings.max_json_bytes)), ask.visit)

        return Route("POST", path, Right.INFER, answer)

    listed = [
        Route("GET", "/v1/models", Right.INFER, lambda _: json_answer(models.describe_all())),
        Route("GET", "/v1/models/{model}", Right.INFER, lambda ask: json_answer(models.describe(ask.visit.model))),
        post("/v1/embeddings", embeddings),
        post("/v1/rerank", rerank),
        post("/v1/completions", partial(complete, is_chat=False)),
        post("/v1/chat/completions", partial(complete, is_chat=True)),
    ]
    return RouteSet("/v1", listed, error_form)
