"""Chooses how a decoder keeps its cache, and loads it."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from foxfire.analysis.interface import DecoderInterface
from foxfire.errors import FoxfireError
from foxfire.graph.function import Function
from foxfire.host.manager import HostManager
from foxfire.host.placing.plan import parse_plan
from foxfire.passes.decoders.packing import pack_decoder
from foxfire.passes.decoders.probing import BiasedError, UnpackableError
from foxfire.passes.decoders.recoding import recoding_length
from foxfire.text.decoding.caches import Caches
from foxfire.text.decoding.carried import CarriedCaches
from foxfire.text.decoding.paged import PagedCaches
from foxfire.values import HOST_MEMORY

_log = logging.getLogger("foxfire.text")


def load_caches(
    host: HostManager,
    function: Function,
    interface: DecoderInterface,
    context_limit: int | None,
    config: Mapping[str, Any],
    **options: Any,
) -> Caches:
    """The options are those of `HostManager.add`."""
    recodes_at = recoding_length(function, interface, config)
    packed = None
    try:
        if recodes_at is not None and recodes_at <= (context_limit or recodes_at):
            raise UnpackableError(f"its positions are coded differently from {recodes_at} tokens on")
        packed = pack_decoder(function, interface, context_limit)
        if parse_plan(options["plan"]).partitions:
            raise UnpackableError("its plan names nodes")
        if any(device.memory is not HOST_MEMORY for device in host.devices):
            raise UnpackableError("a device has a memory of its own")
        return PagedCaches(host, packed, **options)
    except (UnpackableError, FoxfireError) as error:
        if isinstance(error, FoxfireError) and not error.status.name.startswith("UNSUPPORTED"):
            raise
        # Only packing shows that no token's result depends on a later one.
        if packed is None and not isinstance(error, BiasedError):
            interface = dataclasses.replace(interface, takes_chunks=False)
        _log.info("model %r generates with its own cache, which is slower: %s", options["name"], error)
    return CarriedCaches(host, function, interface, recodes_at, **options)
