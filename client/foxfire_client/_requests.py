"""Builds the requests of runs from what a caller passes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from foxfire.descriptors import Descriptor, Inputs, Outputs, as_inputs, as_outputs
from foxfire.dtypes import ValueSpec, ValueType, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.tracing import trace_level
from foxfire_proto import messages

_MAX_MILLISECONDS = 2**32 - 1


def write_io(request: Any, specs: Sequence[ValueSpec], inputs: Inputs, outputs: Outputs) -> None:
    declared = {spec.name: spec.declared for spec in specs}
    for index, given in enumerate(as_inputs(inputs)):
        by_position = specs[index].declared if not given.name and index < len(specs) else None
        try:
            messages.write_input(request.inputs.add(), _typed(given, by_position or declared.get(given.name)))
        except FoxfireError as error:
            raise error.within(f"input {given.name or index!r}") from None
    for wanted in as_outputs(outputs):
        messages.write_output_request(request.outputs.add(), wanted)


def _typed(given: Descriptor, declared: ValueType | None) -> Descriptor:
    """As in process, Python's own lists and numbers take a tensor's declared type if their values fit it."""
    plain = type(given.value) in (list, tuple, int, float, bool) and given.quantization is None
    if not plain or declared is None or declared.kind != "tensor" or not declared.code:
        return given
    dtype = numpy_type(declared.code)
    try:
        array = np.asarray(given.value, object if dtype.kind == "O" else None)
    except ValueError:
        raise FoxfireError(Status.MISMATCHING_SHAPE, "its rows differ in length") from None
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        array = converted if "float" in dtype.name or np.array_equal(converted, array) else array
    return replace(given, value=array)


def write_options(options: Any, priority: int, timeout: float | None, trace: bool | int, sequence: str) -> None:
    if not isinstance(priority, int) or abs(priority) >= 2**63:
        raise FoxfireError(Status.INVALID_VALUE, f"priority must be a 64-bit whole number, got {priority!r}")
    options.priority, options.timeout_ms, options.sequence = priority, milliseconds(timeout), sequence
    if trace:
        options.trace, options.trace_level = True, 0 if trace is True else trace_level(trace)


def milliseconds(seconds: float | None) -> int:
    """On the wire, 0 is no limit."""
    if seconds is None:
        return 0
    if not isinstance(seconds, int | float) or math.isnan(seconds):
        raise FoxfireError(Status.INVALID_VALUE, f"timeout must be a number of seconds, got {seconds!r}")
    return math.ceil(min(max(seconds * 1000, 1), _MAX_MILLISECONDS))


def deadline(seconds: float | None) -> float | None:
    """A call's own limit. It is a little later than the server's, whose message says more."""
    return None if seconds is None else milliseconds(seconds) / 1000 + 1
