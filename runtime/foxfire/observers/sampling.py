"""Which runs are traced for the exporters. It can be changed while they come."""

import threading
from dataclasses import dataclass


@dataclass
class TraceSampling:
    """One run in `every` is traced, or with 0 only those that callers ask for, until none is `remaining`."""

    every: int
    enabled: bool = True
    remaining: int | None = None
    seen: int = 0


class TraceSampler:
    """`by_model` holds the models that do not follow the `default`."""

    def __init__(self, every: int) -> None:
        self.default = TraceSampling(every)
        self.by_model: dict[str, TraceSampling] = {}
        self._lock = threading.Lock()

    def takes(self, model: str, is_wanted: bool) -> bool:
        """Whether to trace a run. One that its caller wants traced need not wait for its turn."""
        sampling = self.by_model.get(model, self.default)
        with self._lock:
            if not sampling.enabled or sampling.remaining == 0:
                return False
            is_due = sampling.every > 0 and sampling.seen % sampling.every == 0
            sampling.seen += 1
            if sampling.remaining is not None and (is_due or is_wanted):
                sampling.remaining -= 1
        return is_due or is_wanted
