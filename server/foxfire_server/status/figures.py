"""What the status page shows of a model's traffic. It passes through the workers' parent, which has no runtime."""

from collections.abc import Sequence
from typing import NamedTuple

from foxfire_server.door.recent import Pace, SlowRequest


class Figures(NamedTuple):
    """Of one version of a model. The slowest request comes first."""

    answered: int = 0
    failed: int = 0
    waiting: int = 0
    pace: Pace | None = None
    slow: Sequence[SlowRequest] = ()
