"""A model that is being served, and what every kind of model offers to those who call it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import Network, Run
from foxfire.host.running.run import RunTarget
from foxfire.tracing import Trace
from foxfire_server.door.statistics import Statistics
from foxfire_server.repository.config import Config
from foxfire_server.repository.queueing import Queueing
from foxfire_server.repository.sequencing import SequenceMark
from foxfire_server.repository.signature import Signature
from foxfire_server.repository.text import ServedText

_QUICK_NS = 250_000  # About what it costs to give a request to another thread and to batch it.


class RequestOptions(NamedTuple):
    """All of a request but its tensors.

    `timeout` is the seconds left to its deadline, while `priority` and `timeout_us` are Triton's parameters, or 0.
    `on_prepared` may raise to keep the run from starting. `is_step` and `trace` are as in `Network.prepare`.
    """

    timeout: float | None = None
    on_prepared: Callable[[Run], None] | None = None
    id: str = ""
    parameters: Mapping[str, Any] = MappingProxyType({})
    priority: int = 0
    timeout_us: int = 0
    sequence: SequenceMark | None = None
    is_step: bool = False
    trace: Trace | None = None


class Executor(ABC):
    """Computes one version of a model. `target` is what its runs give as their `network`."""

    target: RunTarget
    members: Sequence["ServedModel"] = ()  # The models that it cannot do without.
    computes_inline = False  # Whether `submit` can compute a run on the caller's thread.

    @property
    def is_full(self) -> bool:
        """Whether it is known that a request would be refused now, for lack of room in the queue."""
        return False

    @abstractmethod
    def submit(self, inputs: Mapping[str, Any], outputs: Sequence[str], options: RequestOptions, *, wait: bool) -> Run:
        """Start a run, or raise if the request does not fit. A run that finds no room comes back as failed.

        With `wait`, it may be computed on this thread.
        """

    @abstractmethod
    def release(self) -> None:
        """Refuse new runs, wait for those in flight, and free what it holds."""

    @abstractmethod
    def abort(self, cause: FoxfireError) -> None:
        """End the runs in flight."""

    @property
    def queue_depth(self) -> int:
        return 0

    @property
    def memory_bytes(self) -> int:
        return 0

    def has_sequences(self) -> bool:
        return False

    def has_sequence(self, id: int | str) -> bool:
        return False

    def end_sequence(self, id: int | str) -> None:  # noqa: B027
        """If it has one."""


@dataclass(eq=False)
class ServedModel:
    """`config` is as the ModelConfig call reports it.

    The repository's lock guards `users`, the requests that are being started, and `holders`, the ensembles that have
    it as a member. `earlier` are the models with sequences that it has replaced.
    """

    name: str
    version: str
    executor: Executor
    signature: Signature
    config: Config
    queueing: Queueing
    text: ServedText | None = None
    statistics: Statistics = field(default_factory=Statistics)
    users: int = 0
    holders: int = 0
    earlier: Sequence["ServedModel"] = ()

    @property
    def queue_depth(self) -> int:
        return self.executor.queue_depth

    @property
    def is_quick(self) -> bool:
        """Whether its runs are usually too short to be worth another thread."""
        is_short = self.statistics.usual_compute_ns < _QUICK_NS
        return is_short and self.executor.computes_inline and not self.queueing.max_delay

    @property
    def network(self) -> Network:
        """For those who run the model on the host themselves."""
        target = self.executor.target
        if not isinstance(target, Network) or self.config.HasField("sequence_batching"):
            kind = "an ensemble, a Python step or a model with sequence_batching"
            raise FoxfireError(Status.UNSUPPORTED_PROPERTY, f"model {self.name!r} is {kind}; call it by Open Inference")
        return target

    def result_of(self, run: Run, options: RequestOptions) -> dict[str, Any]:
        """Wait for it. If it never left the queue, the error is Triton's: clients retry, and some match the text."""
        try:
            return run.result()
        except FoxfireError as error:
            if run.started_ns:
                raise
            if error.status is Status.NO_DEVICE_RESOURCES:
                raise error.within("Exceeds maximum queue size") from None
            patience = self.queueing.options(options.priority, options.timeout_us).get("queue_timeout")
            if error.status is Status.DEADLINE_EXCEEDED and patience and run.queue_ns >= int(patience * 1e9):
                raise FoxfireError(Status.NO_DEVICE_RESOURCES, f"Request timeout expired: {error.message}") from None
            raise

    def take_over_from(self, replaced: Sequence["ServedModel"]) -> None:
        """Those that have no sequence yet count too, since one may begin before they are out of use."""
        older = [each for model in replaced for each in model.earlier if each.holders or each.executor.has_sequences()]
        self.earlier = [each for each in (*replaced, *older) if each.config.HasField("sequence_batching")]
        for model in replaced:
            model.earlier = [each for each in model.earlier if each in older]

    def for_sequence(self, mark: SequenceMark | None) -> "ServedModel":
        """A sequence stays with the model that it began on, whatever has been loaded since."""
        if mark is not None:
            for model in self.earlier:
                if mark.starts:
                    model.executor.end_sequence(mark.id)
                elif model.executor.has_sequence(mark.id):
                    return model
        return self
