"""Unique names for nodes and values."""

from collections.abc import Iterable


class Names:
    """Hands out each name once, and adds a number to one that is taken."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = set(taken)
        self._suffixes: dict[str, int] = {}

    def reserve(self, names: Iterable[str | None]) -> None:
        self._taken.update(names)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] = self._suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name
