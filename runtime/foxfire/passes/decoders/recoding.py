"""Finds the length at which a decoder starts to code all positions differently.

Long-rope turns every key by other angles once a text is longer than those of the model's first training. The keys in
the cache are then of no use.
"""

import bisect
from collections.abc import Mapping
from typing import Any

from foxfire.analysis.shapes import analyze
from foxfire.analysis.stepping import DecoderInterface
from foxfire.graph.function import Function
from foxfire.passes.decoders.probing import LONGEST_CONTEXT, Probe, UnpackableError
from foxfire.passes.driver import is_operator


def recoding_length(function: Function, interface: DecoderInterface, config: Mapping[str, Any]) -> int | None:
    """From the model's config.json or, as onnxruntime-genai's builder writes none, from an If on the length."""
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if isinstance(rope, Mapping) and rope.get("rope_type", rope.get("type")) in ("longrope", "su"):
        length = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
        if isinstance(length, int):
            return length + 1
    conditions = [node.inputs[0] for node in function.graph if is_operator(node, "If")]
    computed = [value for value in conditions if value is not None and value.producer() is not None]
    if not computed:
        return None
    shapes = analyze(function)

    def branches(total: int) -> list[bool]:
        probe = Probe(function, shapes, interface, total - 1, 1)
        return [bool(probe[value].any()) for value in computed]

    try:
        first = branches(2)
        length = bisect.bisect(range(LONGEST_CONTEXT), False, lo=2, key=lambda total: branches(total) != first)
    except UnpackableError:  # A condition depends on more than the length.
        return None
    return length if length < LONGEST_CONTEXT else None
