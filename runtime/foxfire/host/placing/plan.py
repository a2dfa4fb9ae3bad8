"""How the user wants a model cut and placed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from foxfire.documents import parse_json
from foxfire.errors import FoxfireError, Status

STRATEGIES = ("auto", "balanced", "tables")


@dataclass(frozen=True)
class PlannedPartition:
    """Each of `devices` holds a replica. Without `nodes`, it takes those that no other partition names."""

    devices: tuple[str, ...]
    nodes: tuple[str, ...] | None


@dataclass(frozen=True)
class Plan:
    strategy: str = "auto"
    replicate: bool = False
    partitions: tuple[PlannedPartition, ...] = ()


PlanSource: TypeAlias = Plan | str | Mapping[str, Any] | None

_NAMED = {name: Plan(name) for name in STRATEGIES} | {"replicated": Plan(replicate=True)}


def bad_plan(cause: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_PROPERTY, f"plan: {cause}")


def read_plan(source: PlanSource | os.PathLike[str]) -> Plan:
    """As `parse_plan`, or from a JSON file. Not for text from a client, which must not name a file."""
    if isinstance(source, str) and (source.strip() in _NAMED or source.lstrip().startswith("{")):
        return parse_plan(source)
    if not isinstance(source, str | os.PathLike):
        return parse_plan(source)
    try:
        text = Path(source).read_text(encoding="utf-8-sig")
    except OSError as error:
        expected = f"expected {', '.join(_NAMED)} or a JSON file"
        raise bad_plan(f"{expected}, but cannot read {os.fspath(source)!r}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise bad_plan(f"{os.fspath(source)!r} is not UTF-8 text") from None
    return _from_object(_parse_json(text))


def parse_plan(source: PlanSource) -> Plan:
    """A plan from its name, from JSON text, or from what that text parses to."""
    if isinstance(source, Plan):
        return source
    if source is None:
        return _NAMED["auto"]
    if not isinstance(source, str):
        return _from_object(source)
    if source.lstrip().startswith("{"):
        return _from_object(_parse_json(source))
    if source.strip() not in _NAMED:
        raise bad_plan(f"expected {', '.join(_NAMED)} or a JSON object, got {source!r:.80}")
    return _NAMED[source.strip()]


def _parse_json(text: str) -> Any:
    try:
        return parse_json(text)
    except (ValueError, RecursionError) as error:
        raise bad_plan(str(error)) from None


def _from_object(source: Any) -> Plan:
    _check_keys(source, "the plan", ("strategy", "replicate", "partitions"))
    strategy, replicate = source.get("strategy", "auto"), source.get("replicate", False)
    if strategy not in STRATEGIES:
        raise bad_plan(f"strategy must be one of {', '.join(STRATEGIES)}, got {strategy!r:.80}")
    if not isinstance(replicate, bool):
        raise bad_plan(f"replicate must be true or false, got {replicate!r:.80}")
    if "partitions" not in source:
        return Plan(strategy, replicate)
    if "strategy" in source:
        raise bad_plan("give either a strategy or partitions")
    if not isinstance(source["partitions"], list | tuple) or not source["partitions"]:
        raise bad_plan("partitions must be a list of at least one partition")
    partitions = tuple(_partition(each, f"partition {index}") for index, each in enumerate(source["partitions"]))
    if sum(partition.nodes is None for partition in partitions) > 1:
        raise bad_plan("only one partition may leave out its nodes")
    return Plan(strategy, replicate, partitions)


def _partition(source: Any, what: str) -> PlannedPartition:
    _check_keys(source, what, ("device", "nodes"))
    if "device" not in source:
        raise bad_plan(f"{what} names no device")
    nodes = _names(source["nodes"], f"the nodes of {what}") if "nodes" in source else None
    return PlannedPartition(_names(source["device"], f"the device of {what}"), nodes)


def _names(source: Any, what: str) -> tuple[str, ...]:
    names = [source] if isinstance(source, str) else source
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise bad_plan(f"{what} must be a name or a list of names, got {source!r:.80}")
    return tuple(dict.fromkeys(names))


def _check_keys(source: Any, what: str, keys: tuple[str, ...]) -> None:
    if not isinstance(source, Mapping):
        raise bad_plan(f"{what} must be an object with the keys {', '.join(keys)}, got {type(source).__name__}")
    for key in source:
        if key not in keys:
            raise bad_plan(f"{what} has no key {key!r:.80}; its keys are {', '.join(keys)}")
