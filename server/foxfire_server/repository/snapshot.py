"""What one repository serves, in the form in which another can adopt it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from foxfire.errors import FoxfireError


class Origin(NamedTuple):
    """What a model was loaded from. Each load has a new `stamp`."""

    stamp: str
    config: str | None
    is_upload: bool
    files: frozenset[tuple[Path, tuple[int, ...]]] | None


class ModelRecord(NamedTuple):
    """It is served if it has `versions`. `marks` are the attributes of its entry that are adopted as they are.

    `ensemble` holds the packed recipes from which it is built again when a member changes, even if they failed to load.
    """

    versions: tuple[str, ...]
    origin: Origin | None
    marks: Mapping[str, object]
    ensemble: tuple[tuple[Any, ...], ...]
    last_read: Origin | None


class Snapshot(NamedTuple):
    """`models` are in the order of their last changes, so that members come before their ensembles."""

    roots: tuple[tuple[Any, ...], ...] = ()  # The fields of each, since its class would bring the runtime with it.
    models: Mapping[str, ModelRecord] = {}  # Never changed.
    unloaded_on_request: bool = False
    lacking: tuple[str, ...] = ()
    obstacle: str | None = "the models are loading"

    def origin(self, name: str) -> Origin | None:
        """None unless it is served."""
        record = self.models.get(name)
        return record.origin if record is not None and record.versions else None

    def served(self) -> set[tuple[str, str]]:
        return {(name, version) for name, record in self.models.items() for version in record.versions}


class Mismatches(NamedTuple):
    """By name: the models that could not be loaded, and those whose files are no longer what the others have read."""

    failed: dict[str, FoxfireError]
    stale: dict[str, FoxfireError]
