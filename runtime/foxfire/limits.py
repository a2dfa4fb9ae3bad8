"""The process-wide limits of the runtime. docs/limits.md explains each."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, fields

from foxfire.errors import FoxfireError, Status

# Support, placement and shape analysis may read a constant of up to this many elements, and no larger one.
SMALL_TENSOR_ELEMENTS = 1024
# In each page of a packed decoder's keys and values.
PAGE_TOKENS = 64


@dataclass
class Limits:
    """Each starts from the variable FOXFIRE_<NAME>, and is an option of `foxfire serve`."""

    max_model_bytes: int = 16 << 30
    max_tensor_bytes: int = 4 << 30
    max_run_bytes: int = 8 << 30
    max_run_seconds: int = 600
    max_nodes: int = 1_000_000
    max_nesting: int = 32
    max_cached_plans: int = 256
    max_cache_bytes: int = 16 << 30

    def __post_init__(self) -> None:
        for field in fields(self):
            variable = f"FOXFIRE_{field.name.upper()}"
            if text := os.environ.get(variable):
                if not text.isdecimal():
                    raise FoxfireError(Status.INVALID_PROPERTY, f"{variable} must be a whole number, got {text!r}")
                setattr(self, field.name, int(text))


LIMITS = Limits()


def check_tensor_size(shape: Iterable[int], itemsize: int) -> None:
    """Refuse a tensor that is too large, before anything is allocated for it."""
    dims = [*map(int, shape)]
    if dims and min(dims) < 0:
        raise FoxfireError(Status.INVALID_SHAPE, f"shape {dims} has a negative dimension")
    size = math.prod(dims) * itemsize
    if size > LIMITS.max_tensor_bytes:
        raise FoxfireError(
            Status.NO_SYSTEM_MEMORY,
            f"a tensor of shape {dims} needs {size} bytes; the limit max_tensor_bytes is {LIMITS.max_tensor_bytes}",
        )
