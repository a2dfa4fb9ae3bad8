"""All of a load's work on the graph. A model that comes from the cache never imports this."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from foxfire.backends.compiled import CompiledBackend
from foxfire.backends.protocol import Backend, Executable
from foxfire.cache.keys import CUSTOM_OPERATORS
from foxfire.errors import FoxfireError
from foxfire.graph.function import Function, all_graphs
from foxfire.host.built import Build, BuiltModel, BuiltPartition
from foxfire.host.carried import carry
from foxfire.host.devices.device import DeviceManager
from foxfire.host.placing.placement import Placement, place
from foxfire.host.placing.plan import PlanSource, parse_plan
from foxfire.host.running.job import as_foxfire_error
from foxfire.report import Report
from foxfire.state import Carried

Devices = tuple[DeviceManager, ...]


def check(function: Function, devices: Devices, plan: PlanSource, carried: Sequence[Carried]) -> Report:
    return _place(carry(function, carried).function, devices, plan).report


def build(
    function: Function,
    devices: Devices,
    plan: PlanSource,
    carried: Sequence[Carried],
    rows_first: bool,
    reserve: Callable[..., None],
) -> BuiltModel:
    """`reserve(footprints)` takes the memory before anything is compiled, or raises."""
    carrying = carry(function, carried, rows_first=rows_first)
    placement = _reserved(carrying.function, devices, plan, reserve)
    partitions, packed = [], placement.packed
    for partition in placement.partitions:
        own = partition.piece.function
        builds = {each: _compile(each.backend, packed.function if packed else own) for each in partition.devices}
        partitions.append(BuiltPartition(own.inputs, own.outputs, builds, packed.packing if packed else None))
    graphs = (graph for each in placement.partitions for graph in all_graphs(each.piece.function.graph))
    return BuiltModel(
        placement.report,
        dict(placement.footprints),
        partitions,
        carrying.function.inputs,
        carrying.function.defaults,
        carrying.binder,
        carrying.states,
        has_custom_operators=any((node.domain, node.op_type) in CUSTOM_OPERATORS for each in graphs for node in each),
    )


class _Finished(NamedTuple):
    compiled: Executable

    def executable(self) -> Executable:
        return self.compiled


def _compile(backend: Backend, function: Function) -> Build:
    if isinstance(backend, CompiledBackend) and backend.cache_identity is not None:
        return backend.build(function)
    return _Finished(backend.compile(function))


def _place(function: Function, devices: Devices, plan: PlanSource) -> Placement:
    try:
        return place(function, devices, parse_plan(plan))
    except FoxfireError:
        raise
    except Exception as error:
        raise as_foxfire_error(error, "placing the model") from error


def _reserved(function: Function, devices: Devices, plan: PlanSource, reserve: Callable[..., None]) -> Placement:
    while True:
        before = [device.resident for device in devices]
        placement = _place(function, devices, plan)
        if not placement.report.ok:
            raise FoxfireError(placement.report.status, placement.report.message)
        try:
            reserve(placement.footprints)
            return placement
        except FoxfireError:
            if before == [device.resident for device in devices]:
                raise
            # Another load took the room meanwhile, and there may be room elsewhere.
