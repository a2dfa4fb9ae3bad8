"""Loads, reloads and unloads the served models without dropping a request."""

import logging
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import HostManager, Network, Run
from foxfire_proto.open_inference import messages
from foxfire_server.door.logs import log
from foxfire_server.door.statistics import Statistics
from foxfire_server.repository import config as configs
from foxfire_server.repository import layout
from foxfire_server.repository.model import Recipe, ServedModel, build
from foxfire_server.settings import ServerSettings

MAX_UPLOADED_MODELS = 256


@dataclass
class _Entry:
    """All that is known under one name. `versions` is replaced, never changed, and ends with the highest."""

    versions: Mapping[str, ServedModel] = field(default_factory=dict)
    paths: Sequence[Path] = ()
    state: str = "UNAVAILABLE"
    reason: str = "not loaded"
    wanted: bool = False  # Whether a change on disk should load it.
    tried: layout.Fingerprint | None = None
    seen: layout.Fingerprint | None = None
    changing: threading.Lock = field(default_factory=threading.Lock)


class Repository:
    def __init__(self, host: HostManager, roots: Sequence[layout.Root], settings: ServerSettings) -> None:
        self._host, self._roots, self._settings = host, roots, settings
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()
        self._unused = threading.Condition(self._lock)
        self._statistics: weakref.WeakKeyDictionary[Network, Statistics] = weakref.WeakKeyDictionary()
        self.other_runs = Statistics()  # Of the graphs that ONNXIFI clients load.
        host.add_observer(self._observe)
        self._scan()

    def _observe(self, run: Run) -> None:
        if run.started_ns:
            self._statistics.get(run.network, self.other_runs).add_run(run)

    # Looking models up

    def find(self, name: str, version: str = "") -> ServedModel:
        entry = self._entries.get(name)
        if entry is None:
            layout.check_name("model name", name)
            raise FoxfireError(Status.INVALID_GRAPH, f"Request for unknown model: {name!r} is not found")
        versions = entry.versions
        if not versions:
            if entry.state == "LOADING" or (entry.wanted and entry.tried is None):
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

    @contextmanager
    def network(self, name: str, version: str = "") -> Iterator[Network]:
        model = self.acquire(name, version)
        try:
            yield model.network
        finally:
            self.release(model)

    def serving(self, name: str | None = None) -> list[ServedModel]:
        entries = [entry for key, entry in sorted(self._entries.copy().items()) if name in (None, key)]
        return [model for entry in entries for model in entry.versions.values()]

    def index(self) -> list[dict[str, str]]:
        """A ready model has a reason too if its last reload failed."""
        self._scan()
        return [
            {"name": name, "version": version, "state": "READY" if version else entry.state, "reason": entry.reason}
            for name, entry in sorted(self._entries.copy().items())
            for version in entry.versions or [""]
        ]

    # Changing them

    def load_wanted(self, stop: threading.Event) -> list[FoxfireError]:
        """The first load of each model, and its faults. One that fails does not stop the rest."""
        faults = []
        for name, entry in self._entries.copy().items():
            if entry.wanted and not stop.is_set():
                try:
                    self.load(name)
                except FoxfireError as error:
                    faults.append(error)
        return faults

    def load(self, name: str, config: str | None = None, files: Mapping[int, bytes] | None = None) -> None:
        """Load or reload. `config` is JSON that replaces config.pbtxt, and `files` replace the versions on disk."""
        self._scan()
        with self._changing(name, create=bool(files)) as entry:
            entry.state, entry.wanted = "LOADING", True
            started = time.monotonic()
            try:
                entry.tried = entry.seen = layout.fingerprint(entry.paths)
                models = self._build_all(_recipes(name, entry.paths, config, files))
            except Exception as cause:
                error = _load_fault(cause)
                entry.state, entry.reason = "UNAVAILABLE", error.message
                log("load failed", logging.ERROR, model=name, status=error.status.name, error=error.message)
                raise error.within(f"model {name!r}") from None
            entry.reason = ""
            self._replace(entry, models)
            log("loaded", model=name, versions=" ".join(entry.versions), seconds=round(time.monotonic() - started, 2))

    def unload(self, name: str) -> None:
        """Returns once the requests in flight have finished. The model stays unloaded until it is asked for."""
        with self._changing(name) as entry:
            entry.wanted = False
            self._unload(name, entry)

    def poll(self) -> None:
        """Follow the disk. Files must be the same at two polls in a row, so that a copy in progress is left alone."""
        self._scan()
        for name, entry in self._entries.copy().items():
            try:
                previous, entry.seen = entry.seen, layout.fingerprint(entry.paths)
                if not entry.wanted or entry.seen != previous or entry.seen == entry.tried:
                    continue
                if entry.paths:
                    self.load(name)
                else:
                    with self._changing(name):
                        self._unload(name, entry)
            except (FoxfireError, OSError):  # A failed load is logged; a file that vanished is seen next time.
                continue

    def _unload(self, name: str, entry: _Entry) -> None:
        entry.state, entry.reason = "UNLOADING", "unloaded"
        self._replace(entry, [])
        log("unloaded", model=name)

    @contextmanager
    def _changing(self, name: str, create: bool = False) -> Iterator[_Entry]:
        """One load or unload of a name at a time."""
        layout.check_name("model name", name)
        while True:
            with self._lock:
                if create and name not in self._entries:
                    if sum(not each.paths for each in self._entries.values()) >= MAX_UPLOADED_MODELS:
                        message = f"the limit of {MAX_UPLOADED_MODELS} uploaded models is reached"
                        raise FoxfireError(Status.NO_SYSTEM_RESOURCES, message)
                    self._entries[name] = _Entry()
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
        try:
            found = layout.discover(self._roots)
        except OSError as error:
            log("cannot list the models", logging.WARNING, error=str(error))
            return
        with self._lock:
            for name in found.keys() - self._entries.keys():
                wanted = any(name == each or fnmatchcase(name, each) for each in self._settings.load_model)
                self._entries[name] = _Entry(wanted=wanted)
            for name, entry in list(self._entries.items()):
                entry.paths = found.get(name, ())
                if not (entry.paths or entry.versions or entry.changing.locked()):
                    del self._entries[name]

    def _build_all(self, recipes: Sequence[Recipe]) -> list[ServedModel]:
        """Every version or none."""
        models: list[ServedModel] = []
        try:
            for recipe in recipes:
                models.append(build(self._host, recipe, self._settings.verify, self._hide_warm_up))
        except BaseException:
            for model in models:
                model.network.release()
            raise
        return models

    def _hide_warm_up(self, network: Network) -> None:
        self._statistics[network] = Statistics()

    def _replace(self, entry: _Entry, models: Sequence[ServedModel]) -> None:
        old = entry.versions
        for model in models:
            if model.version in old:  # Counters only grow.
                model.statistics = old[model.version].statistics
            self._statistics[model.network] = model.statistics
        with self._lock:
            entry.versions = {model.version: model for model in models}
            self._unused.wait_for(lambda: not any(model.users for model in old.values()))
        for model in old.values():
            model.network.release()
        entry.state = "UNAVAILABLE"


