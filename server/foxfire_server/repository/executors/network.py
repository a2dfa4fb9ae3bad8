"""An ONNX model, which the host computes."""

from collections.abc import Mapping, Sequence
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import Network, Run, RunSequence
from foxfire.text.decoding import Decoder
from foxfire_server.repository.queueing import Queueing
from foxfire_server.repository.served import Executor, RequestOptions


class NetworkExecutor(Executor):
    """A language model has a `decoder` too, which generates for the text routes and ends with it."""

    computes_inline = True

    def __init__(self, network: Network, queueing: Queueing, decoder: Decoder | None = None) -> None:
        self.target = self._network = network
        self._queueing, self._decoder = queueing, decoder

    @property
    def queue_depth(self) -> int:
        return self._network.queue_depth + (self._decoder.waiting if self._decoder else 0)

    @property
    def is_full(self) -> bool:
        return self._network.queue_depth >= max(self._network.lane.max_queue, 1)

    @property
    def memory_bytes(self) -> int:
        return self._network.report.memory_bytes + (self._decoder.network.report.memory_bytes if self._decoder else 0)

    def submit(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
        options: RequestOptions,
        *,
        wait: bool,
        sequence: RunSequence | None = None,
    ) -> Run:
        network, queue_options = self._network, self._queueing.default_options
        if options.priority or options.timeout_us:
            queue_options = self._queueing.options(options.priority, options.timeout_us)
        if options.sequence is not None and sequence is None and not options.is_step:
            message = "parameter 'sequence_id': the model keeps no state, since it has no sequence_batching"
            raise FoxfireError(Status.UNSUPPORTED_PROPERTY, message)
        run = network.prepare(
            inputs,
            outputs,
            timeout=options.timeout,
            trace=options.trace,
            sequence=sequence,
            is_step=options.is_step,
            **queue_options,
        )
        if options.on_prepared is not None:
            options.on_prepared(run)
        try:
            if wait:
                network.execute(run)
            else:
                network.start(run)
        except FoxfireError:
            if run.error is None:
                raise
        return run

    def open_sequence(self, idle_seconds: float) -> RunSequence:
        return self._network.open_sequence(idle_seconds=idle_seconds)

    def close_sequence(self, sequence: RunSequence) -> None:
        self._network.close_sequence(sequence)

    def abort(self, cause: FoxfireError) -> None:
        if self._decoder is not None:
            self._decoder.cancel_all(cause)
        self._network.cancel_runs(cause)

    def release(self) -> None:
        if self._decoder is not None:
            self._decoder.release()
        self._network.release()
