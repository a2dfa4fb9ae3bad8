"""A network's compiled partitions, and the way through them to a set of outputs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from foxfire.backends.protocol import Executable
from foxfire.graph.function import Function
from foxfire.host.binder import Binder
from foxfire.host.devices.device import DeviceManager


@dataclass(frozen=True, eq=False)
class CompiledPartition:
    """It has an Executable on each device that holds a replica of it."""

    index: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    executables: Mapping[DeviceManager, Executable]
    binder: Binder

    @classmethod
    def compile(cls, index: int, function: Function, devices: Iterable[DeviceManager]) -> "CompiledPartition":
        inputs, outputs = (tuple(spec.name for spec in specs) for specs in (function.inputs, function.outputs))
        executables = {device: device.backend.compile(function) for device in devices}
        return cls(index, inputs, outputs, executables, Binder(function.inputs, function.outputs, {}))

    def idle_device(self) -> DeviceManager | None:
        idlest, most = None, 0
        for device in self.executables:
            if (free := device.free_slots) > most:
                idlest, most = device, free
        return idlest


class Route:
    """The partitions that some outputs depend on, what each must give, and which others it waits for."""

    def __init__(self, partitions: Sequence[CompiledPartition], outputs: Iterable[str]) -> None:
        self.readers = Counter(outputs)
        self.gives: dict[CompiledPartition, tuple[str, ...]] = {}
        for partition in reversed(partitions):
            if names := tuple(name for name in partition.outputs if name in self.readers):
                self.gives[partition] = names
                self.readers.update(partition.inputs)
        self.parents: dict[CompiledPartition, set[CompiledPartition]] = {}
        self.children: dict[CompiledPartition, list[CompiledPartition]] = {}
        givers: dict[str, CompiledPartition] = {}
        for partition, names in reversed(self.gives.items()):
            self.parents[partition] = {givers[name] for name in partition.inputs if name in givers}
            self.children[partition] = []
            for parent in self.parents[partition]:
                self.children[parent].append(partition)
            givers |= dict.fromkeys(names, partition)
        self.roots = [partition for partition, parents in self.parents.items() if not parents]
