"""A worker's Open Inference calls. Those that change the server go through the parent, and so reach every worker."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import HostManager
from foxfire_server.door.elsewhere import OwnedElsewhereError
from foxfire_server.door.entrance import Door
from foxfire_server.door.shared_memory import SharedRegion, SharedRegions
from foxfire_server.door.visit import Visit
from foxfire_server.open_inference.calls import OpenInferenceCalls
from foxfire_server.open_inference.diagnostics import LogSettings, TraceSettings, TraceValues
from foxfire_server.open_inference.inference import Inference
from foxfire_server.open_inference.tensors import Request
from foxfire_server.repository.manager import Repository
from foxfire_server.workers.link import Link
from foxfire_server.workers.passing import Passing, Peers
from foxfire_server.workers.sums import Sums


class WorkerRegions(SharedRegions):
    def __init__(self, enabled: bool, parent: Link) -> None:
        super().__init__(enabled)
        self._parent = parent

    def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._parent.call("register_region", name, key, offset, byte_size)

    def unregister(self, name: str = "") -> None:
        self._parent.call("unregister_region", name)

    def add_here(self, name: str, key: str, offset: int, byte_size: int, descriptor: int) -> None:
        if descriptor < 0:  # The system drops one for which the process has no room.
            raise FoxfireError(Status.NO_SYSTEM_RESOURCES, f"cannot open {key!r}: too many open files")
        os.set_inheritable(descriptor, False)
        self._add(SharedRegion(name, key, offset, byte_size, descriptor))

    def drop_here(self, name: str) -> None:
        super().unregister(name)


class _WorkerLogSettings(LogSettings):
    def __init__(self, parent: Link) -> None:
        self._parent = parent

    def exchange(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = self._parent.call("log_settings", dict(changes))
        return settings


class WorkerCalls(OpenInferenceCalls):
    def __init__(
        self,
        door: Door,
        host: HostManager,
        repository: Repository,
        traces: TraceSettings,
        *,
        parent: Link,
        peers: Peers,
        passing: Passing,
        sums: Sums,
    ) -> None:
        super().__init__(door, host, repository, traces)
        self._parent, self._peers, self._passing, self._sums = parent, peers, passing, sums
        self.log_settings = _WorkerLogSettings(parent)

    def start(self, request: Request, visit: Visit, *, wait: bool) -> Inference:
        id = request.parameters.get("sequence_id")
        if id and (owner := self._peers.owner_of_sequence(id)) != self._peers.index:
            raise OwnedElsewhereError(owner, functools.partial(self._passing.begin_streamed, owner))
        return super().start(request, visit, wait=wait)

    def statistics(self, name: str, version: str) -> dict[str, Any]:
        fields = super().statistics(name, version)
        self._sums.add_to_statistics(fields["model_stats"])
        return fields

    def trace_settings(self, model: str, changes: TraceValues) -> TraceValues:
        if model:
            self.repository.find(model)
        settings: TraceValues = self._parent.call("trace_settings", model, changes)
        return settings

    def _load(self, name: str, config: str | None, files: Mapping[int, bytes]) -> None:
        self._parent.call("change", "load", name, config, files)

    def _unload(self, name: str, with_members: bool) -> None:
        self._parent.call("change", "unload", name, with_members)
