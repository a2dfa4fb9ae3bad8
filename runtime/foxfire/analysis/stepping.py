"""What each step of a decoder is given. It holds no graph, so the cache can keep it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from foxfire.dtypes import Array


class Meaning(Enum):
    TOKENS = auto()
    POSITIONS = auto()
    MASK = auto()
    HAS_PAST = auto()
    LAST_POSITION = auto()
    TOTAL_LENGTH = auto()
    LOGITS_TO_KEEP = auto()


class StepInput(NamedTuple):
    """An input that each step must give. `shape` is for one sequence, with -1 where tokens are counted."""

    name: str
    meaning: Meaning
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class State(NamedTuple):
    """`shape` is that of one sequence before its first token. A cache of attention grows along `token_axis`."""

    input: str
    output: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    token_axis: int | None


@dataclass(frozen=True)
class DecoderInterface:
    """`takes_chunks` says that a prompt gives the same however it is split. Any model takes one whole, unless it
    `takes_one_token` at a time."""

    inputs: tuple[StepInput, ...]
    states: tuple[State, ...]
    logits: str
    vocabulary_size: int | None
    position_limit: int | None
    takes_one_token: bool
    takes_chunks: bool

    def named(self, meaning: Meaning) -> list[str]:
        return [each.name for each in self.inputs if each.meaning is meaning]

    def feed(self, tokens: Sequence[int], past: int) -> dict[str, Array]:
        """All inputs but the states, for `tokens` that follow `past` others."""
        total = past + len(tokens)
        contents: dict[Meaning, Any] = {
            Meaning.TOKENS: tokens,
            Meaning.POSITIONS: np.arange(past, total),
            Meaning.MASK: np.ones(total, bool),
            Meaning.HAS_PAST: past > 0,
            Meaning.LAST_POSITION: total - 1,
            Meaning.TOTAL_LENGTH: total,
            Meaning.LOGITS_TO_KEEP: 1,
        }
        feed = {}
        for name, meaning, dtype, shape in self.inputs:
            content = np.asarray(contents[meaning], dtype)
            feed[name] = np.broadcast_to(content, [content.size if dim < 0 else dim for dim in shape]).copy()
        return feed


class PackedInputs(NamedTuple):
    """The names of a packed decoder's inputs. All but the cache are int64."""

    tokens: str  # [token]
    positions: str  # [token]
    offsets: str  # [sequence + 1], where each one's tokens start.
    past: str  # [sequence]
    pages: str  # [sequence, page]
    cache: str  # [page, float]


class PagedLayout(NamedTuple):
    """Of a packed decoder."""

    inputs: PackedInputs
    page_floats: int
    context_limit: int
