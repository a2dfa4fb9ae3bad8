"""A conversation as the text that a model was trained on. Its template runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

from foxfire.errors import FoxfireError, Status
from foxfire.text.extra import need
from foxfire.text.files import (
    SPECIAL_TOKENS,
    TEMPLATE,
    TEMPLATE_CONFIG,
    TOKENIZER_CONFIG,
    JsonObject,
    TextFiles,
    bad_file,
)

Message: TypeAlias = Mapping[str, Any]


def special_tokens(files: TextFiles) -> dict[str, str]:
    """Such as `eos_token`, by name."""
    tokens = {}
    for file in (SPECIAL_TOKENS, TOKENIZER_CONFIG):
        for name, value in files.settings(file).items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
    return tokens


class ChatTemplate:
    """It is given the variables, functions and tags that `transformers` gives it."""

    def __init__(self, files: TextFiles) -> None:
        file, source = _find_source(files)
        self._variables = {**special_tokens(files), "tools": None, "documents": None, "add_generation_prompt": True}
        self._knows_developer = "developer" in source
        environment = _environment()
        try:
            self._template = environment.from_string(source)
        except (need("jinja2").TemplateSyntaxError, RecursionError) as error:
            raise bad_file(file, f"line {getattr(error, 'lineno', 1)} of the chat template: {error}") from None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], most_characters: int) -> str:
        """Up to where the assistant's answer begins. It stops early once it is past `most_characters`."""
        if taken := variables.keys() & {"messages", "tools", "documents"}:
            raise FoxfireError(Status.INVALID_VALUE, f"the chat template's variable {min(taken)!r} cannot be set")
        # OpenAI's newer name for the system role, which most templates would print or drop.
        renamed = {} if self._knows_developer else {"developer": "system"}
        messages = [{**message, "role": renamed.get(message["role"], message["role"])} for message in messages]
        pieces, length = [], 0
        try:
            for piece in self._template.generate({**self._variables, **variables, "messages": messages}):
                pieces.append(piece)
                if (length := length + len(piece)) > most_characters:
                    break
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = " ".join(str(error).split())
            raise FoxfireError(
                Status.INVALID_VALUE, f"the model's chat template refused the messages: {cause}"
            ) from None
        return "".join(pieces)


def _find_source(files: TextFiles) -> tuple[str, str]:
    """The file that holds the template, and its text."""
    if (text := files.text(TEMPLATE)) is not None:
        if not text.strip():
            raise bad_file(TEMPLATE, "it is empty")
        return TEMPLATE, text
    for file in (TOKENIZER_CONFIG, TEMPLATE_CONFIG):
        config = files.settings(file)
        if isinstance(named := config.get("chat_template"), list):
            entries = [JsonObject(file, each) for each in named]
            text = next((each.typed("template", str) for each in entries if each.get("name") == "default"), None)
        else:
            text = config.typed("chat_template", str)
        if text:
            return file, text
    message = f"the model has no chat template, in {TEMPLATE} or {TOKENIZER_CONFIG}; it can only complete a prompt"
    raise FoxfireError(Status.INVALID_MODEL, message)


def _environment() -> Any:
    extensions = need("jinja2.ext")

    class GenerationTag(extensions.Extension):  # type: ignore[name-defined]
        """A tag that marks the assistant's words for training, and changes no text."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = need("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, extensions.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts keys."""
    allowed = {key: layout[key] for key in layout.keys() & {"separators", "sort_keys"}}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **allowed)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
