"""Which function lowers each operator. A backend's table extends the one that suits all backends."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from foxfire.compiler.ir.terms import Term
from foxfire.compiler.lower.site import Finish, LoweringSite, Recipe

F = TypeVar("F", bound=Callable[..., Any])
# A domain and an operator.
Key = tuple[str, str]
# From the first product's site, the formula of its result, the second product's site, and what follows that.
ChainLowering = Callable[[Any, Callable[[Term], Term], Any, Finish], None]


class Lowering(NamedTuple):
    """`apply` takes a site. `conditions` is for the documentation."""

    apply: Callable[[Any], Recipe]
    conditions: str
    is_counted: bool


class Lowerings:
    """A backend's functions are given sites of `site_type`, and take the place of the `base`'s for an operator."""

    def __init__(self, base: "Lowerings | None" = None, site_type: type[LoweringSite] = LoweringSite) -> None:
        self.site_type = site_type
        self.by_operator: ChainMap[Key, Lowering] = base.by_operator.new_child() if base else ChainMap()
        self.shortcuts: dict[Key, list[Callable[[Any], Recipe]]] = {}
        self.chained_products: ChainLowering | None = None

    def lowers(
        self, op_types: str, conditions: str = "", domain: str = "", is_counted: bool = False
    ) -> Callable[[F], F]:
        """Register the lowering of operators, named with spaces between them. One that `is_counted` gives a Counted."""

        def register(function: F) -> F:
            self.by_operator.update(
                {(domain, op_type): Lowering(function, conditions, is_counted) for op_type in op_types.split()}
            )
            return function

        return register

    def shortcut(self, op_type: str, domain: str = "") -> Callable[[F], F]:
        """Register a function that takes a special case of an operator, or declines it to the operator's lowering."""

        def register(function: F) -> F:
            self.shortcuts.setdefault((domain, op_type), []).append(function)
            return function

        return register

    def lowers_chained_products(self, function: F) -> F:
        """Register how two plain products, and a formula along the rows between them, become one step."""
        self.chained_products = function
        return function


NEUTRAL = Lowerings()
lowers = NEUTRAL.lowers
