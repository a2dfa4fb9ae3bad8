"""Tables of handles that cannot be guessed, and the bounds on what they hold."""

import math
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from foxfire.errors import FoxfireError, Status
from foxfire.forking import fork_safe_lock


@dataclass(frozen=True)
class HandleLimits:
    """In process there are none: the caller owns what it has not released."""

    max_graphs: int = sys.maxsize
    max_events: int = sys.maxsize
    max_held_bytes: int = sys.maxsize
    handle_seconds: float = math.inf


class Resource:
    """What a handle stands for. To use an event is to use its graph, and to use a graph is to use its backend."""

    def __init__(self, parent: "Resource | None" = None) -> None:
        self.parent = parent
        self.used_at = time.monotonic()
        self.pins: set[object] = set()

    def lineage(self) -> Iterator["Resource"]:
        resource: Resource | None = self
        while resource is not None:
            yield resource
            resource = resource.parent

    def touch(self) -> None:
        for resource in self.lineage():
            resource.used_at = time.monotonic()

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """It does not expire while a call is busy with it."""
        pin = object()
        for resource in self.lineage():
            resource.pins.add(pin)
        try:
            yield
        finally:
            self.touch()
            for resource in self.lineage():
                resource.pins.discard(pin)

    def abandon(self, cause: FoxfireError) -> None:
        """Its owner has gone: stop its work and free what it holds, without blocking."""


ResourceT = TypeVar("ResourceT", bound=Resource)


class HandleTable(Generic[ResourceT]):
    def __init__(self, kind: str, unknown: Status, limit_name: str, limit: int, lifetime: float) -> None:
        self._kind = kind
        self._unknown = unknown
        self._limit_name = limit_name
        self._limit = limit
        self._lifetime = lifetime
        self._entries: dict[str, ResourceT] = {}
        self._lock = fork_safe_lock()

    def values(self) -> list[ResourceT]:
        with self._lock:
            return list(self._entries.values())

    def check_room(self) -> None:
        if len(self._entries) >= self._limit:
            message = f"too many {self._kind}s; release some: the limit {self._limit_name} is {self._limit}"
            raise FoxfireError(Status.NO_SYSTEM_RESOURCES, message)

    def add(self, resource: ResourceT) -> str:
        handle = f"{self._kind}-{secrets.token_hex(16)}"
        resource.touch()
        with self._lock:
            self.check_room()
            self._entries[handle] = resource
        return handle

    def find(self, handle: str) -> ResourceT | None:
        with self._lock:
            resource = self._entries.get(handle)
            if resource is not None:
                resource.touch()
        return resource

    def get(self, handle: str) -> ResourceT:
        if (resource := self.find(handle)) is None:
            raise self._not_found()
        return resource

    def pop(self, handle: str) -> ResourceT:
        with self._lock:
            resource = self._entries.pop(handle, None)
        if resource is None:
            raise self._not_found()
        return resource

    def expire(self) -> None:
        oldest = time.monotonic() - self._lifetime
        with self._lock:
            idle = [handle for handle, each in self._entries.items() if each.used_at < oldest and not each.pins]
            expired = [self._entries.pop(handle) for handle in idle]
        for resource in expired:
            message = f"the {self._kind} expired; the limit handle_seconds is {self._lifetime:g}"
            resource.abandon(FoxfireError(Status.CANCELLED, message))

    def _not_found(self) -> FoxfireError:
        cause = "it has been released, or is not a handle of that kind"
        if self._lifetime < math.inf:
            cause = f"it was released, expired after {self._lifetime:g} s without use, died with its worker"
            cause += ", or came from another server"
        return FoxfireError(self._unknown, f"unknown {self._kind} handle: {cause}")


class Holdings:
    """The bytes held for callers between their calls: bound inputs, those of unfinished runs, and unread outputs."""

    def __init__(self, limit: int) -> None:
        self.bounded = limit < sys.maxsize
        self._limit = limit
        self._held: dict[object, int] = {}
        self._total = 0
        self._lock = fork_safe_lock()

    def hold(self, owner: object, nbytes: int) -> None:
        """Set how much `owner` holds; 0 forgets it."""
        with self._lock:
            total = self._total - self._held.get(owner, 0) + nbytes
            if total > self._limit:
                cause = f"cannot hold {nbytes} more bytes of inputs and unread outputs; release some events"
                raise FoxfireError(Status.NO_SYSTEM_RESOURCES, f"{cause}: the limit max_held_bytes is {self._limit}")
            self._total = total
            self._held[owner] = nbytes
            if not nbytes:
                del self._held[owner]
