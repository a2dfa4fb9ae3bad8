"""The names that a repository knows, and the models that requests find under them."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.logs import log
from foxfire_server.repository import layout
from foxfire_server.repository.recipes import Recipe
from foxfire_server.repository.served import ServedModel
from foxfire_server.repository.snapshot import Origin
from foxfire_server.repository.watched_files import Fingerprint, WatchedFiles
from foxfire_server.settings import ServerSettings

MAX_UPLOADED_MODELS = 256


@dataclass
class Entry:
    """All that is known under one name. `versions` is replaced, never changed, and ends with the highest."""

    files: WatchedFiles
    versions: Mapping[str, ServedModel] = field(default_factory=dict)
    paths: Sequence[Path] = ()
    state: str = "UNAVAILABLE"
    reason: str = "not loaded"
    wanted: bool = False  # Whether a change on disk should load it.
    failed_at_start: bool = False  # Until it is loaded or unloaded.
    tried: Fingerprint | None = None
    seen: Fingerprint | None = None
    changes: int = 0  # A new number whenever `versions` is replaced.
    is_only_member: bool = False  # Whether it was loaded for an ensemble, and never asked for itself.
    ensemble: Sequence[Recipe] = ()  # As last read, if it is one.
    last_read: Origin | None = None  # Where `ensemble` came from, and whatever is being built.
    origin: Origin | None = None  # Of `versions`.
    members_tried: tuple[int, ...] = ()  # The `changes` of its members when it was last built.
    changing: threading.Lock = field(default_factory=threading.Lock)


class Catalog:
    """`on_change` is called, with no lock held that a request needs, when the models that are served have changed."""

    def __init__(self, roots: Sequence[layout.Root], settings: ServerSettings) -> None:
        self.roots, self._settings = tuple(roots), settings
        self.on_change: Callable[[], None] = lambda: None
        self._starting = True
        self._listings: dict[layout.Root, dict[str, list[Path]]] = {}
        self._entries: dict[str, Entry] = {}
        self._lock = threading.Lock()
        self._unused = threading.Condition(self._lock)

    def find(self, name: str, version: str = "") -> ServedModel:
        entry = self._entries.get(name)
        if entry is None:
            layout.check_name("model name", name)
            if self._starting:  # It may be among those that are still being found or downloaded.
                raise FoxfireError(Status.BACKEND_UNAVAILABLE, f"model {name!r} is not ready: the server is loading")
            raise FoxfireError(Status.INVALID_GRAPH, f"Request for unknown model: {name!r} is not found")
        versions = entry.versions
        if not versions:
            is_due = entry.wanted and entry.tried is None and (self._starting or self._settings.watch)
            if entry.state == "LOADING" or is_due:
                raise FoxfireError(Status.BACKEND_UNAVAILABLE, f"model {name!r} is not ready: it is loading")
            raise FoxfireError(Status.BACKEND_UNAVAILABLE, f"model {name!r} is not ready: {entry.reason}")
        model = versions.get(version) if version else list(versions.values())[-1]
        if model is None:
            message = f"Request for unknown model: {name!r} has no version {version!r}, only {', '.join(versions)}"
            raise FoxfireError(Status.INVALID_GRAPH, message)
        return model

    def acquire(self, name: str, version: str) -> ServedModel:
        """A model that accepts runs until `release`, even if it is replaced meanwhile."""
        with self._lock:
            model = self.find(name, version)
            model.users += 1
        return model

    def release(self, model: ServedModel) -> None:
        with self._lock:
            model.users -= 1
            if not model.users:
                self._unused.notify_all()

    def hold(self, name: str, version: str) -> ServedModel:
        """As `acquire`, for an ensemble, until `let_go`. A reload does not wait for that."""
        with self._lock:
            model = self.find(name, version)
            model.holders += 1
        return model

    def let_go(self, model: ServedModel) -> None:
        with self._lock:
            model.holders -= 1

    def serving(self, name: str | None = None) -> list[ServedModel]:
        entries = [entry for key, entry in sorted(self._entries.copy().items()) if name in (None, key)]
        return [model for entry in entries for model in entry.versions.values()]

    def serves_from(self, path: Path) -> bool:
        """Whether a model at or under this root is served."""
        entries = self._entries.copy().values()
        return any(each.is_relative_to(path) for entry in entries if entry.versions for each in entry.paths)

    def failed_at_start(self) -> list[str]:
        entries = self._entries.copy().items()
        return sorted(name for name, entry in entries if entry.failed_at_start and not entry.versions)

    def index(self) -> list[dict[str, str]]:
        self._scan()
        return self.states()

    def states(self) -> list[dict[str, str]]:
        """As of the last look at the disk. A ready model has a reason too if its last reload failed."""
        return [
            {"name": name, "version": version, "state": "READY" if version else entry.state, "reason": entry.reason}
            for name, entry in sorted(self._entries.copy().items())
            for version in entry.versions or [""]
        ]

    def add_root(self, root: layout.Root) -> None:
        self.roots += (root,)

    def root_at(self, source: Path) -> layout.Root | None:
        return next((root for root in self.roots if root.path == source), None)

    @contextmanager
    def _changing(self, name: str, create: bool = False) -> Iterator[Entry]:
        """One load or unload of a name at a time."""
        layout.check_name("model name", name)
        while True:
            with self._lock:
                if create and name not in self._entries:
                    if sum(not each.paths for each in self._entries.values()) >= MAX_UPLOADED_MODELS:
                        message = f"the limit of {MAX_UPLOADED_MODELS} uploaded models is reached"
                        raise FoxfireError(Status.NO_SYSTEM_RESOURCES, message)
                    self._entries[name] = Entry(WatchedFiles(name))
                entry = self._entries.get(name)
            if entry is None:
                raise FoxfireError(Status.INVALID_GRAPH, f"Request for unknown model: {name!r} is not found")
            with entry.changing:
                with self._lock:
                    if self._entries.get(name) is not entry:  # A scan dropped it before it was locked.
                        continue
                yield entry
                return

    def _scan(self) -> None:
        found = self._discover()
        with self._lock:
            for name in sorted(found.keys() - self._entries.keys()):
                wanted = any(matches(name, pattern) for pattern in self._settings.load_model)
                self._entries[name] = Entry(WatchedFiles(name), wanted=wanted)
            gone = []
            for name, entry in list(self._entries.items()):
                entry.paths = found.get(name, ())
                if not (entry.paths or entry.versions or entry.changing.locked()):
                    gone.append(self._entries.pop(name))
        if gone:
            self.on_change()

    def _discover(self) -> dict[str, list[Path]]:
        """A root that cannot be listed is taken to hold what it did before, and does not hide the others."""
        found: dict[str, list[Path]] = {}
        for root in self.roots:
            try:
                self._listings[root] = layout.discover([root])
            except OSError as error:
                log("cannot list the models", logging.WARNING, error=str(error))
            for name, paths in self._listings.get(root, {}).items():
                found[name] = list(dict.fromkeys([*found.get(name, ()), *paths]))
        return layout.tell_apart(found)


def matches(name: str, pattern: str) -> bool:
    """Whether a value of --load-model asks for this model."""
    return name == pattern or fnmatchcase(name, pattern)
