"""What a thread computes."""

from dataclasses import dataclass

from foxfire.host.devices.device import DeviceContext
from foxfire.host.running.itinerary import CompiledPartition
from foxfire.host.running.job import Job
from foxfire.host.running.lane import Lane


@dataclass(slots=True)
class Task:
    """One partition of a job, which holds a slot of the context's device unless it is paused."""

    lane: Lane
    job: Job
    partition: CompiledPartition
    context: DeviceContext

    @property
    def priority(self) -> int:
        return self.job.runs[0].priority

    @property
    def largest_request(self) -> int:
        self.job.largest_request = self.job.largest_request or max(map(self.lane.size_of, self.job.runs))
        return self.job.largest_request
