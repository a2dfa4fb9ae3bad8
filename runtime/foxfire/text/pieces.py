"""Turns tokens into text as they come, and gives out only what can no longer change."""

from collections.abc import Callable, Sequence

from foxfire.errors import FoxfireError, Status

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # What the first bytes of a character are decoded as.
_CHARACTER_TOKENS = 4  # The most that one character can span.


class Detokenizer:
    """A token's text depends on those around it: it may be part of a character, or lose its space at the start.

    So it decodes a window that begins a little earlier, and gives out what the window's text has gained.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], earlier: Sequence[int] = ()) -> None:
        self._decode = decode
        windows = (list(earlier[-count:]) for count in range(_CHARACTER_TOKENS, 2 * _CHARACTER_TOKENS))
        self._window = next((each for each in windows if not decode(each).startswith(_INCOMPLETE)), list(earlier[-1:]))
        self._settled = len(self._window)  # Tokens of the window whose text has all been given out.
        self._given = len(decode(self._window))

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        gained, self._given = whole[self._given :], max(self._given, len(whole))
        if gained and whole == text:
            self._window = self._window[self._settled :]
            self._settled, self._given = len(self._window), len(self._decode(self._window))
        return gained

    def rest(self) -> str:
        """A character that the last tokens left unfinished, as the replacement character."""
        return self._decode(self._window)[self._given :]


class StopStrings:
    """Holds back the end of a text for as long as it could be the start of a stop string."""

    def __init__(self, stops: str | Sequence[str] | None) -> None:
        self._stops = [stops] if isinstance(stops, str) else list(stops or ())
        fit = all(isinstance(each, str) and len(each) <= MAX_STOP_CHARACTERS for each in self._stops)
        if not fit or len(self._stops) > MAX_STOPS:
            message = f"stop must be up to {MAX_STOPS} strings, of up to {MAX_STOP_CHARACTERS} characters each"
            raise FoxfireError(Status.INVALID_VALUE, message)
        self._stops = [each for each in self._stops if each]
        self.held = ""
        self.found = False

    def add(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self.held + piece
        if starts := [start for each in self._stops if (start := text.find(each)) >= 0]:
            self.found, self.held = True, ""
            return text[: min(starts)]
        open_ends = (i for i in range(len(text)) if any(each.startswith(text[i:]) for each in self._stops))
        end = next(open_ends, len(text))
        self.held = text[end:]
        return text[:end]
