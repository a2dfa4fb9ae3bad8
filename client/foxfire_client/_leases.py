"""Keeps a client's handles from expiring while it uses them, and releases those that it drops."""

import math
import weakref
from collections import deque
from contextlib import suppress

from foxfire.errors import FoxfireError, Status
from foxfire_client._channel import Call, Steps
from foxfire_proto.messages import pb

_PATIENCE_SECONDS = 5


class Leases:
    def __init__(self) -> None:
        self.renew_seconds = math.inf
        self._held: dict[str, tuple[str, weakref.finalize]] = {}
        self._dropped: deque[str] = deque()

    def add(self, owner: object, handle: str, release_method: str, lifetime: float) -> None:
        """The garbage collector must not make calls, so it only notes the handle of an `owner` that it frees."""
        self._held[handle] = release_method, weakref.finalize(owner, self._dropped.append, handle)
        self.renew_seconds = lifetime / 4

    def release(self, handle: str, timeout: float | None = None) -> Steps[None]:
        """If the server is busy or away, it is tried again later."""
        if (lease := self._held.get(handle)) is None:
            return
        lease[1].detach()
        try:
            yield from _unless_gone(lease[0], handle, timeout)
        except BaseException:
            self._dropped.append(handle)
            raise
        self._held.pop(handle, None)

    def release_dropped(self) -> Steps[None]:
        with suppress(FoxfireError, IndexError):
            while True:
                yield from self.release(self._dropped.popleft(), _PATIENCE_SECONDS)

    def renew(self) -> Steps[None]:
        if self._held:
            with suppress(FoxfireError):
                yield Call("KeepAlive", pb.Handles(handles=list(self._held)), self.renew_seconds + _PATIENCE_SECONDS)
        yield from self.release_dropped()

    def release_all(self) -> Steps[None]:
        """Runs are cancelled first, so that their graphs need not wait for them."""
        handles = {handle: method for handle, (method, _) in self._held.copy().items()}
        with suppress(FoxfireError):
            for handle in sorted(handles, key=lambda each: handles[each] != "ReleaseEvent"):
                if handles[handle] == "ReleaseEvent":
                    yield from _unless_gone("CancelEvent", handle, _PATIENCE_SECONDS)
                yield from self.release(handle, _PATIENCE_SECONDS)


def _unless_gone(method: str, handle: str, timeout: float | None) -> Steps[None]:
    """A handle that has expired is no fault."""
    try:
        yield Call(method, pb.Handle(handle=handle), timeout)
    except FoxfireError as error:
        if error.status not in (Status.INVALID_GRAPH, Status.INVALID_EVENT, Status.INVALID_STATE):
            raise
