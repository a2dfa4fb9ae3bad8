"""What the cost of an operator is written with. Only ratios matter: a cost balances devices and weighs cuts."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from foxfire.operators.kit.site import Site
from foxfire.operators.traits import Role


class CostSite(Site):
    """Shapes are those of a typical run. One that is not known is empty."""

    def __init__(self, node: ir.Node, roles: Sequence[Role], shape_of: Callable[[ir.Value], Sequence[int]]) -> None:
        super().__init__(node, roles)
        self._shape_of = shape_of

    @property
    def result(self) -> Sequence[int]:
        return self._shape_of(self.node.outputs[0])

    def shape(self, index: int) -> Sequence[int]:
        value = self.node.inputs[index] if index < len(self.node.inputs) else None
        return () if value is None else self._shape_of(value)

    @property
    def weights(self) -> Sequence[int]:
        return self.shape(self.position(Role.WEIGHTS))


def matrix_product_cost(site: CostSite) -> int:
    is_transposed = site.node.attributes.get_int("transA", 0) or site.node.attributes.get_int("trans_a", 0)
    depth = site.shape(0)[-2:-1] if is_transposed else site.shape(0)[-1:]
    return math.prod(site.result) * math.prod(depth)
