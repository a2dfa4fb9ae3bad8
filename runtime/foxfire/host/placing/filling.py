"""Turns the device that each node would like into partitions that fit the devices' memory."""

import functools
import graphlib
import heapq
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import place
from foxfire.host.devices.device import DeviceManager, Footprint
from foxfire.host.devices.spec import describe_size
from foxfire.host.placing.pieces import Cutter, Piece

Devices = tuple[DeviceManager, ...]
Ledger = dict[DeviceManager, Footprint]


@dataclass(frozen=True)
class Partition:
    """Each of `devices` holds a replica."""

    piece: Piece
    devices: Devices


class _Margin(NamedTuple):
    """What is left for runs: a `share` of the memory that was free, and enough for a `typical` one."""

    share: float
    typical: bool


# A device that is full of weights could run only the smallest inputs, so the widest margin is tried first.
_MARGINS = (_Margin(0.25, True), _Margin(0.1, True), _Margin(0, True), _Margin(0, False))
_NO_MARGIN = _MARGINS[-1]


class Filler:
    """`takers` lists the devices that can run each node, and `resident` is what they hold already."""

    def __init__(self, cutter: Cutter, takers: Mapping[ir.Node, Devices], resident: Ledger) -> None:
        self._cutter = cutter
        self._takers = takers
        self._resident = resident

    def fill(self, homes: Mapping[ir.Node, DeviceManager]) -> list[Partition]:
        """Give each stretch of nodes to its home, and cut further those that do not fit."""
        stretches = list(self._stretches(homes))
        for margin in _MARGINS[:-1] if len(self._resident) > 1 else ():
            try:
                return self._fit_all(stretches, homes, margin)
            except FoxfireError as error:
                if error.status != Status.NO_DEVICE_MEMORY:
                    raise
        return self._fit_all(stretches, homes, _NO_MARGIN)

    def holds(
        self, nodes: Sequence[ir.Node], device: DeviceManager, ledger: Ledger, margin: _Margin = _NO_MARGIN
    ) -> bool:
        """Whether a device takes all the nodes, and has room for them beside what `ledger` says."""
        if not all(device in self._takers[node] for node in nodes):
            return False
        piece = self._cutter.cut(nodes)
        footprint = ledger[device] + self._cutter.footprint(piece, device)
        spare = device.memory_bytes - footprint.lasting
        if spare < max(footprint.working, margin.share * (device.memory_bytes - self._resident[device].lasting)):
            return False
        return not margin.typical or spare >= self._cutter.typical_working_bytes(piece) * device.spec.runs

    def _stretches(self, homes: Mapping[ir.Node, DeviceManager]) -> Iterator[list[ir.Node]]:
        """Sorted runs of nodes with one home. Each goes on for as long as any node of that home is ready."""
        nodes = self._cutter.nodes
        if len(set(homes.values())) == 1:
            yield list(nodes)
            return
        position = {node: index for index, node in enumerate(nodes)}
        order = graphlib.TopologicalSorter({node: self._cutter.parents(node) for node in nodes})
        order.prepare()
        ready: dict[DeviceManager, list[int]] = defaultdict(list)

        def gather() -> None:
            for node in order.get_ready():
                heapq.heappush(ready[homes[node]], position[node])

        gather()
        while any(ready.values()):
            heap, stretch = min(filter(None, ready.values()), key=lambda heap: heap[0]), []
            while heap:
                stretch.append(nodes[heapq.heappop(heap)])
                order.done(stretch[-1])
                gather()
            yield stretch

    def _fit_all(
        self, stretches: Sequence[list[ir.Node]], homes: Mapping[ir.Node, DeviceManager], margin: _Margin
    ) -> list[Partition]:
        ledger, partitions = dict(self._resident), []
        for nodes in stretches:
            # Staying whole is worth more than a share of the device.
            home, margins = homes[nodes[0]], [margin, margin._replace(share=0)]
            while nodes:
                devices = sorted(self._takers[nodes[0]], key=functools.partial(operator.is_not, home))
                whole = next((d for each in margins for d in devices if self.holds(nodes, d, ledger, each)), None)
                device, count = (whole, len(nodes)) if whole else self._best_start(nodes, devices, ledger, margin)
                piece, nodes, margins = self._cutter.cut(nodes[:count]), nodes[count:], [margin]
                ledger[device] += self._cutter.footprint(piece, device)
                partitions.append(Partition(piece, (device,)))
        return partitions

    def _best_start(
        self, nodes: Sequence[ir.Node], devices: Sequence[DeviceManager], ledger: Ledger, margin: _Margin
    ) -> tuple[DeviceManager, int]:
        """The device that holds most of the first nodes, and how many."""
        counts = {device: self._longest_fit(nodes, device, ledger, margin) for device in devices}
        device, count = max(counts.items(), key=lambda item: item[1])
        if count:
            return device, count
        # One node that is too large for the margin anywhere must not cost the others theirs.
        if not any(self.holds(nodes[:1], each, self._resident, margin) for each in devices):
            device = max(devices, key=lambda each: each.memory_bytes - ledger[each].lasting)
            if self.holds(nodes[:1], device, ledger):
                return device, 1
        raise self._no_room(nodes[0], ledger)

    def _longest_fit(self, nodes: Sequence[ir.Node], device: DeviceManager, ledger: Ledger, margin: _Margin) -> int:
        if not self.holds(nodes[:1], device, ledger, margin):
            return 0
        low, high = 1, len(nodes)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.holds(nodes[:middle], device, ledger, margin) else (low, middle - 1)
        return low

    def _no_room(self, node: ir.Node, ledger: Ledger) -> FoxfireError:
        device = max(self._takers[node], key=lambda device: device.memory_bytes - ledger[device].lasting)
        whole = describe_size(self._cutter.footprint(self._cutter.whole, device).total)
        own = describe_size(self._cutter.footprint(self._cutter.cut([node]), device).total)
        free = ", ".join(
            f"{each.name} has {describe_size(each.memory_bytes - self._resident[each].lasting)} free"
            for each in self._takers[node]
        )
        message = f"the model needs {whole}, and no device has room left for the {own} of {place(node)}: {free}"
        return FoxfireError(Status.NO_DEVICE_MEMORY, message)
