"""A network's open sequences, and whose turn it is in each. The scheduler's lock guards all of it."""

import math
from collections import deque

from foxfire.errors import FoxfireError, Status
from foxfire.host.running.run import Run
from foxfire.host.running.sequence import RunSequence

MAX_SEQUENCES = 1 << 16


class Turns:
    """The runs of a sequence go one at a time, in order of arrival. Those `behind` are not in the queue yet."""

    def __init__(self) -> None:
        self.sequences: dict[RunSequence, deque[Run]] = {}  # It is the turn of the first.
        self.behind: set[Run] = set()

    def open(self, sequence: RunSequence, now: int) -> None:
        if len(self.sequences) >= MAX_SEQUENCES:
            message = f"the model has too many sequences, try again later; the limit is {MAX_SEQUENCES}"
            raise FoxfireError(Status.NO_DEVICE_RESOURCES, message)
        self.sequences[sequence] = deque()
        self._rest(sequence, now)

    def close(self, sequence: RunSequence, cause: str) -> None:
        """Its memory is freed now if it is idle, and otherwise after its last run."""
        sequence.end_cause = sequence.end_cause or cause
        if not self.sequences.get(sequence):
            sequence.free()
            self.sequences.pop(sequence, None)

    def enter(self, sequence: RunSequence, run: Run) -> bool:
        """Whether it is the run's turn at once."""
        line = self.sequences[sequence]
        line.append(run)
        sequence.expires_ns = math.inf
        if len(line) > 1:
            self.behind.add(run)
        return len(line) == 1

    def leave(self, sequence: RunSequence, run: Run, now: int) -> Run | None:
        """The run whose turn has come thereby, if any."""
        line = self.sequences.get(sequence, deque())
        self.behind.discard(run)
        if run in line:
            line.remove(run)
        if not line:
            self._rest(sequence, now)
        elif line[0] in self.behind:
            self.behind.remove(line[0])
            return line[0]
        return None

    def expire(self, now: int) -> float:
        """Close those that have been idle for too long, and say when the next one will have been."""
        for sequence in [each for each in self.sequences if each.expires_ns <= now]:
            self.close(sequence, f"the sequence has expired: it was idle for {sequence.idle_seconds:g} s")
        return min((each.expires_ns for each in self.sequences), default=math.inf)

    def forget_runs(self, now: int) -> None:
        self.behind.clear()
        for sequence, line in list(self.sequences.items()):
            line.clear()
            sequence.drop_staged()
            self._rest(sequence, now)

    def _rest(self, sequence: RunSequence, now: int) -> None:
        if sequence.end_cause is None:
            sequence.expires_ns = now + sequence.idle_seconds * 1e9
        else:
            self.close(sequence, sequence.end_cause)
