"""How a request tells the door that another worker has a hand in it. A lone server raises neither."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from foxfire.errors import FoxfireError


class OwnedElsewhereError(Exception):
    """Its sequence is in the worker `owner`. `pass_streamed` takes a stream's message there, with its Visit."""

    def __init__(self, owner: int, pass_streamed: Callable[[bytes, Any], Future[bytes]]) -> None:
        super().__init__(owner)
        self.owner, self.pass_streamed = owner, pass_streamed


class CountedElsewhereError(FoxfireError):
    """It failed in the worker that it was passed on to, which has counted and logged that."""
