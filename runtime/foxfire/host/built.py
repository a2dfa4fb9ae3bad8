"""A model that is placed and compiled but not yet running. This is what the cache holds of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from foxfire.analysis.padding.recipe import Packing
from foxfire.backends.protocol import Executable
from foxfire.dtypes import Value, ValueSpec
from foxfire.host.binder import Binder
from foxfire.host.devices.device import DeviceManager, Footprint
from foxfire.host.running.batching import Batcher, Batching, RaggedRows, StackedRows, SteppedSequences
from foxfire.host.running.itinerary import CompiledPartition
from foxfire.host.running.lane import Lane
from foxfire.host.running.skipping import PaddingSkipper
from foxfire.host.states import StateSpec
from foxfire.report import Report


class Build(Protocol):
    def executable(self) -> Executable:
        """It is called once."""


class BuiltPartition(NamedTuple):
    """With `packing`, the builds have the packed form too."""

    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]
    builds: Mapping[DeviceManager, Build]
    packing: Packing | None

    def start(self, index: int) -> CompiledPartition:
        executables = {device: build.executable() for device, build in self.builds.items()}
        if self.packing is not None:
            executables = {device: PaddingSkipper(both, self.packing) for device, both in executables.items()}
        inputs, outputs = (tuple(spec.name for spec in specs) for specs in (self.inputs, self.outputs))
        return CompiledPartition(index, inputs, outputs, executables, Binder(self.inputs, self.outputs, {}))


@dataclass(frozen=True)
class BuiltModel:
    """`inputs` have the carried ones too, and `binder` only what is left for callers."""

    report: Report
    footprints: Mapping[DeviceManager, Footprint]
    partitions: Sequence[BuiltPartition]
    inputs: tuple[ValueSpec, ...]
    defaults: Mapping[str, Value]
    binder: Binder
    states: tuple[StateSpec, ...]
    has_custom_operators: bool

    def start(self, name: str, batching: Batching | Batcher | None, max_queue: int) -> Lane:
        partitions = [partition.start(index) for index, partition in enumerate(self.partitions)]
        return Lane(name, partitions, self.binder, self.states, self._batcher(batching), max_queue)

    def _batcher(self, batching: Batching | Batcher | None) -> Batcher | None:
        if not isinstance(batching, Batching):
            return batching
        if not self.report.batchable:
            return None
        if self.states:
            return SteppedSequences(batching, self.inputs, self.defaults, [state.input for state in self.states])
        if self.report.unpadded_outputs:
            return RaggedRows(batching, self.inputs, self.defaults, self.report.unpadded_outputs)
        return StackedRows(batching, self.inputs, self.defaults)
