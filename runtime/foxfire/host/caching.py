"""Takes a built model from the cache, or builds it and leaves it there."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

from foxfire.backends.compiled import CompiledBackend
from foxfire.cache.entries import FOLDER, Entry, NotStoredError
from foxfire.cache.keys import key_of
from foxfire.cache.sources import ModelSource
from foxfire.errors import FoxfireError
from foxfire.host.built import BuiltModel
from foxfire.host.devices.device import DeviceManager
from foxfire.limits import LIMITS

_WORTH_A_COLLECTION_BYTES = 4 << 20


class CacheUse(NamedTuple):
    """What the cache did for a load: the size of the model's entry, or else the `reason` why it has none."""

    state: Literal["found", "stored", "skipped"]
    file_bytes: int = 0
    reason: str = ""
    key: str = ""

    @property
    def is_worth_a_collection(self) -> bool:
        """Whether the compile left a large copy of the weights. A full collection stops every thread for long."""
        return self.state == "stored" and self.file_bytes >= _WORTH_A_COLLECTION_BYTES

    def is_kept(self) -> bool:
        """Whether the entry is there now."""
        with contextlib.suppress(OSError), FOLDER.open(self.key):
            return True
        return False


def find_or_build(
    model: ModelSource,
    devices: Sequence[DeviceManager],
    options: object,
    build: Callable[[], BuiltModel],
    reserve: Callable[..., None],
) -> tuple[BuiltModel, CacheUse]:
    """`options` are all else that `build` depends on. It takes the model's memory, as `reserve(footprints)` does."""
    shared: dict[Hashable, Any] = {}
    described: list[object] = []
    for index, device in enumerate(devices):
        backend = device.backend
        if not isinstance(backend, CompiledBackend) or backend.cache_identity is None:
            return build(), _skipped(f"the backend {backend.name!r} has no cache")
        shared |= {("device", index): device, ("machine", index): backend.machine, ("arenas", index): backend.arenas}
        described += [backend.cache_identity, dataclasses.replace(device.spec, cores=None, runs=1)]
        if len(devices) > 1:  # Where a model goes depends on what is there already.
            described += [device.memory_bytes, device.resident, device.network_count]
    if (key := model.key and key_of(model.key, described, options)) is None:
        return build(), _skipped(f"only files of up to max_cache_bytes, which is {LIMITS.max_cache_bytes}, are cached")

    def with_its_memory(entry: Entry) -> tuple[BuiltModel, CacheUse]:
        try:
            reserve(entry.value.footprints)
        except FoxfireError:  # Placing it anew finds room, or says why there is none.
            return build(), _skipped("its entry does not fit in the free memory")
        return entry.value, CacheUse("found", entry.file_bytes, key=key)

    if (entry := model.read(key, shared)) is not None:
        return with_its_memory(entry)
    with FOLDER.turn(key):
        if (entry := model.read(key, shared)) is not None:
            return with_its_memory(entry)
        built = build()
        if built.has_custom_operators:
            return built, _skipped("it has a custom operator")
        try:
            model.write(key, built, shared)
        except NotStoredError as error:
            return built, _skipped(str(error))
    # From its entry, the weights are the same pages as in every other process.
    if (entry := model.read(key, shared)) is None:
        return built, _skipped("its entry cannot be read back")
    return entry.value, CacheUse("stored", entry.file_bytes, key=key)


def _skipped(reason: str) -> CacheUse:
    return CacheUse("skipped", reason=reason)
