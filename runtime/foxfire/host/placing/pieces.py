"""Cuts a piece out of a graph, and asks a device what it would take to hold it."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from foxfire.analysis.cut import Cuts
from foxfire.analysis.shapes import analyze
from foxfire.backends.protocol import Assessment
from foxfire.graph.function import Function
from foxfire.host.devices.device import DeviceManager, Footprint
from foxfire.host.placing.sizing import Sizes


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
        self._cuts = Cuts(function, self.shapes)
        self.nodes = tuple(function.graph)
        self.whole = Piece(self.nodes, function, self.sizes.working_bytes(self.nodes, function.graph.outputs))
        self._pieces: dict[tuple[ir.Node, ...], Piece] = {}
        self._assessments: dict[tuple[Piece, object], Assessment] = {}

    def parents(self, node: ir.Node) -> set[ir.Node]:
        return {producer for value in self._cuts.reads[node] if (producer := value.producer()) is not None}

    def cut(self, nodes: Sequence[ir.Node]) -> Piece:
        key = tuple(nodes)
        if len(key) == len(self.nodes):
            return self.whole
        if key not in self._pieces:
            self._pieces[key] = Piece(key, self._cuts.cut(key), self.sizes.working_bytes(key, self._cuts.outputs(key)))
        return self._pieces[key]

    def typical_working_bytes(self, piece: Piece) -> int:
        return self.sizes.working_bytes(piece.nodes, self._cuts.outputs(piece.nodes), typical=True)

    def assess(self, piece: Piece, device: DeviceManager) -> Assessment:
        key = (piece, (device.spec.backend, *device.spec.options.items()))
        if key not in self._assessments:
            self._assessments[key] = device.backend.assess(piece.function)
        return self._assessments[key]

    def footprint(self, piece: Piece, device: DeviceManager) -> Footprint:
        return Footprint(self.assess(piece, device).weight_bytes, piece.working_bytes * device.spec.runs)
