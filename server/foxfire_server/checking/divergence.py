"""Finds the first node at which two ways of computing a model part."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, all_graphs, needed_nodes, place, publish
from foxfire.host.manager import HostManager
from foxfire.operators.microsoft.blocks import asks_for_8_bit_input
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait
from foxfire_server.checking.comparison import TOLERANCE, relative_error

# Where activations are rounded to 8 or 16 bits, a last-bit difference before that can move one by a whole step.
COARSE_TOLERANCE = 0.1
# With precision=fast most networks are off by under 0.001, and those that magnify rounding by a few times that.
FAST_TOLERANCE = 0.01
_COARSE_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

Values = Mapping[str, Value]


@dataclass(frozen=True)
class Side:
    """A model, the devices that compute it, and its inputs."""

    function: Function
    devices: Sequence[str]
    inputs: Values
    threads: int | None = None

    def run(self, extra: Sequence[str] = ()) -> Values:
        """The outputs, and the values named in `extra`."""
        with HostManager(self.devices, threads=self.threads) as host:
            return host.add(_exposing(self.function, extra), name="compare").run(self.inputs)

    def is_rounded(self) -> bool:
        """Whether precision=fast affects some node."""
        with HostManager(self.devices, threads=self.threads) as host:
            is_fast = any(device.spec.options.get("precision") == "fast" for device in host.devices)
            return is_fast and bool(host.check(self.function).rounded_nodes)


@dataclass(frozen=True)
class Divergence:
    node: ir.Node
    value: str
    error: float

    def __str__(self) -> str:
        return f"{place(self.node)}, whose value {self.value!r} is off by {self.error:.2g}"


def error_between(got: Value, expected: Value) -> float:
    """As `relative_error`, but one side may hold its floats in another precision."""
    if isinstance(got, np.ndarray) and isinstance(expected, np.ndarray) and is_float(got) and is_float(expected):
        got, expected = got.astype(np.float64), expected.astype(np.float64)
    return relative_error(got, expected)


def is_float(value: Value) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def first_divergence(ours: Side, reference: Side, tolerance: float) -> Divergence | None:
    """The earliest of our nodes with a value, of the same name on both sides, that is off by over `tolerance`."""
    shared = _producers(reference.function)
    nodes = {name: node for name, node in _producers(ours.function).items() if name in shared}
    expected = reference.run(list(nodes))

    def divergence(name: str, got: Values) -> Divergence | None:
        if is_float(got[name]) != is_float(expected[name]):  # One model stores this value quantized.
            return None
        error = error_between(got[name], expected[name])
        return Divergence(nodes[name], name, error) if error > tolerance else None

    got = ours.run(list(nodes))
    found = next(filter(None, (divergence(name, got) for name in nodes)), None)
    # Asking for every value prevents fusion. If that hid the fault, ask for one value at a time.
    floats = [name for name in nodes if is_float(expected[name])]
    return found or _bisect(floats, lambda name: divergence(name, ours.run([name])))


def _bisect(names: Sequence[str], probe: Callable[[str], Divergence | None]) -> Divergence | None:
    index = bisect.bisect_left(names, True, key=lambda name: probe(name) is not None)
    return probe(names[index]) if index < len(names) else None


def default_tolerance(function: Function, is_rounded: bool = False) -> float:
    for graph in all_graphs(function.graph):
        rounds = any(
            operator_of(node).has(Trait.ROUNDING)
            or asks_for_8_bit_input(node)
            or (node.op_type == "Cast" and node.attributes.get_int("to") in _COARSE_TYPES)
            for node in graph
        )
        if rounds or any(value.dtype in _COARSE_TYPES for value in (*graph.inputs, *graph.outputs)):
            return COARSE_TOLERANCE
    return FAST_TOLERANCE if is_rounded else TOLERANCE


def verify(function: Function, feed: Values, got: Values, is_rounded: bool = False) -> None:
    """Raise unless `got` is what the graph as written gives on the interpreter. Random outputs are not compared."""
    reference = replace(function, as_written=True)
    with HostManager(["interpreter"]) as host:
        oracle = host.add(reference, name="verify")
        try:
            expected, again = oracle.run(feed), oracle.run(feed)
        except FoxfireError as refusal:
            raise refusal.within("cannot verify: the interpreter refuses the made-up inputs") from None
    tolerance = default_tolerance(function, is_rounded)
    for name, value in expected.items():
        error = relative_error(got[name], value)
        if error > tolerance and relative_error(again[name], value) <= tolerance:
            ours = Side(function, ["cpu:precision=fast" if is_rounded else "cpu"], feed)
            found = first_divergence(ours, Side(reference, ["interpreter"], feed), tolerance)
            message = f"output {name!r} is off by {error:.2g} from the interpreter's, and {tolerance:g} is allowed"
            raise FoxfireError(Status.INTERNAL_ERROR, f"{message}; it starts at {found}" if found else message)


def _producers(function: Function) -> dict[str, ir.Node]:
    """The values that the outputs depend on, in the order in which they are computed."""
    nodes = needed_nodes(function.graph, function.graph.outputs)
    return {
        str(value.name): node for node in nodes for value in node.outputs if value.uses() or value.is_graph_output()
    }


def _exposing(function: Function, names: Sequence[str]) -> Function:
    if not names:
        return function
    copy, wanted = copy_function(function), set(names)
    values = [value for node in copy.graph for value in node.outputs]
    copy.graph.outputs.extend([value for value in values if value.name in wanted and not value.is_graph_output()])
    return publish(copy.model, copy.defaults, as_written=function.as_written)
