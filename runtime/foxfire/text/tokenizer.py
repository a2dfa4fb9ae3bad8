"""Text to token ids and back, at a cost that is bounded by the model's limit and not by the text."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple

from foxfire.errors import FoxfireError, Status
from foxfire.text.extra import need
from foxfire.text.files import TOKENIZER, TextFiles, bad_file

UNSTATED_LIMIT = 8192  # Tokens, for a model that does not say how many it takes.

_USUAL_CHARACTERS = 8  # More than a token has in ordinary text.
_MOST_CHARACTERS = 128  # For each token of the limit. Blanks and unknown words can make a long text few tokens.
_UNSETTLED_TOKENS = 128  # At the end of a text that is cut short, which what follows could change.
_QUICK_CHARACTERS = 2000  # About a millisecond's work.


class TooLongError(FoxfireError):
    """The text is past the model's limit."""

    def __init__(self, message: str) -> None:
        super().__init__(Status.INVALID_SIZE, message)


class Tokens(NamedTuple):
    """`types` tell the two texts of a pair apart."""

    ids: list[int]
    types: list[int]


class Frame:
    """The special tokens that go before, between and after one text or two."""

    def __init__(self, example: Tokens, texts: Sequence[list[int]]) -> None:
        """`example` is `texts` in this frame."""
        self._gaps: list[Tokens] = []
        self._text_types: list[int] = []
        ids, types = example
        for text in texts:
            start = next((i for i in range(len(ids)) if text and ids[i : i + len(text)] == text), None)
            if start is None:
                raise bad_file(TOKENIZER, "its post_processor does not keep the tokens of a text together")
            self._gaps.append(Tokens(ids[:start], types[:start]))
            self._text_types.append(types[start])
            ids, types = ids[start + len(text) :], types[start + len(text) :]
        self._gaps.append(Tokens(ids, types))
        self.size = sum(len(gap.ids) for gap in self._gaps)
        self.opening, self.closing = self._gaps[0].ids, ids

    def around(self, *texts: list[int]) -> Tokens:
        ids, types = map(list, self._gaps[0])
        for text, text_type, gap in zip(texts, self._text_types, self._gaps[1:], strict=True):
            ids += text + gap.ids
            types += [text_type] * len(text) + gap.types
        return Tokens(ids, types)


class Tokenizer:
    """It ignores the padding and truncation in its file, which are whatever its last user had set."""

    def __init__(self, files: TextFiles) -> None:
        library, text = need("tokenizers"), files.text(TOKENIZER)
        try:
            tokenizer = library.Tokenizer.from_str(text)
            if hasattr(tokenizer, "compile"):  # From 1.0. Before transformers takes that, many have 0.x installed.
                tokenizer.padding = tokenizer.truncation = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_padding()
                tokenizer.no_truncation()
        except Exception as error:  # The library raises plain Exceptions.
            raise bad_file(TOKENIZER, error) from None
        self._tokenizer = tokenizer
        self.vocabulary_size: int = tokenizer.get_vocab_size()
        self.decode: Callable[[Sequence[int]], str] = partial(tokenizer.decode, skip_special_tokens=True)

    @cached_property
    def single(self) -> Frame:
        return Frame(self._framed(self._example), [self._encode(self._example)])

    @cached_property
    def pair(self) -> Frame:
        return Frame(self._framed((self._example, self._example)), [self._encode(self._example)] * 2)

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def encode(self, text: str, limit: int, place: str) -> list[int]:
        """The ids without special tokens around them. If there are more than `limit`, the last may be left out."""
        if not isinstance(text, str):
            raise FoxfireError(Status.INVALID_VALUE, f"{place} must be a string, got {type(text).__name__}")
        enough = limit + _UNSETTLED_TOKENS
        length, most = enough * _USUAL_CHARACTERS, most_characters(limit)
        while True:
            try:
                ids = self._encode(text[:length])
            except UnicodeEncodeError as error:
                message = f"{place} is not valid Unicode: it has half of a surrogate pair at character {error.start}"
                raise FoxfireError(Status.INVALID_VALUE, message) from None
            except Exception as error:
                raise FoxfireError(Status.INVALID_VALUE, f"{place} cannot be tokenised: {error}") from None
            if length >= len(text) or len(ids) > enough:
                return ids
            if length == most:
                raise TooLongError(f"{place} has over {most} characters, and the model's limit is {limit} tokens")
            length = min(length * 4, most)

    def _encode(self, text: str) -> list[int]:
        text.encode()  # The library's own complaint about a surrogate does not name it.
        if len(text) <= _QUICK_CHARACTERS:
            return self._tokenizer.encode(text, add_special_tokens=False).ids
        # Only the call for a batch lets other threads run meanwhile.
        return self._tokenizer.encode_batch([text], add_special_tokens=False)[0].ids

    def _framed(self, texts: str | tuple[str, str]) -> Tokens:
        (encoding,) = (
            [self._tokenizer.encode(texts)] if isinstance(texts, str) else self._tokenizer.encode_batch([texts])
        )
        return Tokens(encoding.ids, encoding.type_ids)

    @cached_property
    def _example(self) -> str:
        """Some ordinary text that this tokenizer knows."""
        known = (self.decode([id]).strip() for id in reversed(range(self.vocabulary_size)))
        return next((text for text in known if text.isalnum()), "a")


def most_characters(limit: int) -> int:
    return (limit + _UNSETTLED_TOKENS) * _MOST_CHARACTERS


def checked_ids(ids: Sequence[Any], vocabulary_size: int, place: str) -> list[int]:
    """Token ids that a caller gave. A negative one would silently count from the end of the model's table."""
    for id in ids:
        if isinstance(id, bool) or not isinstance(id, Integral) or not 0 <= int(id) < vocabulary_size:
            message = f"{place} must be a string, or token ids from 0 to {vocabulary_size - 1}; it holds {id!r:.40}"
            raise FoxfireError(Status.INVALID_VALUE, message)
    return list(map(int, ids))


def too_long(place: str, limit: int) -> TooLongError:
    return TooLongError(f"{place} is longer than the model's limit of {limit} tokens; set truncate to have it cut")
