"""Runs a model on sample data, and shows every value on the way."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import rich.console
import rich.progress

from foxfire.backends.interpreter import BoundNode
from foxfire.context import RunContext
from foxfire.dtypes import Value, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, reads
from foxfire.graph.rows import why_not_batchable
from foxfire.host.binder import Binder

Feed: TypeAlias = Mapping[str, Any]
Samples: TypeAlias = Feed | Iterable[Feed]

# A batch of samples has about this many input elements, which bounds the memory that a run takes.
_BATCH_ELEMENTS = 1 << 16
_MAX_BATCH_ROWS = 16


def is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def feeds(function: Function, samples: Samples, progress: str | None) -> Iterator[Feed]:
    """The inputs of each run. `progress` is the title of a bar on standard error."""
    is_batchable = why_not_batchable(function) is None
    given: Iterable[Any] = [samples] if isinstance(samples, Mapping | np.ndarray) else samples
    runs: Iterable[Feed] = (run for feed in given for run in _split(function, feed, is_batchable))
    if isinstance(given, list | tuple):  # Slices take no memory, and the bar can know its end.
        runs = list(runs)
    if progress:
        runs = rich.progress.track(runs, progress, console=rich.console.Console(stderr=True))
    count = 0
    for count, run in enumerate(runs, 1):  # noqa: B007
        yield run
    if not count:
        raise FoxfireError(Status.INVALID_VALUE, "there are no samples")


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


class Runner:
    """Interprets a Function as it stands, holding each value only until its last reader has run."""

    def __init__(self, function: Function) -> None:
        self._graph = graph = function.graph
        self._binder = Binder(function.inputs, function.outputs, function.defaults)
        codes = {spec.name: spec.declared.code for spec in function.inputs if spec.declared.kind == "tensor"}
        self._floats = {name: numpy_type(code) for name, code in codes.items() if ir.DataType(code).is_floating_point()}
        self._nodes = [(node, reads(node), BoundNode(node, function)) for node in graph]
        self._last_readers = {value: node for node, values, _ in self._nodes for value in values}
        self._constants = {
            value: value.const_value.numpy() for value in graph.initializers.values() if value.const_value
        }

    def values(self, feed: Feed) -> Iterator[tuple[str, Value]]:
        """Each input and each node's results, by name. Floats are given the precision that the model takes."""
        converted = {name: feed[name].astype(dtype) for name, dtype in self._floats.items() if is_float(feed.get(name))}
        inputs = self._binder.bind_inputs({**feed, **converted})
        yield from inputs.items()
        held = self._constants | {value: inputs[str(value.name)] for value in self._graph.inputs}
        for node, sources, call in self._nodes:
            for value, result in zip(node.outputs, call([held[each] for each in sources], RunContext()), strict=True):
                yield str(value.name), result
                if value in self._last_readers:
                    held[value] = result
            for value in sources:
                if self._last_readers[value] is node:
                    held.pop(value, None)
