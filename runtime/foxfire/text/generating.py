"""Continues a prompt, or answers a conversation."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from foxfire.cache.sources import ModelSource
from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import HostManager
from foxfire.text.decoding import Decoder, Generation, Sampling
from foxfire.text.files import CONFIG, GENAI_CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, TextFiles, bad_file
from foxfire.text.pieces import Detokenizer, StopStrings
from foxfire.text.templates import ChatTemplate, Message, special_tokens
from foxfire.text.tokenizer import UNSTATED_LIMIT, Tokenizer, TooLongError, checked_ids, most_characters


class Completion:
    """Text that is being generated. Iterating gives it piece by piece, and `text` waits for all of it.

    `finish_reason` is None until the end, and then "stop" or "length". Leaving a loop over it early cancels it.
    """

    def __init__(
        self, generation: Generation, prompt_tokens: int, detokenizer: Detokenizer, stops: StopStrings
    ) -> None:
        self.generation = generation
        self.prompt_tokens = prompt_tokens
        self.completion_tokens = 0
        self.finish_reason: str | None = None
        self._pieces: list[str] = []
        self._unread = self._read(detokenizer, stops)

    def __iter__(self) -> Iterator[str]:
        try:
            for piece in filter(None, self._unread):
                self._pieces.append(piece)
                yield piece
        finally:
            self.cancel()
        if self.finish_reason is None:
            raise self.generation.error or FoxfireError(Status.CANCELLED, "the completion was cancelled")

    @property
    def text(self) -> str:
        for _ in self:
            pass
        return "".join(self._pieces)

    def cancel(self) -> None:
        """Stop generating and free the cache. It does nothing to one that has finished."""
        if self.finish_reason is None:
            self.generation.cancel()

    def _read(self, detokenizer: Detokenizer, stops: StopStrings) -> Iterator[str]:
        generation = self.generation
        for token in generation:
            self.completion_tokens += 1
            piece = stops.add(detokenizer.add(token))
            if stops.found:
                generation.stop()
                generation.wait()
                self.finish_reason = "stop"
                yield piece
                return
            yield piece
        self.completion_tokens, self.finish_reason = generation.generated, generation.finish_reason
        yield stops.held + detokenizer.rest()


class TextGenerator:
    """`limit` is the most tokens of a prompt and its completion together."""

    task = "completions"

    def __init__(
        self, host: HostManager, model: ModelSource, files: TextFiles, name: str, max_queue: int | None = None
    ) -> None:
        self._tokenizer = tokenizer = Tokenizer(files)
        self._frame = tokenizer.single
        self._template: ChatTemplate | FoxfireError
        try:
            self._template = ChatTemplate(files)
        except FoxfireError as error:  # It can still complete prompts.
            self._template = error
        turn_end = tokenizer.id_of(special_tokens(files).get("eos_token", ""))
        turn_ends = set() if turn_end is None else {turn_end}
        self._end_ids = _stated_end_ids(files) or turn_ends
        self._chat_end_ids = self._end_ids | turn_ends
        config, genai = files.settings(CONFIG), files.settings(GENAI_CONFIG).inner("model")
        config = config.inner("text_config") or config
        stated = genai.size("context_length") or config.size("max_position_embeddings") or config.size("n_positions")
        stated = stated or files.settings(TOKENIZER_CONFIG).size("model_max_length") or UNSTATED_LIMIT
        self.decoder = Decoder(host, model, name=name, context_limit=stated, config=config, max_queue=max_queue)
        self.limit: int = self.decoder.context_limit or stated

    def encode_prompt(self, prompt: str | Sequence[int]) -> list[int]:
        """A string gets the special tokens that the tokenizer adds, and ids are taken as they are."""
        if isinstance(prompt, str):
            return self._frame.around(self._tokenizer.encode(prompt, self.limit, "the prompt")).ids
        return checked_ids(
            prompt[: self.limit], self.decoder.vocabulary_size or self._tokenizer.vocabulary_size, "the prompt"
        )

    def encode_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
        if isinstance(self._template, FoxfireError):
            raise FoxfireError(Status.INVALID_MODEL, self._template.message)
        if not messages or not all(_is_message(each) for each in messages):
            message = "messages must be a list of one or more, each with the strings 'role' and 'content'"
            raise FoxfireError(Status.INVALID_VALUE, message)
        most = most_characters(self.limit)
        if sum(len(each["content"]) for each in messages) > most:
            raise self._too_long()
        return self._tokenizer.encode(self._template.render(messages, variables, most), self.limit, "the conversation")

    def start(
        self,
        prompt: list[int],
        *,
        is_chat: bool,
        max_tokens: int | None,
        sampling: Sampling,
        stop: str | Sequence[str] | None,
        priority: int = 0,
    ) -> Completion:
        """Without `max_tokens`, it may fill the model's context."""
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens > 0):
            raise FoxfireError(
                Status.INVALID_VALUE, f"max_tokens must be a whole number from 1, got {max_tokens!r:.40}"
            )
        room, stops = self.limit - len(prompt), StopStrings(stop)
        if room < 1:
            raise self._too_long()
        if max_tokens is not None and max_tokens > room:
            asked = f"the prompt's {len(prompt)} tokens and max_tokens of {max_tokens}"
            raise TooLongError(f"{asked} are more than the model's limit of {self.limit} tokens")
        # An answer is a text of its own. A completion goes on from its prompt, and so may begin with a space.
        detokenizer = Detokenizer(self._tokenizer.decode, () if is_chat else prompt)
        end_ids = self._chat_end_ids if is_chat else self._end_ids
        generation = self.decoder.start(
            prompt, max_tokens=max_tokens, end_ids=end_ids, sampling=sampling, priority=priority
        )
        return Completion(generation, len(prompt), detokenizer, stops)

    def _too_long(self) -> TooLongError:
        return TooLongError(f"the prompt leaves no room for an answer within the model's limit of {self.limit} tokens")


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _stated_end_ids(files: TextFiles) -> set[int]:
    for config in (
        files.settings(GENERATION_CONFIG),
        files.settings(GENAI_CONFIG).inner("model"),
        files.settings(CONFIG),
    ):
        if (stated := config.get("eos_token_id")) is not None:
            ids = stated if isinstance(stated, list) else [stated]
            if not all(type(each) is int for each in ids):
                raise bad_file(config.name, f"'eos_token_id' must be one or more token ids, got {stated!r:.40}")
            return set(ids)
    return set()
