"""Loads the graphs of a repository as a server would, so that the cache has them when one does."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from foxfire.cache import folder
from foxfire.cache.entries import FOLDER, MAX_ENTRIES
from foxfire.cache.sources import ModelSource
from foxfire.errors import FoxfireError, Status
from foxfire.host.caching import CacheUse
from foxfire.host.devices.spec import with_precision
from foxfire.host.manager import HostManager, Network
from foxfire.limits import LIMITS
from foxfire.onnxifi.quantized import find_scales
from foxfire_server.repository import hub, text
from foxfire_server.repository.catalog import matches
from foxfire_server.repository.config import Kind
from foxfire_server.repository.executors.wiring import members_first
from foxfire_server.repository.manager import Repository
from foxfire_server.repository.recipes import Finding, survey
from foxfire_server.repository.startup import check_readable
from foxfire_server.settings import ServerSettings


class Outcome(NamedTuple):
    """`entries` has one for each version, and two for a decoder's. A Python step or an ensemble has none."""

    name: str
    versions: Sequence[int] = ()
    entries: Sequence[CacheUse] = ()
    fault: FoxfireError | None = None


def precompile(paths: Sequence[str], settings: ServerSettings) -> list[Outcome]:
    """With workers, `settings` are the share of one. It runs no Python step, and raises if a path holds nothing."""
    text.check_options(settings)
    roots = [hub.root_of(path) for path in paths]
    for root in roots:
        check_readable(root)
    wanted = list(_in_order_of_loading({each.name: each for each in survey(roots)}, settings.load_model))
    if not wanted:
        raise FoxfireError(Status.INVALID_MODEL, f"found no model to compile in {', '.join(map(repr, paths))}")
    # They all stay loaded, as in a server: with several devices, where a model goes depends on those before it.
    with (
        HostManager(with_precision(settings.device, settings.precision), threads=settings.threads) as host,
        closing(Repository(host, roots, settings)) as repository,
    ):
        for device in host.devices:
            device.memory_bytes = max(device.memory_bytes // settings.workers, 1)
        host.load_observers.append(_ask_as_onnxifi_does)
        outcomes = [_load(each, host, repository) for each in wanted]
    with suppress(OSError):  # A server would trim it sooner or later.
        FOLDER.trim(LIMITS.max_cache_bytes, MAX_ENTRIES)
    return [each._replace(fault=each.fault or _why_not_cached(each)) for each in outcomes]


def _ask_as_onnxifi_does(_: Network, model: ModelSource) -> None:
    """Without this answer in the cache, a server would parse the model after all."""
    model.fact(find_scales)


def _in_order_of_loading(found: dict[str, Finding], patterns: Sequence[str]) -> Iterator[Finding]:
    names: list[str] = []
    for name in sorted(found):
        if any(matches(name, pattern) for pattern in patterns):
            try:
                names += members_first(name, found[name].recipes, lambda each: found.get(each, _absent(each)).recipes)
            except FoxfireError as error:
                found[name] = Finding(name, (), error)
            names.append(name)
    return (found.get(name, _absent(name)) for name in dict.fromkeys(names))


def _absent(member: str) -> Finding:
    return Finding(member, (), FoxfireError(Status.INVALID_GRAPH, "an ensemble needs it, and it is not found"))


def _load(finding: Finding, host: HostManager, repository: Repository) -> Outcome:
    name, versions = finding.name, [recipe.version for recipe in finding.recipes]
    if finding.fault is not None:
        return Outcome(name, fault=finding.fault.within(f"model {name!r}"))
    if finding.recipes[0].kind is not Kind.ONNX:
        return Outcome(name, versions)
    earlier = set(host.networks)
    try:
        repository.load(name)
    except FoxfireError as error:
        return Outcome(name, versions, fault=error)
    return Outcome(name, versions, [network.cache_use for network in host.networks if network not in earlier])


def _why_not_cached(outcome: Outcome) -> FoxfireError | None:
    """It is asked at the end, since a later entry may have pushed an earlier one out."""
    for entry in outcome.entries:
        if not entry.is_kept():
            reason = entry.reason or f"the models together exceed max_cache_bytes, which is {LIMITS.max_cache_bytes}"
            message = f"model {outcome.name!r} is not stored in {str(folder.root())!r}: {reason}"
            return FoxfireError(Status.NO_SYSTEM_RESOURCES, message)
    return None
