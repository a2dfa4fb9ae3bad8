"""The served models as the text routes know them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire.text.files import TOKENIZER
from foxfire.text.tasks import TextTask
from foxfire_server.door.entrance import Door
from foxfire_server.door.visit import Visit
from foxfire_server.openai.errors import FieldError
from foxfire_server.repository.manager import Repository
from foxfire_server.repository.served import ServedModel
from foxfire_server.repository.text import ServedText

_NAMES_SHOWN = 20


class TextModels:
    """The highest version of each model that has a tokenizer."""

    def __init__(self, door: Door, repository: Repository) -> None:
        self._door, self._repository = door, repository

    def describe_all(self) -> dict[str, Any]:
        return {"object": "list", "data": [_describe(text) for text in self._texts().values()]}

    def describe(self, name: str) -> dict[str, Any]:
        return _describe(_text_of(self._repository.find(self._served_name(name))))

    def only_one_for(self, kind: type[TextTask]) -> str | None:
        """The name of the model of that kind, unless there are several or none."""
        names = [text.id for text in self._texts().values() if isinstance(text.task, kind)]
        return names[0] if len(names) == 1 else None

    @contextmanager
    def use(self, name: str, visit: Visit) -> Iterator[tuple[ServedModel, TextTask]]:
        """For one request, which is counted as the model's. A reload waits for it."""
        visit.model = name
        self._door.refuse_if_stopping()
        model = self._repository.acquire(self._served_name(name), "")
        try:
            visit.model = model.name
            visit.count_in(model.statistics, model.version)
            task = _text_of(model).task
            if isinstance(task, FoxfireError):
                raise FieldError("model", f"model {name!r} cannot serve text: {task.message}", "model_not_supported")
            yield model, task
        finally:
            self._repository.release(model)

    def _texts(self) -> dict[str, ServedText]:
        latest = {model.name: model.text for model in self._repository.serving()}
        return {name: text for name, text in latest.items() if text is not None}

    def _served_name(self, name: str) -> str:
        try:
            return self._repository.find(name).name
        except FoxfireError as error:
            texts = self._texts()
            found = [served for served, text in texts.items() if text.id == name]
            found = found or [served for served, text in texts.items() if name in text.aliases]
            if len(found) == 1:
                return found[0]
            if error.status is Status.BACKEND_UNAVAILABLE:
                raise
        known = ", ".join([text.id for text in texts.values()][:_NAMES_SHOWN]) or "none"
        raise FieldError("model", f"there is no model {name!r:.300}; the text models are: {known}", "model_not_found")


def _text_of(model: ServedModel) -> ServedText:
    if model.text is None:
        message = f"model {model.name!r} cannot serve text: it has no {TOKENIZER} in or above its folder"
        raise FieldError("model", message, "model_not_supported")
    return model.text


def _describe(text: ServedText) -> dict[str, Any]:
    entry = {"id": text.id, "object": "model", "created": text.created, "owned_by": "foxfire"}
    if isinstance(text.task, FoxfireError):
        return entry | {"task": None, "reason": text.task.message}
    return entry | {"task": text.task.task, "max_model_len": text.task.limit}
