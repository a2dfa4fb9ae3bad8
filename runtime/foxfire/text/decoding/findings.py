"""What is learnt from a decoder's graph. The cache keeps it."""

from typing import NamedTuple

from foxfire.analysis.stepping import DecoderInterface, PagedLayout
from foxfire.errors import FoxfireError


class Findings(NamedTuple):
    """A model without a `layout` cannot be packed, because of the `obstacle`."""

    interface: DecoderInterface
    recodes_at: int | None
    layout: PagedLayout | None
    obstacle: str


def is_unsupported(error: FoxfireError) -> bool:
    """If packing fails so, the model may still run as it was exported."""
    return error.status.name.startswith("UNSUPPORTED")
