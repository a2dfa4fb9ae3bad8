"""Which devices take which nodes: the backends' verdicts, narrowed by the devices' specifications."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from foxfire.analysis.shapes import analyze
from foxfire.backends.protocol import Verdict
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, all_graphs, origins, place, subgraphs
from foxfire.host.devices.device import DeviceManager
from foxfire.host.placing.filling import Devices, Partition
from foxfire.host.placing.pieces import Cutter, Piece
from foxfire.operators.engine import RUNTIME, is_engine
from foxfire.report import Support


@dataclass(frozen=True)
class Fate:
    """How and where one node of the optimised graph runs."""

    verdict: Verdict
    device: str | None = None
    partition: int | None = None


def _certain_contradictions(cutter: Cutter) -> list[tuple[ir.Node, FoxfireError]]:
    """One that follows only from an assumption may not arise, since a run can break the assumption."""
    return cutter.shapes.contradictions() and analyze(cutter.function, wary=True).contradictions()


class Survey:
    """`takers` lists the devices that take each node, in the order of `devices`. `function` is as the user gave it."""

    def __init__(self, cutter: Cutter, devices: Devices, function: Function, originals: Mapping[str, ir.Node]) -> None:
        self._cutter = cutter
        self._function = function
        self._originals = originals
        self._verdicts: dict[ir.Node, dict[DeviceManager, Verdict]] = {node: {} for node in cutter.nodes}
        for device in devices:
            for node, verdict in self._judge(cutter.whole, device):
                self._verdicts[node][device] = verdict
        for node, error in _certain_contradictions(cutter):
            reason = error.message.removeprefix(f"{place(node)}: ")
            if node in self._verdicts:
                self._verdicts[node] = dict.fromkeys(devices, Verdict(Support.UNSUPPORTED, reason, error.status))
        self.takers = {node: self._takers(node) for node in cutter.nodes}

    def confirm(self, partitions: Sequence[Partition]) -> bool:
        """Whether the devices still take their nodes once the graph is cut, which can hide a shape or a type.

        A device that does not is struck from that node's takers.
        """
        confirmed = True
        for partition in partitions:
            for device in () if partition.piece is self._cutter.whole else partition.devices:
                for node, verdict in self._judge(partition.piece, device):
                    if verdict.support is Support.UNSUPPORTED:
                        self._verdicts[node][device] = verdict
                        self.takers[node], confirmed = self._takers(node), False
        return confirmed

    def fates(self, partitions: Sequence[Partition]) -> dict[ir.Node, Fate]:
        """Without partitions, each node's fate is that on the first device that would take it."""
        if not partitions:
            return {node: self._unplaced_fate(node) for node in self._cutter.nodes}
        return {
            node: Fate(self._with_gpus_refusal(node, verdict), partition.devices[0].name, index)
            for index, partition in enumerate(partitions)
            for node, verdict in self._judge(partition.piece, partition.devices[0])
        }

    def _with_gpus_refusal(self, node: ir.Node, verdict: Verdict) -> Verdict:
        """Says why a node left the GPU that was its first choice, since that costs a copy each way."""
        first, found = next(iter(self._verdicts[node].items()))
        if first.spec.backend != "cuda" or found.support is not Support.UNSUPPORTED:
            return verdict
        own = "" if verdict.reason in found.reason else f"; {verdict.reason}"
        return replace(verdict, reason=found.reason + own)

    def _unplaced_fate(self, node: ir.Node) -> Fate:
        verdicts = self._verdicts[node]
        if self.takers[node]:
            return Fate(verdicts[self.takers[node][0]], self.takers[node][0].name)
        # The others would only advise adding the device that has just refused an Engine.
        judges = [each for each in verdicts if is_engine(node) and each.spec.backend == RUNTIME] or list(verdicts)
        reasons = "; ".join(dict.fromkeys(verdicts[judge].reason for judge in judges))
        return Fate(replace(verdicts[judges[0]], reason=reasons))

    def _takers(self, node: ir.Node) -> Devices:
        return tuple(each for each, found in self._verdicts[node].items() if found.support is not Support.UNSUPPORTED)

    def _judge(self, piece: Piece, device: DeviceManager) -> Iterator[tuple[ir.Node, Verdict]]:
        verdicts = self._cutter.assess(piece, device).verdicts
        for node, copy in zip(piece.nodes, piece.function.graph, strict=True):
            reason = self._objection(verdicts[copy], device, node)
            yield node, Verdict(Support.UNSUPPORTED, reason, Status.UNSUPPORTED_OPERATOR) if reason else verdicts[copy]

    def _objection(self, verdict: Verdict, device: DeviceManager, node: ir.Node) -> str:
        """Why the device's specification forbids a node that its backend would run, if it does."""
        ops = device.spec.ops
        if verdict.support is Support.EMULATED and not device.spec.fallback:
            cause = "lacks it" if device.spec.backend == "cuda" else "has fallback=off"  # For cuda that is a default.
            return f"device {device.name!r} {cause}: {verdict.reason}"
        if verdict.support is Support.UNSUPPORTED or ops is None:
            return ""
        source = self._originals.get(origins(node)[0], node)
        inner = [each for top in subgraphs(node).values() for graph in all_graphs(top) for each in graph]
        # The operators inside a function are allowed by the function's name or by their own.
        inlined = source.op_identifier() in self._function.model.functions and node.op_type in ops
        kinds = [node.op_type if inlined else source.op_type, *(each.op_type for each in inner)]
        return next((f"device {device.name!r} does not take {kind}" for kind in kinds if kind not in ops), "")