def _recipes(name: str, paths: Sequence[Path], override: str | None, files: Mapping[int, bytes] | None) -> list[Recipe]:
    if not files and not paths:
        raise FoxfireError(Status.INVALID_GRAPH, "it has no files in the repository")
    if not files and len(paths) > 1:
        raise FoxfireError(Status.INVALID_NAME, f"both {paths[0]} and {paths[1]} have this name; rename one")
    folder = paths[0] if not files and paths[0].is_dir() else None
    config, ignored = (messages.ModelConfig(), []) if folder is None else configs.read(folder)
    if override is not None:
        config, ignored = configs.from_json(override, config)
    if ignored := ignored + ["name"] * (config.name not in ("", name)):
        log("configuration fields ignored", logging.WARNING, model=name, fields=" ".join(ignored))
    sources: Mapping[int, Path | bytes] = files or layout.version_files(
        paths[0], config.default_model_filename or layout.MODEL_FILE
    )
    return [Recipe(name, each, sources[each], config, folder) for each in configs.select_versions(config, sources)]


def _load_fault(cause: Exception) -> FoxfireError:
    if isinstance(cause, FoxfireError):
        return cause
    if isinstance(cause, OSError):
        return FoxfireError(Status.INVALID_MODEL, f"cannot read {cause.filename!r}: {cause.strerror}")
    log("server fault", logging.ERROR, exc_info=cause, call="load")
    return FoxfireError(Status.INTERNAL_ERROR, f"{type(cause).__name__} in the server; its log has the cause")
