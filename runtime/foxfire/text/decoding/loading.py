"""Chooses how a decoder keeps its cache, and loads it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from foxfire.analysis.stepping import DecoderInterface
from foxfire.cache.sources import ModelSource
from foxfire.errors import FoxfireError
from foxfire.forking import importing
from foxfire.host.manager import HostManager
from foxfire.host.placing.plan import parse_plan
from foxfire.text.decoding.caches import Caches
from foxfire.text.decoding.carried import CarriedCaches
from foxfire.text.decoding.findings import Findings, is_unsupported
from foxfire.text.decoding.paged import PagedCaches
from foxfire.values import HOST_MEMORY

if TYPE_CHECKING:
    from foxfire.graph.function import Function
    from foxfire.text.decoding.preparing import Prepared

_log = logging.getLogger("foxfire.text")


def load_caches(
    host: HostManager, model: ModelSource, context_limit: int | None, config: Mapping[str, Any], **options: Any
) -> tuple[Caches, DecoderInterface]:
    """The options are those of `HostManager.add`."""
    prepared = model.then(_prepare, context_limit, config)
    interface, recodes_at, layout, obstacle = prepared.fact(_findings)
    if layout is not None:
        if parse_plan(options["plan"]).partitions:
            obstacle = "its plan names nodes"
        elif any(device.memory is not HOST_MEMORY for device in host.devices):
            obstacle = "a device has a memory of its own"
        else:
            try:
                return PagedCaches(host, prepared.then(_packed), layout, **options), interface
            except FoxfireError as error:
                if not is_unsupported(error):
                    raise
                obstacle = str(error)
    _log.info("model %r generates with its own cache, which is slower: %s", options["name"], obstacle)
    return CarriedCaches(host, prepared.then(_carried), interface, recodes_at, **options), interface


def _prepare(function: Function, context_limit: int | None, config: Mapping[str, Any]) -> Prepared:
    with importing():
        from foxfire.text.decoding.preparing import prepare
    return prepare(function, context_limit, config)


def _findings(prepared: Prepared) -> Findings:
    return prepared.findings


def _packed(prepared: Prepared) -> Function:
    assert prepared.packed is not None
    return prepared.packed


def _carried(prepared: Prepared) -> Function:
    return prepared.carried()
