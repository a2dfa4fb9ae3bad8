"""Everything that a load does before it compiles, which is also the whole of a compatibility check."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from foxfire.analysis.rows import why_not_batchable
from foxfire.backends.protocol import Verdict
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, needed_nodes, origins
from foxfire.host.devices.device import DeviceManager, Footprint
from foxfire.host.placing.filling import Devices, Partition
from foxfire.host.placing.packing import packed_form
from foxfire.host.placing.partitioner import Partitioner
from foxfire.host.placing.pieces import Cutter
from foxfire.host.placing.plan import Plan
from foxfire.host.placing.survey import Fate, Survey
from foxfire.operators.engine import RUNTIME
from foxfire.passes import optimize
from foxfire.passes.packing import PackedForm
from foxfire.report import NodeReport, PartitionReport, Report, Support

_WORST_FIRST = (Support.UNSUPPORTED, Support.EMULATED, Support.NATIVE)
_MAX_ATTEMPTS = 16


@dataclass(frozen=True)
class Placement:
    report: Report
    partitions: Sequence[Partition] = ()
    footprints: Mapping[DeviceManager, Footprint] = field(default_factory=dict)
    packed: PackedForm | None = None


def place(function: Function, devices: Devices, plan: Plan) -> Placement:
    """A node that no device takes, a lack of memory and a bad plan are all told by the report."""
    originals = {str(node.name): node for node in function.graph}
    cutter = Cutter(_optimize(function, originals, devices, plan))
    survey = Survey(cutter, _by_preference(devices), function, originals)
    partitions, fault = _partition(cutter, devices, survey, plan, originals)
    footprints: dict[DeviceManager, Footprint] = defaultdict(Footprint)
    for partition in partitions:
        for device in partition.devices:
            footprints[device] += cutter.footprint(partition.piece, device)
    nodes = _report_nodes(function, survey.fates(partitions))
    status, message = (fault.status, fault.message) if fault else _summarise(nodes)
    memory = sum(each.total for each in footprints.values() or [cutter.footprint(cutter.whole, devices[0])])
    obstacle = why_not_batchable(cutter.function)
    reports = _report_partitions(cutter, partitions)
    packed = packed_form(cutter, partitions)
    unpadded = tuple(packed.packing.outputs) if packed else ()
    report = Report(status, message, nodes, reports, memory, not obstacle, obstacle or "", unpadded)
    return Placement(report, partitions, footprints, packed)


def _optimize(function: Function, originals: Mapping[str, ir.Node], devices: Devices, plan: Plan) -> Function:
    """Optimise, without merging nodes that the plan or the devices' operator lists would put in different places."""
    planned = {name: index for index, each in enumerate(plan.partitions) for name in each.nodes or ()}
    lists = [device.spec.ops for device in devices if device.spec.ops is not None]

    def side(name: str) -> Hashable:
        return planned.get(name), *(name in originals and originals[name].op_type in ops for ops in lists)

    all_foreign = all(device.spec.backend == RUNTIME for device in devices)  # It has its own way with float16.
    apart: set[str] = set()
    while True:
        optimized = optimize(function, apart, round_float16=all_foreign)
        torn = {name for node in optimized.graph if len(set(map(side, origins(node)))) > 1 for name in origins(node)}
        if torn <= apart:
            return optimized
        apart |= torn


def _by_preference(devices: Devices) -> Devices:
    """In the order given, except that of devices that are alike the one with the fewest models comes first."""
    specs = (device.spec for device in devices)
    kinds = [(each.backend, each.ops, each.fallback, {**each.options, "gpu": "any"}) for each in specs]
    ranks = {device: (kinds.index(kind), device.network_count) for device, kind in zip(devices, kinds, strict=True)}
    return tuple(sorted(devices, key=ranks.__getitem__))


def _partition(
    cutter: Cutter, devices: Devices, survey: Survey, plan: Plan, node_names: Collection[str]
) -> tuple[list[Partition], FoxfireError | None]:
    """No partitions if some node has no device, or with the fault that prevents them."""
    for _ in range(_MAX_ATTEMPTS):
        if not all(survey.takers.values()):
            return [], None
        try:
            partitions = Partitioner(cutter, devices, survey.takers).partition(plan, node_names)
        except FoxfireError as error:
            return [], error
        if survey.confirm(partitions):
            return partitions, None
    message = "each cut hides shapes that some device needs; allow fallback, or give a plan"
    return [], FoxfireError(Status.UNSUPPORTED_SHAPE, message)


def _report_nodes(function: Function, fates: Mapping[ir.Node, Fate]) -> tuple[NodeReport, ...]:
    """One line for each of the model's own nodes. One that became several has the worst of their fates."""
    heirs: dict[str, list[Fate]] = defaultdict(list)
    for node, fate in fates.items():
        for name in origins(node):
            heirs[name].append(fate)
    gone = any(node.name not in heirs for node in function.graph)
    needed = set(needed_nodes(function.graph, function.graph.outputs)) if gone else set()
    reports = []
    for node in function.graph:
        if node.name in heirs:
            told_first = sorted(heirs[node.name], key=lambda each: not each.verdict.reason)
            fate = min(told_first, key=lambda each: _WORST_FIRST.index(each.verdict.support))
        else:
            reason = "folded away at load" if node in needed else "dead: no output depends on it"
            fate = Fate(Verdict(Support.NATIVE, reason))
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
