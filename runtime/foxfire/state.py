"""How a caller says which of a model's outputs are inputs of its next run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status


@dataclass(frozen=True, eq=False)
class Carried:
    """`output` is the `input` of a sequence's next run. Callers see neither, unless the output is `visible`.

    A sequence starts from `initial`, or else from the input's default, or else from zeros. With `appends_along`, the
    output holds only what the state gains along that axis. That need not be said of `output = Concat(input, new)`.
    """

    input: str
    output: str
    initial: Array | None = None
    appends_along: int | None = None
    visible: bool = False


# A mapping goes from each input to its output.
CarriedPairs: TypeAlias = Mapping[str, str] | Iterable[Carried]


def as_carried(pairs: CarriedPairs) -> list[Carried]:
    given = [Carried(*each) for each in pairs.items()] if isinstance(pairs, Mapping) else pairs
    listed = list(given) if isinstance(given, Iterable) else [given]
    for each in listed:
        if not (isinstance(each, Carried) and isinstance(each.input, str) and isinstance(each.output, str)):
            message = f"carried is a dict from inputs' names to outputs' names, or a list of Carried; got {each!r:.100}"
            raise FoxfireError(Status.INVALID_PROPERTY, message)
    return listed
