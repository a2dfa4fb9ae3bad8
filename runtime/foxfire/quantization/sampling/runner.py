"""Runs a model, and shows every value on the way."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from foxfire.backends.interpreter import BoundNode
from foxfire.context import RunContext
from foxfire.dtypes import Value, numpy_type
from foxfire.graph.function import Function, reads
from foxfire.host.binder import Binder
from foxfire.quantization.sampling.samples import Feed


def is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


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

    def outputs(self, feed: Feed) -> dict[str, Value]:
        """The outputs that are not constants."""
        names = {value.name for value in self._graph.outputs}
        return {name: value for name, value in self.values(feed) if name in names}
