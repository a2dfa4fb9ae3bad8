"""A model with `sequence_batching`: from the ids that clients choose to the sequences that an executor keeps."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import Run
from foxfire.host.running.run import RunTarget
from foxfire.host.running.turns import MAX_SEQUENCES
from foxfire_server.repository.config import Config
from foxfire_server.repository.sequencing import Controls, SequenceMark, idle_microseconds
from foxfire_server.repository.served import Executor, RequestOptions

_FIRST_SWEEP = 64


class OpenSequence(Protocol):
    @property
    def end_cause(self) -> str | None:
        """None until it has been closed or has expired."""


class KeepsSequences(Protocol):
    """An executor that runs the requests of a sequence one at a time, in order of arrival."""

    target: RunTarget
    computes_inline: bool

    @property
    def queue_depth(self) -> int: ...

    @property
    def memory_bytes(self) -> int: ...

    def open_sequence(self, idle_seconds: float) -> OpenSequence: ...

    def close_sequence(self, sequence: Any) -> None: ...

    def submit(
        self, inputs: Mapping[str, Any], outputs: Sequence[str], options: RequestOptions, *, wait: bool, sequence: Any
    ) -> Run: ...

    def abort(self, cause: FoxfireError) -> None: ...

    def release(self) -> None: ...


class SequenceExecutor(Executor):
    """A request that is refused changes nothing, so it can be sent again. One that starts and fails leaves no sequence.

    The messages hold Triton's words, which its clients match.
    """

    def __init__(self, inner: KeepsSequences, config: Config, controls: Controls) -> None:
        self.target, self._inner, self._controls = inner.target, inner, controls
        self.computes_inline = inner.computes_inline
        self._has_rows, self._idle_seconds = config.max_batch_size > 0, idle_microseconds(config) / 1e6
        self._lock = threading.Lock()
        self._open: dict[int | str, OpenSequence] = {}
        self._sweep_at = _FIRST_SWEEP

    @property
    def queue_depth(self) -> int:
        return self._inner.queue_depth

    @property
    def memory_bytes(self) -> int:
        return self._inner.memory_bytes

    def submit(self, inputs: Mapping[str, Any], outputs: Sequence[str], options: RequestOptions, *, wait: bool) -> Run:
        mark = options.sequence
        if mark is None:
            raise self._refusal("must specify a non-zero or non-empty correlation ID, as the parameter 'sequence_id'")
        if self._has_rows and any(value.shape[:1] not in ((), (1,)) for value in inputs.values()):
            raise self._refusal("must specify batch-size 1, since it is a step of one sequence")
        feed = {**inputs, **self._controls.for_request(mark)}
        sequence = self._new_sequence() if mark.starts else self._find(mark)
        try:
            # A request that starts or ends a sequence must do so before it is computed, for the next may be here.
            is_inline = wait and not mark.starts and not mark.ends
            run = self._inner.submit(feed, outputs, options, wait=is_inline, sequence=sequence)
        except BaseException:
            if mark.starts:
                self._inner.close_sequence(sequence)
            raise
        was_refused = run.error is not None and not run.started_ns
        if mark.starts:
            if not was_refused:
                self._enter(mark.id, sequence)
            run.add_done_callback(lambda run: None if run.error is None else self._close(mark.id, sequence))
        if mark.ends and not was_refused:
            self._close(mark.id, sequence)
        return run

    def has_sequences(self) -> bool:
        return any(each.end_cause is None for each in self._open.copy().values())

    def has_sequence(self, id: int | str) -> bool:
        sequence = self._open.get(id)
        return sequence is not None and sequence.end_cause is None

    def end_sequence(self, id: int | str) -> None:
        if (sequence := self._open.get(id)) is not None:
            self._close(id, sequence)

    def abort(self, cause: FoxfireError) -> None:
        self._inner.abort(cause)

    def release(self) -> None:
        self._inner.release()
        with self._lock:
            self._open.clear()

    def _refusal(self, demand: str) -> FoxfireError:
        return FoxfireError(Status.INVALID_VALUE, f"inference request to model {self.target.name!r} {demand}")

    def _find(self, mark: SequenceMark) -> OpenSequence:
        sequence = self._open.get(mark.id)
        if sequence is None or sequence.end_cause is not None:
            unknown = f"it was not started, has ended, was idle for {self._idle_seconds:g} s, or died with its worker"
            cause = f"{mark.id!r:.80} is not open: {unknown if sequence is None else sequence.end_cause}"
            raise self._refusal(f"must specify the START flag on the first request of the sequence; {cause}")
        return sequence

    def _new_sequence(self) -> OpenSequence:
        with self._lock:
            if len(self._open) >= self._sweep_at:  # Those that expired are forgotten whenever the table has doubled.
                self._open = {id: each for id, each in self._open.items() if each.end_cause is None}
                self._sweep_at = min(max(2 * len(self._open), _FIRST_SWEEP), MAX_SEQUENCES)
            if len(self._open) >= MAX_SEQUENCES:
                message = f"the model has too many sequences, try again later; the limit is {MAX_SEQUENCES}"
                raise FoxfireError(Status.NO_DEVICE_RESOURCES, message)
        return self._inner.open_sequence(self._idle_seconds)

    def _enter(self, id: int | str, sequence: OpenSequence) -> None:
        """An id that is started again begins afresh. The requests that its old sequence accepted still run."""
        with self._lock:
            previous, self._open[id] = self._open.get(id), sequence
        if previous is not None:
            self._inner.close_sequence(previous)

    def _close(self, id: int | str, sequence: OpenSequence) -> None:
        with self._lock:
            if self._open.get(id) is sequence:
                del self._open[id]
        self._inner.close_sequence(sequence)
