"""`/v1/completions` and `/v1/chat/completions`, whole or as server-sent events."""

import time
import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from foxfire.errors import FoxfireError
from foxfire.text.generating import Completion, TextGenerator
from foxfire.text.tasks import as_task
from foxfire_server.door.codes import http_code
from foxfire_server.door.http.json_text import dump
from foxfire_server.door.http.routes import Answer, StreamedAnswer, json_answer
from foxfire_server.door.visit import Visit
from foxfire_server.openai.errors import error_form
from foxfire_server.openai.fields import Fields
from foxfire_server.openai.models import TextModels
from foxfire_server.openai.prompts import read_chat, read_completion
from foxfire_server.openai.work import Work

# The last keeps nginx from holding the events back.
_EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def complete(models: TextModels, fields: Fields, visit: Visit, *, is_chat: bool) -> Answer | StreamedAnswer:
    reply = _Reply(models, fields, visit, is_chat)
    streams = fields.optional("stream", bool)
    options = Fields(fields.optional("stream_options", dict) or {}, "stream_options.")
    includes_usage = bool(options.optional("include_usage", bool))
    options.finish(["include_obfuscation"], {"continuous_usage_stats": [False]})
    return StreamedAnswer(reply.events(includes_usage), _EVENT_HEADERS, _error_event) if streams else reply.whole()


class _Reply:
    def __init__(self, models: TextModels, fields: Fields, visit: Visit, is_chat: bool) -> None:
        self._models, self._fields, self._visit, self._is_chat = models, fields, visit, is_chat
        self._name = fields.required("model", str)
        id = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": id, "object": "text_completion", "created": int(time.time()), "model": self._name}
        self._count = 1  # Of choices for each prompt.

    def whole(self) -> Answer:
        with self._generating() as completions:
            texts = [each.text for each in completions]
        head = self._head | {"object": "chat.completion"} if self._is_chat else self._head
        contents: list[dict[str, Any]] = [
            {"message": {"role": "assistant", "content": text, "refusal": None}} if self._is_chat else {"text": text}
            for text in texts
        ]
        choices = [_choice(index, contents[index], each.finish_reason) for index, each in enumerate(completions)]
        return json_answer(head | {"choices": choices, "usage": self._usage(completions)})

    def events(self, includes_usage: bool) -> Generator[bytes, None, None]:
        """Nothing is sent before the first token, so that a refusal until then has its own HTTP status."""
        head: dict[str, Any] = self._head | {"object": "chat.completion.chunk"} if self._is_chat else self._head
        head = head | {"usage": None} if includes_usage else head

        def event(index: int, delta: dict[str, str], finish_reason: str | None = None) -> bytes:
            content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
            return _event(head | {"choices": [_choice(index, content, finish_reason)]})

        with self._generating() as completions:
            for index, completion in enumerate(completions):
                opening = event(index, {"role": "assistant", "content": ""}) if self._is_chat else b""
                for piece in completion:
                    yield opening + event(index, {"content": piece})
                    opening = b""
                yield opening + event(index, {}, completion.finish_reason)
        if includes_usage:
            yield _event(head | {"choices": [], "usage": self._usage(completions)})
        yield b"data: [DONE]\n\n"

    @contextmanager
    def _generating(self) -> Iterator[list[Completion]]:
        """Every choice, started. Those that have not finished when the block is left are cancelled."""
        with self._models.use(self._name, self._visit) as (model, task):
            generator = as_task(task, TextGenerator, self._name)
            request = (read_chat if self._is_chat else read_completion)(self._fields, generator)
            self._count, choices = request.count, request.choices()
            work, completions = Work(model, self._visit, len(choices)), []
            priority = model.queueing.default_options["priority"]
            try:
                for prompt, sampling in choices:
                    completion = generator.start(
                        prompt,
                        is_chat=self._is_chat,
                        max_tokens=request.max_tokens,
                        sampling=sampling,
                        stop=request.stop,
                        priority=priority,
                    )
                    completions.append(completion)
                    work.add(completion.generation)
                yield completions
            finally:
                work.cancel()
                work.end()

    def _usage(self, completions: Sequence[Completion]) -> dict[str, Any]:
        first_choices = completions[:: self._count]
        prompt = sum(each.prompt_tokens for each in first_choices)
        generated = sum(each.completion_tokens for each in completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.generation.cached_tokens for each in first_choices)},
        }


def _choice(index: int, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _event(value: object) -> bytes:
    """JSON's escapes keep it on one line."""
    return b"data: " + dump(value) + b"\n\n"


def _error_event(error: FoxfireError) -> bytes:
    return _event(error_form(error, http_code(error)))
