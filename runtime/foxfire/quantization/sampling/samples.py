"""Cuts sample data into the inputs of runs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np
import rich.console
import rich.progress

from foxfire.analysis.rows import why_not_batchable
from foxfire.dtypes import Array, ValueSpec
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function

T = TypeVar("T")
Feed: TypeAlias = Mapping[str, Any]
Samples: TypeAlias = Feed | Iterable[Feed]

# A batch of samples has about this many input elements, which bounds the memory that a run takes.
_BATCH_ELEMENTS = 1 << 16
_MAX_BATCH_ROWS = 16


def feeds(function: Function, samples: Samples, progress: str | None) -> Iterator[Feed]:
    """The inputs of each run. `progress` is the title of a bar on standard error."""
    is_batchable = why_not_batchable(function) is None
    given: Iterable[Any] = [samples] if isinstance(samples, Mapping | np.ndarray) else samples
    runs: Iterable[Feed] = (run for feed in given for run in _split(function, feed, is_batchable))
    if isinstance(given, list | tuple):  # Slices take no memory, and the bar can know its end.
        runs = list(runs)
    count = 0
    for count, run in enumerate(with_progress(runs, progress), 1):  # noqa: B007
        yield run
    if not count:
        raise FoxfireError(Status.INVALID_VALUE, "there are no samples")


def with_progress(steps: Iterable[T], title: str | None) -> Iterable[T]:
    return rich.progress.track(steps, title, console=rich.console.Console(stderr=True)) if title else steps


def sample_count(function: Function, run: Feed) -> int:
    """The length of the first axis that the inputs of a run share, or else 1."""
    lengths = {len(run[spec.name]) if np.ndim(run.get(spec.name, 0)) else 1 for spec in _sample_inputs(function)}
    return lengths.pop() if len(lengths) == 1 else 1


def token_mask(run: Feed) -> Array | None:
    """Where a run's [sample, position] are tokens and not padding, if an input such as attention_mask says so."""
    for name, given in run.items():
        if "mask" in name.lower() and "pad" not in name.lower() and np.ndim(given) == 2:
            mask = np.asarray(given)
            if np.isin(mask, (0, 1)).all() and mask.any(1).all():
                return mask.astype(bool)
    return None


def halves(function: Function, runs: Iterable[Feed]) -> tuple[list[Feed], list[Feed]]:
    """The samples dealt in turn into two sets. A run whose first axis is fixed stays whole."""
    is_free = not any(spec.shape and isinstance(spec.shape[0], int) for spec in _sample_inputs(function))
    parts: list[Feed] = []
    for run in runs:
        if is_free and sample_count(function, run) > 1:
            parts += [{**run, **{s.name: run[s.name][first::2] for s in _sample_inputs(function)}} for first in (0, 1)]
        else:
            parts.append(run)
    return parts[0::2], parts[1::2]


def _sample_inputs(function: Function) -> list[ValueSpec]:
    """Those whose first axis may run over samples. A scalar or a vector of fixed length is a setting, or one sample."""

    def is_single(spec: ValueSpec) -> bool:
        return spec.shape is not None and len(spec.shape) < 2 and all(isinstance(dim, int) for dim in spec.shape)

    return [
        spec for spec in function.inputs if spec.required and spec.declared.kind == "tensor" and not is_single(spec)
    ]


def _split(function: Function, feed: Feed, is_batchable: bool) -> Iterator[Feed]:
    if not isinstance(feed, Mapping):
        message = f"samples are a dict from input names to arrays, or a list of such, got {type(feed).__name__}"
        raise FoxfireError(Status.INVALID_VALUE, message)
    shapes = {spec.name: spec.shape for spec in function.inputs if spec.required and spec.shape is not None}
    if not feed or feed.keys() != shapes.keys() or not all(getattr(each, "ndim", 0) for each in feed.values()):
        yield feed
        return
    (rows, *others), (fixed, *unlike) = {len(each) for each in feed.values()}, {(*s, None)[0] for s in shapes.values()}
    if not others and all(each.ndim == len(shapes[name]) + 1 for name, each in feed.items()):
        yield from ({name: each[row, ...] for name, each in feed.items()} for row in range(rows))
        return
    if others:
        step = 0
    elif is_batchable:
        step = min(max(_BATCH_ELEMENTS * rows // (sum(each.size for each in feed.values()) or 1), 1), _MAX_BATCH_ROWS)
    else:
        step = fixed if isinstance(fixed, int) and not unlike else 0
    if not step:
        yield feed
        return
    yield from ({name: each[row : row + step] for name, each in feed.items()} for row in range(0, rows, step))
