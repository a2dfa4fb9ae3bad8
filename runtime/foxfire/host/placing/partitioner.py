"""Decides which nodes go to which device: by capability and memory, by load, by table size, or as the user says."""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import origins, place
from foxfire.host.binder import list_names
from foxfire.host.devices.device import DeviceManager
from foxfire.host.placing.filling import Devices, Filler, Ledger, Partition
from foxfire.host.placing.pieces import Cutter
from foxfire.host.placing.plan import Plan, PlannedPartition, bad_plan
from foxfire.host.placing.tables import lookup_groups, table_of


class Partitioner:
    """`takers` lists for each node the devices that can run it, the preferred one first.

    Partitions come back sorted, each after those that it reads from.
    """

    def __init__(self, cutter: Cutter, devices: Devices, takers: Mapping[ir.Node, Devices]) -> None:
        self._cutter = cutter
        self._devices = devices
        self._takers = takers
        self._resident: Ledger = {device: device.resident for device in devices}
        self._filler = Filler(cutter, takers, self._resident)

    def partition(self, plan: Plan, node_names: Collection[str]) -> list[Partition]:
        if plan.partitions:
            partitions = self._as_planned(plan.partitions, node_names)
        elif not self._cutter.nodes:
            partitions = [Partition(self._cutter.whole, self._devices[:1])]
        elif plan.strategy == "balanced":
            partitions = self._filler.fill(self._balanced())
        elif plan.strategy == "tables":
            partitions = self._filler.fill(self._by_tables())
        else:
            partitions = self._automatically()
        ledger = self._account(partitions)
        return self._replicate(partitions, ledger) if plan.replicate else partitions

    def _preferred(self) -> dict[ir.Node, DeviceManager]:
        return {node: takers[0] for node, takers in self._takers.items()}

    def _automatically(self) -> list[Partition]:
        """Filling devices in the graph's order can strand a large table that would fit if it went first."""
        try:
            return self._filler.fill(self._preferred())
        except FoxfireError as error:
            if error.status != Status.NO_DEVICE_MEMORY or not any(map(table_of, self._cutter.nodes)):
                raise
        return self._filler.fill(self._by_tables())

    def _balanced(self) -> dict[ir.Node, DeviceManager]:
        """Consecutive stages, one for each device, whose estimated times are in proportion to the devices' threads."""
        costs = [self._cutter.sizes.cost(node) + 1 for node in self._cutter.nodes]
        threads = list(itertools.accumulate(device.spec.threads for device in self._devices))
        homes, spent, index, total = {}, 0, 0, sum(costs)
        for node, cost in zip(self._cutter.nodes, costs, strict=True):
            while (2 * spent + cost) * threads[-1] > 2 * total * threads[index]:
                index += 1
            takers = self._takers[node]
            homes[node] = self._devices[index] if self._devices[index] in takers else takers[0]
            spent += cost
        return homes

    def _by_tables(self) -> dict[ir.Node, DeviceManager]:
        """Each table goes, with its lookups and largest first, to the device with most room."""
        groups, homes = lookup_groups(self._cutter.nodes), self._preferred()
        room = {device: device.memory_bytes - self._resident[device].lasting for device in self._devices}

        def weight(nodes: list[ir.Node], device: DeviceManager) -> int:
            return self._cutter.footprint(self._cutter.cut(nodes), device).lasting

        spread = {node for nodes in groups.values() for node in nodes}
        for device in self._devices:
            if rest := [node for node in homes if homes[node] is device and node not in spread]:
                room[device] -= weight(rest, device)
        for lookup, nodes in sorted(groups.items(), key=lambda group: -weight(group[1], homes[group[0]])):
            device = max(self._takers[lookup], key=room.__getitem__)
            room[device] -= weight(nodes, device)
            homes.update({node: device for node in nodes if device in self._takers[node]})
        return homes

    def _as_planned(self, planned: Sequence[PlannedPartition], node_names: Collection[str]) -> list[Partition]:
        devices = [self._named_devices(each.devices) for each in planned]
        index_of = _indices(planned, node_names)
        rest = next((index for index, each in enumerate(planned) if each.nodes is None), None)
        owner: dict[ir.Node, int] = {}
        members: dict[int, list[ir.Node]] = defaultdict(list)
        for node in self._cutter.nodes:
            index = next((index_of[name] for name in origins(node) if name in index_of), rest)
            if index is None:
                raise bad_plan(f"no partition has {place(node)}; one without nodes would take all that are left")
            for device in devices[index]:
                if device not in self._takers[node]:
                    raise bad_plan(f"device {device.name!r} of partition {index} does not take {place(node)}")
            owner[node] = index
            members[index].append(node)
        parents = {
            index: sorted({owner[parent] for node in nodes for parent in self._cutter.parents(node)} - {index})
            for index, nodes in sorted(members.items())
        }
        try:
            order = list(graphlib.TopologicalSorter(parents).static_order())
        except graphlib.CycleError as cycle:
            raise bad_plan(f"the partitions read from each other in a cycle: {cycle.args[1]}") from None
        if all(parent < index for index in parents for parent in parents[index]):
            order.sort()
        partitions = [Partition(self._cutter.cut(members[index]), devices[index]) for index in order]
        return partitions or [Partition(self._cutter.whole, devices[0])]

    def _named_devices(self, names: Sequence[str]) -> Devices:
        known = {device.name: device for device in self._devices}
        for name in names:
            if name not in known:
                raise bad_plan(f"there is no device {name!r}; the devices are {list_names(known)}")
        return tuple(known[name] for name in names)

    def _account(self, partitions: Sequence[Partition]) -> Ledger:
        ledger = dict(self._resident)
        for index, partition in enumerate(partitions):
            for device in partition.devices:
                footprint = self._cutter.footprint(partition.piece, device)
                if (ledger[device] + footprint).total > device.memory_bytes:
                    raise device.no_room(f"partition {index}", footprint.total, ledger[device].lasting)
                ledger[device] += footprint
        return ledger

    def _replicate(self, partitions: list[Partition], ledger: Ledger) -> list[Partition]:
        """Each device that the model leaves idle gets a copy of the busiest partition that it can take."""
        used = {device for partition in partitions for device in partition.devices}
        costs = [1 + sum(map(self._cutter.sizes.cost, partition.piece.nodes)) for partition in partitions]
        for device in self._devices:
            loads = {
                index: costs[index] / len(each.devices)
                for index, each in enumerate(partitions)
                if device not in used
                and device.spec.backend == each.devices[0].spec.backend  # So every replica gives the same bytes.
                and self._filler.holds(each.piece.nodes, device, ledger)
            }
            if loads:
                index = max(loads, key=loads.__getitem__)
                partitions[index] = replace(partitions[index], devices=(*partitions[index].devices, device))
        return partitions


def _indices(planned: Sequence[PlannedPartition], node_names: Collection[str]) -> dict[str, int]:
    index_of: dict[str, int] = {}
    for index, partition in enumerate(planned):
        for name in partition.nodes or ():
            if name not in node_names:
                raise bad_plan(f"partition {index} names {name!r}, and the model has no such node")
            if index_of.setdefault(name, index) != index:
                raise bad_plan(f"node {name!r} is in partitions {index_of[name]} and {index}")
    return index_of
