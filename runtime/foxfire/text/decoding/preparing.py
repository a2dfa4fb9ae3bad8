"""All of a decoder's load that works on its graph. One that comes from the cache never imports this."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from foxfire.analysis.interface import find_interface
from foxfire.errors import FoxfireError
from foxfire.graph.function import Function
from foxfire.passes.decoders.growing import with_growing_caches
from foxfire.passes.decoders.head import keep_last_position
from foxfire.passes.decoders.packing import pack_decoder
from foxfire.passes.decoders.probing import BiasedError, UnpackableError
from foxfire.passes.decoders.recoding import recoding_length
from foxfire.text.decoding.findings import Findings, is_unsupported


class Prepared(NamedTuple):
    findings: Findings
    growing: Function
    packed: Function | None

    def carried(self) -> Function:
        return keep_last_position(self.growing, self.findings.interface.logits)


def prepare(function: Function, context_limit: int | None, config: Mapping[str, Any]) -> Prepared:
    function = with_growing_caches(function)
    interface = find_interface(function, config)
    recodes_at = recoding_length(function, interface, config)
    try:
        if recodes_at is not None and recodes_at <= (context_limit or recodes_at):
            raise UnpackableError(f"its positions are coded differently from {recodes_at} tokens on")
        packed = pack_decoder(function, interface, context_limit)
    except (UnpackableError, FoxfireError) as error:
        if isinstance(error, FoxfireError) and not is_unsupported(error):
            raise
        # Only packing shows that no token's result depends on a later one.
        if not isinstance(error, BiasedError):
            interface = dataclasses.replace(interface, takes_chunks=False)
        return Prepared(Findings(interface, recodes_at, None, str(error)), function, None)
    return Prepared(Findings(interface, recodes_at, packed.layout, ""), function, packed.function)
