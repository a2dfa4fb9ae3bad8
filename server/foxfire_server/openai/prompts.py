"""What a request for a completion or a chat asks for."""

from dataclasses import dataclass, replace
from typing import Any

from foxfire.text.decoding import Sampling
from foxfire.text.generating import TextGenerator
from foxfire.text.pieces import MAX_STOPS
from foxfire_server.openai.errors import FieldError
from foxfire_server.openai.fields import Fields, Neutral, is_array, items, of_kind, texts_or_ids

MAX_CHOICES = 64  # Of all the prompts in one request.

_COMPLETION_TOKENS = 16  # OpenAI's default, where there is no chat whose turn would end.
_MAX_PARTS = 1024
_ROLES = ("system", "developer", "user", "assistant")
_IDLE = (
    *("user", "metadata", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_NEUTRAL: Neutral = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_k": [0, -1],
    "min_p": [0],
    "store": [False],
}
_NEUTRAL_IN_COMPLETIONS: Neutral = {**_NEUTRAL, "best_of": [1], "echo": [False], "suffix": [""]}
_NEUTRAL_IN_CHAT: Neutral = {
    **_NEUTRAL,
    "top_logprobs": [0],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "verbosity": ["medium"],
}


@dataclass(frozen=True)
class CompletionRequest:
    """`count` choices for each of the `prompts`, which are token ids."""

    prompts: list[list[int]]
    count: int
    max_tokens: int | None
    sampling: Sampling
    stop: str | list[str] | None

    def choices(self) -> list[tuple[list[int], Sampling]]:
        """With one seed, the choices of a prompt would all be the same."""
        seed = self.sampling.seed
        samplings = [replace(self.sampling, seed=None if seed is None else seed + i) for i in range(self.count)]
        return [(prompt, sampling) for prompt in self.prompts for sampling in samplings]


def read_completion(fields: Fields, generator: TextGenerator) -> CompletionRequest:
    request = _read_common(fields)
    texts = texts_or_ids(fields.raw("prompt", required=True), MAX_CHOICES // request.count, generator.limit, "prompt")
    fields.finish(_IDLE, _NEUTRAL_IN_COMPLETIONS)
    prompts = [generator.encode_prompt(text) for text in texts]
    room = max(generator.limit - max(map(len, prompts)), 1)
    return replace(request, prompts=prompts, max_tokens=request.max_tokens or min(_COMPLETION_TOKENS, room))


def read_chat(fields: Fields, generator: TextGenerator) -> CompletionRequest:
    request = _read_common(fields)
    listed = fields.raw("messages", required=True)
    variables = fields.optional("chat_template_kwargs", dict) or {}
    fields.finish(_IDLE, _NEUTRAL_IN_CHAT)
    listed = items(listed, generator.limit, "messages")
    messages = [_read_message(each, f"messages[{index}]") for index, each in enumerate(listed)]
    return replace(request, prompts=[generator.encode_chat(messages, variables)])


def _read_common(fields: Fields) -> CompletionRequest:
    """All but the prompts."""
    sampling = Sampling(
        fields.number("temperature", 1.0, most=2), fields.number("top_p", 1.0, most=1), fields.whole("seed", -(2**63))
    )
    older, newer = fields.whole("max_tokens"), fields.whole("max_completion_tokens")
    if (stop := fields.raw("stop")) is not None and not isinstance(stop, str):
        stop = [of_kind(each, str, "stop") for each in items(stop, MAX_STOPS, "stop")]
    return CompletionRequest([], fields.whole("n", most=MAX_CHOICES) or 1, newer or older, sampling, stop)


def _read_message(value: Any, field: str) -> dict[str, str]:
    fields = Fields(of_kind(value, dict, field), f"{field}.")
    role, name, content = fields.required("role", str), fields.optional("name", str), fields.raw("content")
    if role not in _ROLES:
        message = f"the role {role!r:.40} is not supported; '{field}.role' must be one of {', '.join(_ROLES)}"
        raise FieldError(f"{field}.role", message, "unsupported_value")
    # A client sends an earlier answer back as it came.
    fields.finish(["parsed"], {"tool_calls": [[]], "annotations": [[]]})
    field += ".content"
    if is_array(content):
        content = "\n".join(
            _read_part(each, f"{field}[{i}]") for i, each in enumerate(items(content, _MAX_PARTS, field))
        )
    return {"role": role, "content": of_kind(content, str, field), **({"name": name} if name else {})}


def _read_part(value: Any, field: str) -> str:
    fields = Fields(of_kind(value, dict, field), f"{field}.")
    if (kind := fields.required("type", str)) != "text":
        message = f"content of the type {kind!r:.40} is not supported; '{field}.type' must be 'text'"
        raise FieldError(f"{field}.type", message, "unsupported_value")
    text = fields.required("text", str)
    fields.finish(["cache_control", "prompt_cache_breakpoint"])
    return text
