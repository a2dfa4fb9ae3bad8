"""Loads, reloads and unloads the served models without dropping a request."""

import gc
import itertools
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple

from foxfire import system
from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import HostManager, Network, Run
from foxfire.host.running.run import RunTarget
from foxfire_server.door.logs import log
from foxfire_server.door.statistics import Statistics
from foxfire_server.repository import layout
from foxfire_server.repository.catalog import Catalog, Entry
from foxfire_server.repository.config import Kind
from foxfire_server.repository.executors.wiring import member_names, members_first
from foxfire_server.repository.model import build
from foxfire_server.repository.recipes import Recipe, pack_ensemble, read_recipes, unpack_ensemble, unreadable
from foxfire_server.repository.retirement import Retirement
from foxfire_server.repository.served import ServedModel
from foxfire_server.repository.snapshot import Mismatches, ModelRecord, Origin, Snapshot
from foxfire_server.settings import ServerSettings

_ADOPTED_MARKS = ("reason", "wanted", "failed_at_start", "tried", "is_only_member")


class Repository(Catalog):
    """An ensemble holds the members that it was checked against.

    When one changes, the ensemble is built again, like any reload: if they no longer fit, it goes on serving with the
    old member.
    """

    def __init__(self, host: HostManager, roots: Sequence[layout.Root], settings: ServerSettings) -> None:
        super().__init__(roots, settings)
        self._host = host
        self.unloaded_on_request = False  # Whether the last change was a client's unload.
        self._changes = itertools.count(1)
        self._retirement = Retirement()
        self._statistics: weakref.WeakKeyDictionary[RunTarget, Statistics] = weakref.WeakKeyDictionary()
        self.other_runs = Statistics()  # Of the graphs that ONNXIFI clients load.
        host.add_observer(self._observe)

    def _observe(self, run: Run) -> None:
        if run.started_ns:
            self._statistics.get(run.network, self.other_runs).add_run(run)

    def load_wanted(self, stop: threading.Event) -> list[FoxfireError]:
        """The first load of each model, and its faults. One that fails does not stop the rest."""
        self._scan()
        faults, wanted = [], {name for name, entry in self._entries.copy().items() if entry.wanted}
        for name, entry in self._entries.copy().items():
            if name in wanted and not stop.is_set():
                entry.is_only_member = False
                try:
                    if not entry.versions:  # An ensemble may have needed it already.
                        self.load(name)
                except FoxfireError as error:
                    entry.failed_at_start = True
                    faults.append(error)
        self._starting = False
        return faults

    def load(self, name: str, config: str | None = None, files: Mapping[int, bytes] | None = None) -> None:
        """Load or reload. `config` is JSON that replaces config.pbtxt, and `files` replace the versions on disk.

        An ensemble's members are loaded first, unless they are served and their files have not changed.
        """
        self._scan()
        self._load_with_members(name, config, files)
        if entry := self._entries.get(name):
            entry.is_only_member = False

    def unload(self, name: str, *, with_members: bool = False) -> None:
        """Returns once the requests in flight have finished. The model stays unloaded until it is asked for.

        `with_members` adds those that were loaded only for ensembles, and that no other needs.
        """
        members = member_names(self._unload_on_request(name).ensemble)
        self._follow_members()
        for member in members if with_members else ():
            entry = self._entries.get(member)
            if entry is not None and entry.is_only_member and not any(each.holders for each in self.serving(member)):
                self.unload(member, with_members=True)

    def poll(self) -> None:
        """Follow the disk. Files must be the same at two polls in a row, so that a copy in progress is left alone."""
        self._scan()
        for name, entry in self._entries.copy().items():
            try:
                previous, entry.seen = entry.seen, entry.files.fingerprint(entry.paths)
                if not entry.wanted or entry.seen != previous or entry.seen == entry.tried:
                    continue
                if entry.paths:
                    self._load_with_members(name, None, None)
                else:
                    with self._changing(name):
                        self.unloaded_on_request, entry.ensemble = False, ()
                        self._unload(name, entry)
                    self._follow_members()
            except (FoxfireError, OSError):  # A failed load is logged; a file that vanished is seen next time.
                continue

    def close(self) -> None:
        """End the runs in flight and release every model, so that each Python step is finalized."""
        models = [*self.serving(), *self._retirement.take_all()]
        for model in models:
            model.executor.abort(FoxfireError(Status.BACKEND_UNAVAILABLE, "the host is closing"))
        for model in models:
            model.executor.release()

    # Keeping those of several workers alike

    def snapshot(self) -> Snapshot:
        entries = sorted(self._entries.copy().items(), key=lambda item: item[1].changes)
        models = {name: _record_of(each) for name, each in entries}
        return Snapshot(tuple(map(astuple, self.roots)), models, self.unloaded_on_request)

    def adopt(
        self, snapshot: Snapshot, upload_of: Callable[[str], Mapping[int, bytes]], stop: threading.Event
    ) -> Mismatches:
        """Serve what another repository does."""
        self.roots, mismatches = tuple(layout.Root(*each) for each in snapshot.roots), Mismatches({}, {})
        self._scan()
        for name in snapshot.models:
            if (origin := snapshot.origin(name)) is None or stop.is_set():
                continue
            try:
                entry = self._entries.get(name)
                if not (entry and entry.versions and entry.origin and entry.origin.stamp == origin.stamp):
                    self._load(name, origin.config, upload_of(name) if origin.is_upload else None, origin.stamp)
                if self._entries[name].origin != origin:
                    cause = f"model {name!r}: its files keep changing while the workers load it"
                    mismatches.stale[name] = FoxfireError(Status.INVALID_STATE, cause)
            except FoxfireError as error:
                mismatches.failed[name] = FoxfireError(error.status, error.message)
        for name, entry in self._entries.copy().items():
            if entry.versions and snapshot.origin(name) is None:
                with self._changing(name):
                    self._unload(name, entry)
            if record := snapshot.models.get(name):
                entry.wanted, entry.last_read = bool(record.marks["wanted"]), record.last_read
                entry.ensemble = [unpack_ensemble(*each) for each in record.ensemble]
        for entry in self._entries.copy().values():
            if not entry.versions:  # Only the other repository brings an ensemble back.
                entry.members_tried = self._changes_of_members(entry)
        self._follow_members()
        for name in snapshot.models.keys() & self._entries.copy().keys():
            with suppress(KeyError):  # A scan has just dropped it.
                vars(self._entries[name]).update(snapshot.models[name].marks)
        self.unloaded_on_request, self._starting = snapshot.unloaded_on_request, False
        return mismatches

    def reload(self, name: str, config: str | None) -> None:
        """That model alone, from the files as they are now."""
        self._load(name, config, None)
        self._follow_members()

    def withdraw(self, name: str, reason: str, *, at_start: bool) -> None:
        """Unload a model that is still wanted, as if its load had failed."""
        with self._changing(name) as entry:
            self.unloaded_on_request, entry.ensemble = False, ()
            self._unload(name, entry, reason)
            entry.failed_at_start = at_start
        self._follow_members()

    def _load_with_members(self, name: str, config: str | None, files: Mapping[int, bytes] | None) -> None:
        """No two names are locked at once. A member's fault is told by the load of the ensemble."""
        members: list[str] = []
        with suppress(FoxfireError):
            entry = self._entries.get(name)
            members = members_first(
                name, read_recipes(name, entry.paths if entry else (), config, files), self._recipes
            )
        try:
            for member in members:
                if (entry := self._entries.get(member)) is not None and not _is_current(entry):
                    entry.is_only_member |= not entry.wanted
                    with suppress(FoxfireError):
                        self._load(member, None, None)
            self._load(name, config, files)
        finally:
            self._follow_members()

    def _load(self, name: str, config: str | None, files: Mapping[int, bytes] | None, stamp: str = "") -> None:
        with self._changing(name, create=bool(files)) as entry:

            def read() -> Sequence[Recipe]:
                entry.tried = entry.seen = entry.files.fingerprint(entry.paths)
                recipes = read_recipes(name, entry.paths, config, files)
                members_first(name, recipes, self._recipes)
                entry.ensemble = recipes if recipes[0].kind is Kind.ENSEMBLE else ()
                entry.last_read = Origin(
                    stamp or secrets.token_hex(8), config, bool(files), None if files else entry.tried
                )
                if ignored := recipes[0].ignored:
                    log("configuration fields ignored", logging.WARNING, model=name, fields=" ".join(ignored))
                return recipes

            entry.wanted = True
            self._build_and_swap(name, entry, read)

    def _build_and_swap(self, name: str, entry: Entry, read: Callable[[], Sequence[Recipe]]) -> None:
        entry.state, started = "LOADING", time.monotonic()
        try:
            recipes = read()
            entry.members_tried = self._changes_of_members(entry)
            models = self._build_all(recipes)
        except Exception as cause:
            error = _load_fault(cause)
            entry.state, entry.reason = "UNAVAILABLE", error.message
            log_failure(error, model=name)
            raise error.within(f"model {name!r}") from None
        entry.origin, entry.reason, self.unloaded_on_request = entry.last_read, "", False
        if any(_left_a_copy(model) for model in models):
            gc.collect()  # The graph is full of cycles, and would keep a second copy of the weights for long.
            system.return_free_memory()
        self._replace(entry, models)
        log("loaded", model=name, versions=" ".join(entry.versions), seconds=round(time.monotonic() - started, 2))

    def _recipes(self, name: str) -> Sequence[Recipe]:
        """From which to tell a model's members: as it is served or, if it is to be loaded, as it is on disk."""
        if (entry := self._entries.get(name)) is None:
            return ()
        with suppress(FoxfireError):
            if not _is_current(entry):
                return read_recipes(name, entry.paths)
        return entry.ensemble

    def _changes_of_members(self, entry: Entry) -> tuple[int, ...]:
        members = map(self._entries.get, member_names(entry.ensemble))
        return tuple(0 if member is None else member.changes for member in members)

    def _follow_members(self) -> None:
        """Build again each ensemble whose members have changed, or unload it if one has gone."""

        def is_behind(entry: Entry) -> bool:
            return bool(entry.wanted and entry.ensemble) and entry.members_tried != self._changes_of_members(entry)

        while name := next((name for name, entry in self._entries.copy().items() if is_behind(entry)), None):
            with suppress(FoxfireError), self._changing(name) as entry:
                if is_behind(entry):
                    self._rebuild_ensemble(name, entry)
        self._retirement.sweep()

    def _rebuild_ensemble(self, name: str, entry: Entry) -> None:
        entry.members_tried = self._changes_of_members(entry)
        in_use = [member.name for model in entry.versions.values() for member in model.executor.members]
        if gone := [member for member in in_use if not self.serving(member)]:
            self._unload(name, entry, f"its member {gone[0]!r} was unloaded")
            if any(not self.serving(member) for member in member_names(entry.ensemble)):
                return
        self._build_and_swap(name, entry, lambda: entry.ensemble)

    def _unload_on_request(self, name: str) -> Entry:
        with self._changing(name) as entry:
            entry.wanted = entry.is_only_member = False
            if entry.versions:
                self.unloaded_on_request = True
            self._unload(name, entry)
        return entry

    def _unload(self, name: str, entry: Entry, reason: str = "unloaded") -> None:
        entry.state, entry.reason = "UNLOADING", reason
        self._replace(entry, [])
        log("unloaded", model=name)

    def _build_all(self, recipes: Sequence[Recipe]) -> list[ServedModel]:
        """Every version or none."""
        models: list[ServedModel] = []
        try:
            for recipe in recipes:
                models.append(build(self._host, recipe, self._settings, self))
        except BaseException:
            for model in models:
                model.executor.release()
            raise
        return models

    def hide_warm_up(self, target: RunTarget) -> None:
        self._statistics[target] = Statistics()

    def _replace(self, entry: Entry, models: Sequence[ServedModel]) -> None:
        old = entry.versions
        for model in models:
            if model.version in old:  # Counters only grow.
                model.statistics = old[model.version].statistics
            self._statistics[model.executor.target] = model.statistics
            if model.text is not None and model.text.decoder is not None:
                self._statistics[model.text.decoder.network] = model.statistics
            replaced = [each for each in old.values() if each.version == model.version or model is models[-1]]
            model.take_over_from(replaced)
        with self._lock:
            entry.versions = {model.version: model for model in models}
            entry.failed_at_start, entry.changes = False, next(self._changes)
        self.on_change()
        with self._lock:
            self._unused.wait_for(lambda: not any(model.users for model in old.values()))
        self._retirement.add(old.values(), finish_sequences=bool(models))
        entry.state = "UNAVAILABLE"


def _left_a_copy(model: ServedModel) -> bool:
    network = model.executor.target
    return isinstance(network, Network) and network.cache_use.is_worth_a_collection


def _record_of(entry: Entry) -> ModelRecord:
    marks = {key: getattr(entry, key) for key in _ADOPTED_MARKS}
    ensemble = tuple(map(pack_ensemble, entry.ensemble))
    return ModelRecord(tuple(entry.versions), entry.origin, marks, ensemble, entry.last_read)


def _is_current(entry: Entry) -> bool:
    """Whether it is served, and its files have not changed since."""
    try:
        return bool(entry.versions) and entry.files.fingerprint(entry.paths) == entry.tried
    except OSError:
        return False


def log_failure(error: FoxfireError, **subject: str) -> None:
    log("load failed", logging.ERROR, exc_info=None, **subject, status=error.status.name, error=error.message)


def _load_fault(cause: Exception) -> FoxfireError:
    if isinstance(cause, FoxfireError):
        return cause
    if isinstance(cause, OSError):
        return unreadable(cause)
    log("server fault", logging.ERROR, exc_info=cause, call="load")
    return FoxfireError(Status.INTERNAL_ERROR, f"{type(cause).__name__} in the server; its log has the cause")
