"""What a model's `dynamic_batching` makes of each request's `priority` and `timeout`."""

from typing import Any, TypedDict

from foxfire.errors import FoxfireError, Status
from foxfire_proto.open_inference import messages

_DEFAULT_LEVEL = 2  # Leaves level 1 to overtake requests that name none.
# For a model that states no policy. Triton's default would ignore the request's timeout.
_DEFAULT_POLICY = messages.ModelQueuePolicy(allow_timeout_override=True)


class QueueOptions(TypedDict, total=False):
    """Arguments of `Network.prepare`."""

    priority: int
    queue_timeout: float
    yield_after: float
    max_peers: int


def check_levels(batching: Any) -> None:
    if not batching.priority_levels:
        return
    named = [("default_priority_level", batching.default_priority_level)]
    named += [("a key of priority_queue_policy", level) for level in batching.priority_queue_policy]
    for what, level in named:
        if not 1 <= level <= batching.priority_levels:
            message = f"{what} must be from 1 to priority_levels, which is {batching.priority_levels}; got {level}"
            raise FoxfireError(Status.INVALID_PROPERTY, message)


class Queueing:
    """Without `priority_levels` any level is taken, and all share one policy and one bound."""

    def __init__(self, config: Any) -> None:
        batching, sequences = config.dynamic_batching, config.sequence_batching
        delays = [each.max_queue_delay_microseconds for each in (batching, sequences.direct, sequences.oldest)]
        self.max_delay: float = max(delays) / 1e6
        self._levels: int = batching.priority_levels
        self._default_level: int = batching.default_priority_level or _DEFAULT_LEVEL
        stated = batching.HasField("default_queue_policy")
        self._default_policy = batching.default_queue_policy if stated else _DEFAULT_POLICY
        self._policies = dict(batching.priority_queue_policy) if self._levels else {}
        self.default_options = self.options(0, 0)

    def max_queue(self, server_limit: int) -> int:
        """The bound on all levels together. It leaves room for each level that has a bound of its own."""
        size: int = self._default_policy.max_queue_size
        if not self._levels:
            return size or server_limit
        return server_limit + size * self._levels + sum(each.max_queue_size for each in self._policies.values())

    def options(self, priority: int, timeout_us: int) -> QueueOptions:
        """For a request with these parameters, each 0 if it is absent."""
        is_level = priority > 0 and (priority <= self._levels or not self._levels)
        level = priority if is_level else self._default_level
        policy = self._policies.get(level, self._default_policy)
        # The host compares priorities across models, so each model's default level is its 0.
        options = QueueOptions(priority=level - self._default_level)
        timeouts = (policy.default_timeout_microseconds, timeout_us if policy.allow_timeout_override else 0)
        if seconds := min(filter(None, timeouts), default=0) / 1e6:
            options["yield_after" if policy.timeout_action == policy.DELAY else "queue_timeout"] = seconds
        if self._levels and policy.max_queue_size:
            options["max_peers"] = policy.max_queue_size
        return options
