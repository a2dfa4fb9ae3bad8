"""Joins requests along their first axis, and splits the results again."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status


@dataclass(frozen=True)
class Batching:
    """Merge up to `max_batch_size` rows. A request waits up to `max_delay` seconds for others to join it."""

    max_batch_size: int = 32
    max_delay: float = 0.0

    def __post_init__(self) -> None:
        if self.max_batch_size < 1 or not 0 <= self.max_delay <= 3600:
            message = f"batching needs a size of at least 1 and a delay from 0 to 3600 s, got {self}"
            raise FoxfireError(Status.INVALID_PROPERTY, message)


@dataclass(frozen=True)
class Batcher:
    """Batching for a model whose rows are proved independent. The inputs that are not `stacked` have defaults."""

    settings: Batching
    stacked: tuple[str, ...]

    def classify(self, given: Mapping[str, object], inputs: Mapping[str, Value]) -> tuple[int, Hashable | None]:
        """A request's rows, and a key that it shares with those it may join; None if it must run alone."""
        shapes = [getattr(inputs[name], "shape", ()) for name in self.stacked]
        rows = shapes[0][0] if shapes[0] else 1
        if len(given) != len(shapes) or not rows or any(shape[:1] != (rows,) for shape in shapes):
            return rows, None
        return rows, tuple([shape[1:] for shape in shapes])

    def merge(self, requests: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
        stacks = {name: np.concatenate([request[name] for request in requests]) for name in self.stacked}
        return {**requests[0], **stacks}


def split(
    outputs: Mapping[str, Value], rows: Sequence[int], requested: Sequence[Sequence[str]]
) -> list[dict[str, Value]]:
    """Each request's own rows of the outputs it asked for, copied so that none holds or sees another's."""
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray | list) or getattr(value, "ndim", 1) == 0 or len(value) != sum(rows):
            raise FoxfireError(Status.MISMATCHING_SHAPE, f"output {name!r} does not have the batch's {sum(rows)} rows")
    spans = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return [
        {name: outputs[name][start:end].copy() for name in names}  # type: ignore[index]
        for (start, end), names in zip(spans, requested, strict=True)
    ]
