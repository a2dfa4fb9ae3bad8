"""Chooses how a decoder keeps its cache, and loads it."""

from collections.abc import Mapping
from typing import Any

from foxfire.analysis.interface import DecoderInterface
from foxfire.graph.function import Function
from foxfire.host.manager import HostManager
from foxfire.text.decoding.caches import Caches
from foxfire.text.decoding.carried import CarriedCaches


def load_caches(
    host: HostManager,
    function: Function,
    interface: DecoderInterface,
    context_limit: int | None,
    config: Mapping[str, Any],
    **options: Any,
) -> Caches:
    """The options are those of `HostManager.add`."""
    return CarriedCaches(host, function, interface, _recoding_length(config), **options)


def _recoding_length(config: Mapping[str, Any]) -> int | None:
    """Long-rope turns every key by other angles once a text passes the length of its first training."""
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if not isinstance(rope, Mapping) or rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
        return None
    length = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
    return length + 1 if isinstance(length, int) else None
