"""Runs a Function for a caller, who keeps the inputs and owns the outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from foxfire.backends.interpreter.blas import blas_threads
from foxfire.backends.interpreter.program import Program
from foxfire.context import RunContext
from foxfire.dtypes import Value
from foxfire.graph.function import Function
from foxfire.kernels.binding import read_only
from foxfire.limits import check_tensor_size


class InterpretedFunction:
    def __init__(self, function: Function, threads: int) -> None:
        self._program = Program(function.graph, function)
        self._inputs = [spec.name for spec in function.inputs]
        self._outputs = {spec.name: slot for spec, slot in zip(function.outputs, self._program.outputs, strict=True)}
        self._threads = threads

    def run(self, inputs: Mapping[str, Value], outputs: Sequence[str], context: RunContext) -> dict[str, Value]:
        # Weights are read-only too, so a result that is writable shares no memory with either.
        values = [read_only(inputs[name]) for name in self._inputs]
        with blas_threads(self._threads):
            results = self._program.run(values, context, tuple(self._outputs[name] for name in outputs))
        handed_out: set[int] = set()
        return {name: owned(result, handed_out) for name, result in zip(outputs, results, strict=True)}


def owned(value: Value, handed_out: set[int]) -> Value:
    """`value`, copied unless it is all of a buffer that this run made and that no other output uses."""
    if isinstance(value, list):
        return [owned(each, handed_out) for each in value]
    if not isinstance(value, np.ndarray):
        return dict(value) if isinstance(value, dict) else value
    buffer = value if value.base is None else value.base
    whole = isinstance(buffer, np.ndarray) and buffer.flags.owndata and buffer.nbytes == value.nbytes
    if whole and value.flags.writeable and value.flags.c_contiguous and id(buffer) not in handed_out:
        handed_out.add(id(buffer))
        return value
    check_tensor_size(value.shape, value.itemsize)  # A broadcast view takes no memory until now.
    return value.copy()
