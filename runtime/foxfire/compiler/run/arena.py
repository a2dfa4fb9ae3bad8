"""Working memory: which buffers may share a place, and the blocks that runs borrow."""

import bisect
from collections.abc import Collection, Sequence

from foxfire.compiler.ir.buffers import Buffer, typical
from foxfire.compiler.ir.steps import Step
from foxfire.compiler.run.machine import Block, Machine
from foxfire.context import RunContext

# An arena larger than this is returned to the system after its run.
_MAX_KEPT_BYTES = 512 << 20


def share_places(steps: Sequence[Step], buffers: Collection[Buffer]) -> list[list[Buffer]]:
    """Group buffers whose lives do not overlap. The grouping holds for every shape; only the sizes change."""
    last_use = {buffer: step for step in steps for buffer in step.buffers}
    groups: list[list[Buffer]] = []
    sizes: list[int] = []
    free: list[int] = []  # Ordered by size.
    place_of: dict[Buffer, int] = {}
    for step in steps:
        used = [buffer for buffer in dict.fromkeys(step.buffers) if buffer in buffers]
        for buffer in (each for each in used if each not in place_of):
            size = typical(buffer.size)
            if not free:
                free.append(len(groups))
                groups.append([])
                sizes.append(0)
            place = free.pop(min(bisect.bisect_left(free, size, key=sizes.__getitem__), len(free) - 1))
            place_of[buffer], sizes[place] = place, max(sizes[place], size)
            groups[place].append(buffer)
        for buffer in (each for each in used if last_use[each] is step):
            bisect.insort_left(free, place_of[buffer], key=sizes.__getitem__)
    return groups


class Arenas:
    """One device's, shared by all its models: as many as runs have been under way at once."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._idle: list[Block] = []  # Its appends and pops are atomic, so there is no lock for a fork to catch.

    def borrow(self, size: int, context: RunContext, held: int) -> Block:
        """An arena of at least `size` bytes, claimed for a run that has `held` bytes beside it."""
        try:
            arena = self._idle.pop()  # Before the claim, which would count it twice and might release it.
        except IndexError:
            context.claim_memory(held + size)
            return self._machine.allocate(size, lasting=True)
        context.claim_memory(held + size)
        if arena.size == size or (arena.size > size and context.has_room_for(held + arena.size)):
            return arena
        del arena  # It goes before its successor comes.
        # With room to spare, a sequence that grows by a token at a time seldom needs a new one.
        roomy = size + size // 4
        return self._machine.allocate(roomy if context.has_room_for(held + roomy) else size, lasting=True)

    def give_back(self, arena: Block) -> None:
        if arena.size <= _MAX_KEPT_BYTES:
            self._idle.append(arena)

    def idle_bytes(self) -> int:
        total = 0
        for arena in self._idle:
            total += arena.size
        return total

    def release_idle(self) -> None:
        self._idle.clear()
