"""The one way in, for every protocol and both ports."""

from collections.abc import Mapping

from foxfire_server.door.access import Policy, Right
from foxfire_server.door.budgets import Budgets, stopping
from foxfire_server.door.metrics import Metrics
from foxfire_server.door.shared_memory import SharedRegions
from foxfire_server.door.stalls import Stalls
from foxfire_server.door.threads import RequestThreads
from foxfire_server.door.visit import Visit
from foxfire_server.settings import ServerSettings


class Door:
    """`ready` and `stopping` are set by whoever loads the models and stops the server."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.policy = Policy(settings.host, settings.infer_token, settings.load_token, settings.allow_open_loading)
        self.budgets = Budgets.of(settings)
        self.regions = SharedRegions(settings.allow_shared_memory)
        self.threads = RequestThreads()
        self.stalls = Stalls()
        self.metrics = Metrics(self.budgets, self.stalls)
        self.ready = self.stopping = False

    def open_visit(self, call: str, headers: Mapping[str, str]) -> Visit:
        """The caller must `release` it."""
        return Visit(call, headers, self.budgets, self.metrics)

    def admit(self, visit: Visit, right: Right, *, takes_place: bool = True) -> None:
        """Refuse a request, before its body is read, unless it has the right and there is room for it."""
        self.policy.require(right, visit.headers.get("authorization"), from_page="origin" in visit.headers)
        if takes_place:
            visit.take_place(self.budgets.requests)

    def refuse_if_stopping(self) -> None:
        """For new work. A stopping server still answers the calls that collect what it has accepted."""
        if self.stopping:
            raise stopping()
