"""Everything that a load does before it compiles, which is also the whole of a compatibility check."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from foxfire.backends.protocol import Verdict
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, all_graphs, needed_nodes, origins, subgraphs
from foxfire.graph.function import place as place_of
from foxfire.graph.rows import why_not_batchable
from foxfire.host.device import DeviceManager, Footprint
from foxfire.host.filling import Devices, Partition
from foxfire.host.partitioner import Partitioner
from foxfire.host.pieces import Cutter
from foxfire.host.plan import Plan
from foxfire.kernels.engine import RUNTIME, is_engine
from foxfire.passes import optimize
from foxfire.report import NodeReport, PartitionReport, Report, Support

_WORST_FIRST = (Support.UNSUPPORTED, Support.EMULATED, Support.NATIVE)


@dataclass(frozen=True)
class Placement:
    report: Report
    partitions: Sequence[Partition] = ()
    footprints: Mapping[DeviceManager, Footprint] = field(default_factory=dict)


@dataclass(frozen=True)
class _Fate:
    """How and where one node of the optimised graph runs."""

    verdict: Verdict
    device: str | None = None
    partition: int | None = None


def place(function: Function, devices: Devices, plan: Plan) -> Placement:
    """A node that no device takes, a lack of memory and a bad plan are all told by the report."""
    originals = {str(node.name): node for node in function.graph}
    cutter = Cutter(_optimize(function, originals, devices, plan))
    takers, fates = _survey(cutter, _by_preference(devices), function, originals)
    partitions: list[Partition] = []
    fault = None
    if all(takers.values()):
        try:
            partitions = Partitioner(cutter, devices, takers).partition(plan, originals)
        except FoxfireError as error:
            fault = error
    footprints: dict[DeviceManager, Footprint] = defaultdict(Footprint)
    for index, partition in enumerate(partitions):
        piece, first = partition.piece, partition.devices[0]
        verdicts = cutter.assess(piece, first).verdicts
        for node, copy in zip(piece.nodes, piece.function.graph, strict=True):
            fates[node] = _Fate(verdicts[copy], first.name, index)
        for device in partition.devices:
            footprints[device] += cutter.footprint(piece, device)
    nodes = _report_nodes(function, fates)
    status, message = (fault.status, fault.message) if fault else _summarise(nodes)
    memory = sum(each.total for each in footprints.values() or [cutter.footprint(cutter.whole, devices[0])])
    obstacle = why_not_batchable(cutter.function)
    reports = _report_partitions(cutter, partitions)
    return Placement(
        Report(status, message, nodes, reports, memory, not obstacle, obstacle or ""), partitions, footprints
    )


def _optimize(function: Function, originals: Mapping[str, ir.Node], devices: Devices, plan: Plan) -> Function:
    """Optimise, without merging nodes that the plan or the devices' operator lists would put in different places."""
    planned = {name: index for index, each in enumerate(plan.partitions) for name in each.nodes or ()}
    lists = [device.spec.ops for device in devices if device.spec.ops is not None]

    def side(name: str) -> Hashable:
        return planned.get(name), *(name in originals and originals[name].op_type in ops for ops in lists)

    apart: set[str] = set()
    while True:
        optimized = optimize(function, apart)
        torn = {name for node in optimized.graph if len(set(map(side, origins(node)))) > 1 for name in origins(node)}
        if torn <= apart:
            return optimized
        apart |= torn


def _by_preference(devices: Devices) -> Devices:
    """In the order given, except that of devices that are alike the one with the fewest models comes first."""
    kinds = [(each.spec.backend, each.spec.ops, each.spec.fallback, each.spec.options) for each in devices]
    ranks = {device: (kinds.index(kind), device.network_count) for device, kind in zip(devices, kinds, strict=True)}
    return tuple(sorted(devices, key=ranks.__getitem__))


