"""Cuts a piece out of a graph, and asks a device what it would take to hold it."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from foxfire.backends.protocol import Assessment
from foxfire.graph.extract import extract
from foxfire.graph.function import Function, publish, reads
from foxfire.graph.shapes import analyze
from foxfire.host.device import DeviceManager, Footprint
from foxfire.host.sizing import Sizes


@dataclass(frozen=True, eq=False)
class Piece:
    """`nodes` are those of the whole graph, and `function` holds their copies in the same order."""

    nodes: tuple[ir.Node, ...]
    function: Function
    working_bytes: int


class Cutter:
    """It remembers its answers, because a search for a placement asks the same again and again."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.shapes = analyze(function)
        self.sizes = Sizes(function, self.shapes)
        self.reads = {node: reads(node) for node in function.graph}
        self.nodes = tuple(self.reads)
        self.whole = Piece(self.nodes, function, self.sizes.working_bytes(self.nodes, function.graph.outputs))
        self._pieces: dict[tuple[ir.Node, ...], Piece] = {}
        self._assessments: dict[tuple[Piece, object], Assessment] = {}

    def parents(self, node: ir.Node) -> set[ir.Node]:
        return {producer for value in self.reads[node] if (producer := value.producer()) is not None}

    def cut(self, nodes: Sequence[ir.Node]) -> Piece:
        key = tuple(nodes)
        if len(key) == len(self.nodes):
            return self.whole
        if key not in self._pieces:
            self._pieces[key] = self._cut(key)
        return self._pieces[key]

    def assess(self, piece: Piece, device: DeviceManager) -> Assessment:
        key = (piece, (device.spec.backend, *device.spec.options.items()))
        if key not in self._assessments:
            self._assessments[key] = device.backend.assess(piece.function)
        return self._assessments[key]

    def footprint(self, piece: Piece, device: DeviceManager) -> Footprint:
        return Footprint(self.assess(piece, device).weight_bytes, piece.working_bytes * device.spec.runs)

    def _cut(self, nodes: tuple[ir.Node, ...]) -> Piece:
        inside, graph = set(nodes), self.function.graph
        wanted = {value for node, values in self.reads.items() if node not in inside for value in values}
        wanted.update(graph.outputs)
        outputs = [value for node in nodes for value in node.outputs if value in wanted]
        if self.nodes[-1] in inside:  # One piece has to hand out the outputs that are inputs or constants.
            outputs += dict.fromkeys(value for value in graph.outputs if value.producer() is None)
        used = dict.fromkeys([*(value for node in nodes for value in self.reads[node]), *outputs])
        inputs = [value for value in used if value.producer() not in inside and value.const_value is None]
        function = extract(self.function, nodes, inputs, outputs)
        for original, copy in zip(inputs, function.graph.inputs, strict=True):
            if original.producer() is not None:
                self._declare(copy, original)
        return Piece(nodes, publish(function.model, {}), self.sizes.working_bytes(nodes, outputs))

    def _declare(self, copy: ir.Value, original: ir.Value) -> None:
        """A backend trusts its inputs' declarations, so at a cut they say only what the analysis proved."""
        info = self.shapes[original]
        if info.dtype:
            copy.type = ir.TensorType(info.dtype)
        dims = None if info.shape is None else [dim if isinstance(dim, int) else None for dim in info.shape]
        copy.shape = None if dims is None else ir.Shape(dims)
