"""What the matrix products and convolutions of every backend share."""

import onnx_ir as ir

from foxfire.compiler.ir.terms import Term
from foxfire.compiler.lower.site import SINGLE, LoweringSite


def producer_of(site: LoweringSite, index: int, op_type: str) -> ir.Node | None:
    """The node of the same graph that gives an input, if it is of this operator."""
    node = site.input(index).producer()
    is_local = node is not None and node.graph is site.node.graph and site.shapes.has_rule(node)
    return node if node and is_local and (node.domain, node.op_type) == ("", op_type) else None


def is_stored(*values: ir.Value | None) -> bool:
    return all(value is None or (value.const_value is not None and value.const_value.size) for value in values)


def behind_cast(site: LoweringSite, index: int) -> ir.Value | None:
    """The stored float16 weights that an input is widened from."""
    cast = producer_of(site, index, "Cast")
    narrow = cast.inputs[0] if cast and site.dtype(index) in SINGLE else None
    return narrow if narrow and is_stored(narrow) and site.values.dtype(narrow) == "float16" else None


def gemm_result(site: LoweringSite, products: Term) -> Term:
    """What Gemm makes of its matrices' product."""
    alpha, beta = site.attribute("alpha", 1.0), site.attribute("beta", 1.0)
    result = products if alpha == 1 else alpha * products
    if site.has(2) and beta != 0:
        result += site.term(2).widened() if beta == 1 else beta * site.term(2).widened()
    return result
