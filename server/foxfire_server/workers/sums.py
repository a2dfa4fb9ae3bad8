"""A worker's reports to the tally, and the statistics, metrics and figures that it makes of their sums."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, cast

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from foxfire_server.door.entrance import Door
from foxfire_server.door.recent import Pace
from foxfire_server.repository.manager import Repository
from foxfire_server.status.figures import Figures
from foxfire_server.status.measures import Measures, slow_trace
from foxfire_server.workers.link import Link
from foxfire_server.workers.passing import Peers
from foxfire_server.workers.tally import NO_MODEL, Counts, Report

_SAME_IN_ALL = "foxfire_model_state"
_MOMENTS = ("_created", "process_start_time_seconds")


class Sums(Measures):
    """A slow request's number is made to tell which worker has its trace."""

    def __init__(self, door: Door, repository: Repository, parent: Link, peers: Peers) -> None:
        super().__init__(door, repository)
        self._parent, self._peers = parent, peers
        self._topics = {"metrics": self._own_metrics, "statistics": self._own_statistics, "figures": self._own_figures}

    def report(self, topic: str) -> Report:
        return self._topics[topic]()

    def hand_in(self) -> None:
        """Before this worker leaves, so that the tally keeps all that it has counted."""
        for topic in self._topics:
            self._parent.call("gather", topic)

    # Statistics

    def _own_statistics(self) -> Report:
        counts, last_requests = {}, {}
        for model in self._repository.serving():
            key, fields = (model.name, model.version), model.statistics.describe()
            last_requests[key] = fields.pop("last_inference")
            counts[key] = fields | {"batch_stats": {each.pop("batch_size"): each for each in fields["batch_stats"]}}
        return Report(counts, last_requests)

    def add_to_statistics(self, models: Sequence[dict[str, Any]]) -> None:
        """Replace this worker's numbers in the fields of each ModelStatistics."""
        counts, present = self._parent.call("gather", "statistics")
        for fields in models:
            if total := counts.get(key := (fields["name"], fields["version"])):
                fields |= total
                batches = sorted(total["batch_stats"].items())
                fields["batch_stats"] = [{"batch_size": size, **each} for size, each in batches]
                fields["last_inference"] = max((each.get(key, 0) for each in present.values()), default=0)

    # Metrics

    def _own_metrics(self) -> Report:
        counts: Counts = {}
        families, gauges = {}, {}
        for family in self._door.metrics.families():
            families[family.name] = (family.documentation, family.type)
            for name, labels, value, *_ in family.samples:
                key = (family.name, name, tuple(labels.items()))
                if family.type == "gauge" or name.endswith(_MOMENTS):
                    gauges[key] = value
                else:
                    counts.setdefault((labels.get("model", ""), labels.get("version", "")), {})[key] = value
        return Report({NO_MODEL: {}} | counts, (families, gauges))

    def metrics(self) -> bytes:
        return generate_latest(cast(Any, SimpleNamespace(collect=self._summed_families)))

    def _summed_families(self) -> Iterator[Metric]:
        counts, present = self._parent.call("gather", "metrics")
        values = {key: value for of_model in counts.values() for key, value in of_model.items()}
        families: dict[str, Metric] = {}
        for place, (described, gauges) in enumerate(present.values()):
            families |= {name: Metric(name, *each) for name, each in described.items()}
            for key, value in gauges.items():
                if key[1].endswith(_MOMENTS):
                    values[key] = min(values.get(key, value), value)
                elif not place or key[0] != _SAME_IN_ALL:
                    values[key] = values.get(key, 0) + value
        for (family, name, labels), value in values.items():
            if family in families:
                families[family].add_sample(name, dict(labels), value)
        yield from families.values()
        yield GaugeMetricFamily("foxfire_workers", "Workers that are serving.", len(present))

    # The status page

    def _own_figures(self) -> Report:
        counts, present = {}, {}
        for key, own in super().figures().items():
            counts[key] = {"answered": own.answered, "failed": own.failed}
            numbers = [each.number * self._peers.count + self._peers.index for each in own.slow]
            slow = [each._replace(number=number, recorded=None) for each, number in zip(own.slow, numbers, strict=True)]
            present[key] = own._replace(slow=slow)
        return Report(counts, present)

    def figures(self) -> dict[tuple[str, str], Figures]:
        counts, present = self._parent.call("gather", "figures")
        figures = {}
        for key, total in counts.items():
            parts: list[Figures] = [each[key] for each in present.values() if key in each]
            figures[key] = Figures(
                **total,
                waiting=sum(each.waiting for each in parts),
                pace=_joint_pace([each.pace for each in parts if each.pace]),
                slow=sorted((request for each in parts for request in each.slow), reverse=True),
            )
        return figures

    def trace(self, number: int) -> list[dict[str, Any]]:
        number, owner = divmod(number, self._peers.count)
        if owner == self._peers.index:
            return slow_trace(self._repository, number)
        events: list[dict[str, Any]] = self._peers.link_to(owner, "that request").call("slow_trace", number)
        return events


def _joint_pace(paces: Sequence[Pace]) -> Pace | None:
    """Each time that a worker remembers stands for a part of that worker's rate."""
    if not paces:
        return None
    rate = sum(each.per_second for each in paces)
    weighted = sorted((ns, each.per_second / len(each.times)) for each in paces for ns in each.times)

    def quantile(share: float) -> int:
        left = share * rate
        return next((ns for ns, weight in weighted if (left := left - weight) < 0), weighted[-1][0])

    return Pace(rate, quantile(0.5), quantile(0.99), [ns for ns, _ in weighted])
