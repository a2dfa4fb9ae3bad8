"""Keeps strings out of the counting of n-grams, so that a backend without them can do it."""

import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.operators.record import ML
from foxfire.passes.decompose.parts import Fused, decomposition, op, require
from foxfire.passes.driver import Replacement


@decomposition("TfIdfVectorizer", "")
def count_numbered_tokens(fused: Fused) -> Replacement:
    (tokens,), pool = fused.inputs(1), fused.attribute("pool_strings")
    require(pool and fused.shapes[tokens].dtype == ir.DataType.STRING)
    numbers = {token: number for number, token in enumerate(dict.fromkeys(pool))}
    numbered = Builder(2, ML).LabelEncoder(tokens, keys_strings=[*numbers], values_int64s=[*numbers.values()])
    kept = fused.attributes_but("pool_strings", "pool_int64s")
    return op.TfIdfVectorizer(numbered, pool_int64s=[numbers[token] for token in pool], **kept)
