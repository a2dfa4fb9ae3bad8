"""Loads what a server was started with, and says afterwards whether that is served."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from foxfire.errors import FoxfireError, Status
from foxfire.hub import is_address
from foxfire_server.door.logs import log
from foxfire_server.repository import hub, layout
from foxfire_server.repository.catalog import matches
from foxfire_server.repository.manager import Repository, log_failure
from foxfire_server.repository.recipes import unreadable
from foxfire_server.repository.snapshot import Mismatches, Snapshot
from foxfire_server.repository.text import warn_of_unused_options
from foxfire_server.settings import ServerSettings


class Startup:
    """`paths` are as the command line gives them."""

    def __init__(self, repository: Repository, paths: Sequence[str], settings: ServerSettings) -> None:
        self._repository, self._paths, self._settings = repository, paths, settings
        self._asks_for_models = bool(paths) and any(settings.load_model)
        self._lacking: list[str] = []  # The paths that could not be downloaded or read.
        self._loaded = False

    def load(self, stop: threading.Event) -> None:
        """Raises for a fault if `exit_on_error` says so or, without it, if nothing is served or watched for."""
        faults = [fault for path in self._paths if not stop.is_set() and (fault := self._add(path))]
        faults += self._repository.load_wanted(stop)
        if faults and self._exits_on_error():
            raise faults[0]
        if self._asks_for_models:
            self._warn_of_absent_models()
        warn_of_unused_options(self._settings, self._known_names())
        self._loaded = True

    def obstacle(self) -> str | None:
        """Why the server is not ready, or None if it is. It neither waits nor reads the disk."""
        repository = self._repository
        if not self._loaded:
            return "the models are loading"
        if not self._settings.strict_readiness:
            return None
        self._lacking = [path for path in self._lacking if not repository.serves_from(Path(path))]
        if failed := [*self._lacking, *repository.failed_at_start()]:
            return f"failed to load {', '.join(map(repr, failed))}"
        if self._asks_for_models and not repository.serving() and not repository.unloaded_on_request:
            return "it has none of the models that were asked for"
        return None

    def snapshot(self) -> Snapshot:
        return self._repository.snapshot()._replace(obstacle=self.obstacle(), lacking=tuple(self._lacking))

    def adopt(
        self, snapshot: Snapshot, upload_of: Callable[[str], Mapping[int, bytes]], stop: threading.Event
    ) -> Mismatches:
        """Instead of `load`, in a worker that follows another. Only its first loads end early on `stop`."""
        if self._loaded:  # It serves during a drain, and must give the same answers as the others.
            stop = threading.Event()
        self._lacking, self._loaded = list(snapshot.lacking), True
        return self._repository.adopt(snapshot, upload_of, stop)

    def withdraw(self, name: str, fault: FoxfireError, at_start: bool) -> None:
        """A model that another worker cannot load. At the start this raises if `load` would have."""
        self._repository.withdraw(name, fault.message, at_start=at_start)
        if at_start and self._exits_on_error():
            raise fault

    def _exits_on_error(self) -> bool:
        if self._settings.exit_on_error is not None:
            return self._settings.exit_on_error
        return not self._repository.serving() and not (self._settings.watch and self._repository.roots)

    def _add(self, text: str) -> FoxfireError | None:
        """Give the repository one more root, or log and return the reason why it holds nothing."""
        path = text
        try:
            path = layout.split_name(text)[1]
            root = hub.root_of(text)
            self._repository.add_root(root)
            check_readable(root)
        except FoxfireError as error:
            log_failure(error, path=path)
            # Under a watch, a path that has yet to come is no worse than one that has gone.
            if is_address(path) or not self._settings.watch:
                self._lacking.append(path)
            return error
        return None

    def _known_names(self) -> set[str]:
        texts = [model.text for model in self._repository.serving() if model.text is not None]
        names = {entry["name"] for entry in self._repository.states()}
        return names.union(*((text.id, *text.aliases) for text in texts))

    def _warn_of_absent_models(self) -> None:
        names = list(dict.fromkeys(entry["name"] for entry in self._repository.index()))
        if not names:
            log("found no model", logging.WARNING, expected="NAME.onnx or NAME/VERSION/model.onnx")
            return
        for pattern in filter(None, self._settings.load_model):
            if not any(matches(name, pattern) for name in names):
                log("--load-model matches no model", logging.WARNING, pattern=pattern, models=" ".join(names[:20]))


def check_readable(root: layout.Root) -> None:
    try:
        if not root.path.exists():
            raise FoxfireError(Status.INVALID_MODEL, f"there is no file or folder {str(root.path)!r}")
        layout.discover([root])
    except OSError as error:
        raise unreadable(error) from None