def _survey(
    cutter: Cutter, devices: Devices, function: Function, originals: Mapping[str, ir.Node]
) -> tuple[dict[ir.Node, Devices], dict[ir.Node, _Fate]]:
    """The devices that take each node, and its fate on the first of them or why there is none."""
    assessed = {device: cutter.assess(cutter.whole, device).verdicts for device in devices}
    impossible = dict(cutter.shapes.contradictions())
    takers, fates = {}, {}
    for node in cutter.nodes:
        verdicts = {device: _restrict(assessed[device][node], device, node, function, originals) for device in devices}
        if error := impossible.get(node):
            reason = error.message.removeprefix(f"{place_of(node)}: ")
            verdicts = dict.fromkeys(devices, Verdict(Support.UNSUPPORTED, reason, error.status))
        takers[node] = tuple(device for device in devices if verdicts[device].support is not Support.UNSUPPORTED)
        if takers[node]:
            fates[node] = _Fate(verdicts[takers[node][0]], takers[node][0].name)
        else:
            # The others would only advise adding the device that has just refused an Engine.
            judges = [each for each in devices if is_engine(node) and each.spec.backend == RUNTIME] or devices
            reasons = "; ".join(dict.fromkeys(verdicts[judge].reason for judge in judges))
            fates[node] = _Fate(replace(verdicts[judges[0]], reason=reasons))
    return takers, fates


def _restrict(
    verdict: Verdict, device: DeviceManager, node: ir.Node, function: Function, originals: Mapping[str, ir.Node]
) -> Verdict:
    """A backend's verdict, narrowed by what the device's specification allows."""
    reason = ""
    if verdict.support is Support.EMULATED and not device.spec.fallback:
        reason = f"device {device.name!r} has fallback=off: {verdict.reason}"
    elif verdict.support is not Support.UNSUPPORTED and device.spec.ops is not None:
        source = originals.get(origins(node)[0], node)
        inner = [each for top in subgraphs(node).values() for graph in all_graphs(top) for each in graph]
        # The operators inside a function are allowed by the function's name or by their own.
        inlined = source.op_identifier() in function.model.functions and node.op_type in device.spec.ops
        kinds = [node.op_type if inlined else source.op_type, *(each.op_type for each in inner)]
        if missing := [kind for kind in kinds if kind not in device.spec.ops]:
            reason = f"device {device.name!r} does not take {missing[0]}"
    return Verdict(Support.UNSUPPORTED, reason, Status.UNSUPPORTED_OPERATOR) if reason else verdict


def _report_nodes(function: Function, fates: Mapping[ir.Node, _Fate]) -> tuple[NodeReport, ...]:
    """One line for each of the model's own nodes. One that became several has the worst of their fates."""
    heirs: dict[str, list[_Fate]] = defaultdict(list)
    for node, fate in fates.items():
        for name in origins(node):
            heirs[name].append(fate)
    gone = any(node.name not in heirs for node in function.graph)
    needed = set(needed_nodes(function.graph, function.graph.outputs)) if gone else set()
    reports = []
    for node in function.graph:
        if node.name in heirs:
            fate = min(heirs[node.name], key=lambda each: _WORST_FIRST.index(each.verdict.support))
        else:
            reason = "folded away at load" if node in needed else "dead: no output depends on it"
            fate = _Fate(Verdict(Support.NATIVE, reason))
        verdict = fate.verdict
        reports.append(
            NodeReport(
                str(node.name),
                node.op_type,
                verdict.support,
                fate.device,
                verdict.reason,
                node.domain,
                verdict.status,
                fate.partition,
            )
        )
    return tuple(reports)


def _summarise(nodes: Sequence[NodeReport]) -> tuple[Status, str]:
    if refused := [node for node in nodes if node.support is Support.UNSUPPORTED]:
        first = refused[0]
        others = f" ({len(refused)} nodes are unsupported in all)" if len(refused) > 1 else ""
        return first.status, f"node {first.name!r} ({first.op_type}): {first.reason}{others}"
    if emulated := sum(node.support is Support.EMULATED for node in nodes):
        return Status.FALLBACK, f"{emulated} of {len(nodes)} nodes will be emulated"
    return Status.SUCCESS, ""


def _report_partitions(cutter: Cutter, partitions: Sequence[Partition]) -> tuple[PartitionReport, ...]:
    owner = {node: index for index, partition in enumerate(partitions) for node in partition.piece.nodes}
    return tuple(
        PartitionReport(
            tuple(device.name for device in partition.devices),
            cutter.footprint(partition.piece, partition.devices[0]).total,
            tuple(sorted({owner[each] for node in partition.piece.nodes for each in cutter.parents(node)} - {index})),
        )
        for index, partition in enumerate(partitions)
    )
