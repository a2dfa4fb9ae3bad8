"""What a decoder needs of a way to keep earlier tokens."""

from collections.abc import Sequence
from typing import Any, Protocol

from foxfire.host.manager import Network, Run

# The most tokens of a prompt in one step. More would make others wait longer for their next token, and gain little.
CHUNK_TOKENS = 240
# More generations at once would only slow each other down.
MAX_RUNNING = 64


class Cache(Protocol):
    """One generation's keys and values, of its first `length` tokens."""

    length: int

    def prepare(self, tokens: Sequence[int], most: int, **options: Any) -> Run:
        """The run that takes in the next of the generation's `tokens`: about `most`, if they can be split.

        Its one output is the logits that follow them. It raises NO_DEVICE_MEMORY if the cache cannot grow.
        """

    def commit(self) -> None:
        """Take note that the prepared run has succeeded."""

    def close(self) -> None: ...


class Caches(Protocol):
    """A loaded model. `context_limit` is what its graph allows, and `capacity` the tokens that its memory does."""

    network: Network
    context_limit: int | None

    @property
    def capacity(self) -> int: ...

    def open(self, tokens: Sequence[int], room: int) -> Cache:
        """A cache for `room` tokens, which may hold all but the last of `tokens`. It raises NO_DEVICE_MEMORY."""

    def close(self) -> None: ...
