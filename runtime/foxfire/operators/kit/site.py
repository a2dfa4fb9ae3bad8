"""A site is one node as one of its operator's rules sees it."""

from collections.abc import Sequence

import onnx_ir as ir

from foxfire.operators.traits import Role, given_inputs


class Site:
    def __init__(self, node: ir.Node, roles: Sequence[Role]) -> None:
        self.node, self.roles = node, roles

    def given(self, *roles: Role) -> list[int]:
        """The indices of the node's inputs that have one of these roles."""
        return given_inputs(self.node, self.roles, *roles)

    def position(self, role: Role) -> int:
        """The index of the first input with a role that the record lists."""
        return self.roles.index(role)
