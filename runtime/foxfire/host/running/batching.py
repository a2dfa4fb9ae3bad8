"""Joins requests so that they are computed as one, and splits the results again."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from foxfire.dtypes import Value, ValueSpec
from foxfire.errors import FoxfireError, Status
from foxfire.host.devices.device import DeviceContext
from foxfire.values import DeviceTensor, PlacedValue, move, view_along

# All the inputs of one run, its sequence's state among them.
RunInputs: TypeAlias = Mapping[str, Any]
# In tokens.
_SHORT_TEXT = 256


@dataclass(frozen=True)
class Batching:
    """Merge up to `max_batch_size` rows. A request waits up to `max_delay` seconds for others to join it.

    `in_place` is for a model that writes to an input, where its callers keep their state. A cancelled run then ends
    only when its batch does, so that its caller knows when that memory is free.
    """

    max_batch_size: int = 32
    max_delay: float = 0.0
    in_place: bool = False

    def __post_init__(self) -> None:
        if self.max_batch_size < 1 or not 0 <= self.max_delay <= 3600:
            message = f"batching needs a size of at least 1 and a delay from 0 to 3600 s, got {self}"
            raise FoxfireError(Status.INVALID_PROPERTY, message)


class Batcher(Protocol):
    """A way of joining a model's runs that changes none of their answers. A run that is alone is left as it is."""

    @property
    def settings(self) -> Batching: ...

    def classify(self, feed: RunInputs) -> tuple[int, Hashable | None]:
        """How much of `max_batch_size` a run takes, and a key that it shares with those it may join, or None."""

    def join(self, name: str, feeds: Sequence[RunInputs], context: DeviceContext) -> PlacedValue:
        """The batch's input `name`: on the host, or in a tensor that `context` allocated."""

    def split(self, name: str, value: PlacedValue, feeds: Sequence[RunInputs]) -> Sequence[PlacedValue]:
        """Each run's part of the batch's output `name`. They may be views."""


class StackedRows:
    """Joins along the first axis, for a model whose rows are proved independent."""

    def __init__(self, settings: Batching, inputs: Sequence[ValueSpec], defaults: Mapping[str, Value]) -> None:
        self.settings = settings
        self._stacked = [spec.name for spec in inputs if spec.required]
        self._defaults = dict(defaults)

    def classify(self, feed: RunInputs) -> tuple[int, Hashable | None]:
        shapes = [getattr(feed[name], "shape", ()) for name in self._stacked]
        rows = shapes[0][0] if shapes[0] else 1
        overrides = self._defaults and any(feed[name] is not value for name, value in self._defaults.items())
        if overrides or not rows or any(shape[:1] != (rows,) for shape in shapes):
            return rows, None
        return rows, tuple([shape[1:] for shape in shapes])

    def join(self, name: str, feeds: Sequence[RunInputs], context: DeviceContext) -> PlacedValue:
        if name in self._defaults:
            return self._defaults[name]
        parts = [feed[name] for feed in feeds]
        if all(type(part) is np.ndarray for part in parts):
            return np.concatenate(parts)
        return self._stack_on_device(name, feeds, context)

    def split(self, name: str, value: PlacedValue, feeds: Sequence[RunInputs]) -> Sequence[PlacedValue]:
        spans = self._spans(feeds)
        rows = spans[-1][1]
        if isinstance(value, list) and len(value) == rows:
            return [value[start:stop] for start, stop in spans]
        if isinstance(value, np.ndarray | DeviceTensor) and value.shape[:1] == (rows,):
            return [view_along(value, 0, start, stop) for start, stop in spans]
        raise FoxfireError(Status.MISMATCHING_SHAPE, f"output {name!r} does not have the batch's {rows} rows")

    def _stack_on_device(self, name: str, feeds: Sequence[RunInputs], context: DeviceContext) -> PlacedValue:
        memory, spans, first = context.device.memory, self._spans(feeds), feeds[0][name]
        stack = context.allocate((spans[-1][1], *first.shape[1:]), first.dtype)
        for feed, (start, stop) in zip(feeds, spans, strict=True):
            memory.copy(move(feed[name], memory), view_along(stack, 0, start, stop))
        return stack

    def _spans(self, feeds: Sequence[RunInputs]) -> list[tuple[int, int]]:
        rows = [feed[self._stacked[0]].shape[0] for feed in feeds]
        return list(itertools.pairwise(itertools.accumulate(rows, initial=0)))


class RaggedRows(StackedRows):
    """Also joins texts of different lengths, for a model that skips masked positions on the way to `outputs`.

    It fills the shorter ones up with zeros. The mask is then 0 there, so the model packs the tokens end to end.
    """

    def __init__(
        self, settings: Batching, inputs: Sequence[ValueSpec], defaults: Mapping[str, Value], outputs: Sequence[str]
    ) -> None:
        super().__init__(settings, inputs, defaults)
        self.outputs = frozenset(outputs)

    def classify_ragged(self, feed: RunInputs) -> tuple[int, Hashable | None]:
        """As `classify`, for a run whose answers more padding on the right would not change."""
        rows, key = self.classify(feed)
        shapes = [feed[name].shape for name in self._stacked]
        if key is None or not shapes[0][1] or any(shape[1] != shapes[0][1] for shape in shapes):
            return rows, key
        # The model's masks still grow with the square of the longest, so a long text joins only those that are close.
        size_class = (max(shapes[0][1], _SHORT_TEXT) - 1).bit_length()
        return rows, (size_class, *(shape[2:] for shape in shapes))

    def join(self, name: str, feeds: Sequence[RunInputs], context: DeviceContext) -> PlacedValue:
        parts = [feed[name] for feed in feeds]
        if name in self._defaults or all(part.shape[1] == parts[0].shape[1] for part in parts):
            return super().join(name, feeds, context)
        spans, longest = self._spans(feeds), max(part.shape[1] for part in parts)
        joined = np.zeros((spans[-1][1], longest, *parts[0].shape[2:]), parts[0].dtype)
        for part, (start, stop) in zip(parts, spans, strict=True):
            joined[start:stop, : part.shape[1]] = part
        return joined


class SteppedSequences(StackedRows):
    """Takes a step of several sequences whose states have one shape. It stacks the states where they are."""

    def __init__(
        self, settings: Batching, inputs: Sequence[ValueSpec], defaults: Mapping[str, Value], carried: Sequence[str]
    ) -> None:
        super().__init__(settings, inputs, defaults)
        self._carried = frozenset(carried)

    def join(self, name: str, feeds: Sequence[RunInputs], context: DeviceContext) -> PlacedValue:
        if name not in self._carried:
            return super().join(name, feeds, context)
        return self._stack_on_device(name, feeds, context)
