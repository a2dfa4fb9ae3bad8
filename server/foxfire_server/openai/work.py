"""A text request takes many runs, and is counted and cancelled as one."""

import time
from collections.abc import Mapping, Sequence

from foxfire.dtypes import Array, Value
from foxfire.errors import FoxfireError
from foxfire.host.manager import Run
from foxfire.text.decoding import Generation
from foxfire.tracing import Trace
from foxfire_server.door.visit import Visit
from foxfire_server.repository.served import ServedModel


class Work:
    """The runs and generations of a request for so many `rows`. Its times are the sums of theirs."""

    request_id = ""

    def __init__(self, model: ServedModel, visit: Visit, rows: int) -> None:
        self.rows = rows
        self.queued_ns = self.ended_ns = time.monotonic_ns()
        self._model, self._visit = model, visit
        self._parts: list[Run | Generation] = []
        visit.follow(self)

    @property
    def started_ns(self) -> int:
        return next((part.started_ns for part in self._parts if part.started_ns), 0)

    @property
    def queue_ns(self) -> int:
        return sum(part.queue_ns for part in self._parts)

    @property
    def compute_ns(self) -> int:
        return sum(part.compute_ns for part in self._parts)

    @property
    def error(self) -> FoxfireError | None:
        return next((part.error for part in self._parts if part.error is not None), None)

    @property
    def trace(self) -> Trace | None:
        """Of the first run that has one."""
        return next((part.trace for part in self._parts if isinstance(part, Run) and part.trace is not None), None)

    def cancel(self) -> None:
        for part in self._parts:
            part.cancel()

    def add(self, part: Run | Generation) -> None:
        if not self._parts:  # Tokenising comes before.
            self.queued_ns = time.monotonic_ns()
        self._parts.append(part)
        self._visit.check_present()

    def end(self) -> None:
        """The last result has been computed, and what follows is the writing of the answer."""
        self.ended_ns = time.monotonic_ns()

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str], *, ragged: bool) -> Mapping[str, Value]:
        """As `Network.run`, under the model's queue policy."""
        network, options = self._model.network, self._model.queueing.default_options
        run = network.prepare(inputs, outputs, ragged=ragged, **options)
        run.request_id = self.request_id
        self.add(run)
        results = network.execute(run)
        self.end()
        return results
