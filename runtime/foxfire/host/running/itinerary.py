"""A network's compiled partitions, and the way through them to a set of outputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from foxfire.backends.protocol import Executable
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

    def idle_device(self, pinned: DeviceManager | None = None) -> DeviceManager | None:
        """The idlest of the devices that hold it, or `pinned` if that one must be used. None if they are busy.

        A slot that a paused run has left is not idle: that run has a claim to it.
        """
        idlest, most = None, 0
        for device in self.executables if pinned is None else (pinned,):
            if (free := device.free_slots) > most and not device.paused:
                idlest, most = device, free
        return idlest


@dataclass
class Leg:
    """One partition's part in an itinerary: where its inputs come from, and who wants the outputs that it `gives`."""

    gives: tuple[str, ...]
    from_callers: tuple[str, ...]
    from_parents: tuple[str, ...]
    for_callers: tuple[str, ...]
    for_state: tuple[str, ...]
    parents: set[CompiledPartition]
    children: list[CompiledPartition]


class Itinerary:
    """The partitions that the `carried` and the `requested` outputs depend on.

    `readers` has the partitions that read each value which crosses a cut.
    """

    def __init__(
        self, partitions: Sequence[CompiledPartition], carried: Collection[str], requested: Collection[str]
    ) -> None:
        self.legs: dict[CompiledPartition, Leg] = {}
        self.readers: dict[str, set[CompiledPartition]] = {}
        givers: dict[str, CompiledPartition] = {}
        for partition, gives in _needed(partitions, {*carried, *requested}):
            leg = self.legs[partition] = Leg(
                gives,
                from_callers=tuple(name for name in partition.inputs if name not in givers),
                from_parents=tuple(name for name in partition.inputs if name in givers),
                for_callers=tuple(name for name in gives if name in requested),
                for_state=tuple(name for name in gives if name in carried),
                parents={givers[name] for name in partition.inputs if name in givers},
                children=[],
            )
            for name in leg.from_parents:
                self.readers.setdefault(name, set()).add(partition)
            for parent in leg.parents:
                self.legs[parent].children.append(partition)
            givers |= dict.fromkeys(gives, partition)
        self.roots = [partition for partition, leg in self.legs.items() if not leg.parents]


def _needed(
    partitions: Sequence[CompiledPartition], wanted: set[str]
) -> list[tuple[CompiledPartition, tuple[str, ...]]]:
    """In order, those that the `wanted` values depend on, each with the outputs that it must give."""
    needed = []
    for partition in reversed(partitions):
        if gives := tuple(name for name in partition.outputs if name in wanted):
            needed.append((partition, gives))
            wanted = wanted.union(partition.inputs)
    return needed[::-1]
