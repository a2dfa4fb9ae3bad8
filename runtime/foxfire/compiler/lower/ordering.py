"""Keeps the nodes that work on strings or maps from cutting the native steps into more stretches than they must."""

import onnx_ir as ir

from foxfire.compiler.ir.buffers import Imported
from foxfire.compiler.ir.steps import Emulation, Export, Item, buffers_of
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait


def with_text_apart(items: list[Item], shapes: Shapes) -> list[Item]:
    """Such a node goes first if it needs no step's result, and last if no step needs its own."""
    on_text = {item for item in items if isinstance(item, Emulation) and _works_on_text(item, shapes)}
    if not on_text:
        return items
    first: list[Item] = []
    middle: list[Item] = []
    made_later: set[int] = set()
    for item in items:
        if isinstance(item, Emulation) and item in on_text and made_later.isdisjoint(item.reads):
            first.append(item)
            continue
        middle.append(item)
        if isinstance(item, Emulation | Export):
            made_later.update(item.writes if isinstance(item, Emulation) else [item.slot])

    last: dict[Item, None] = {}
    read_earlier: set[int] = set()
    for item in reversed(middle):
        if not isinstance(item, Emulation):
            read_earlier.update(each.slot for each in buffers_of([item]) if isinstance(each, Imported))
        elif item in on_text and not item.readings and read_earlier.isdisjoint(item.writes):
            last[item] = None
        else:
            read_earlier.update(item.reads)
    return [*first, *(item for item in middle if item not in last), *reversed(last)]


def _works_on_text(item: Emulation, shapes: Shapes) -> bool:
    """A body may depend on sizes that are read before its node, so that stays where it is."""
    reads_text = any(value and shapes[value].dtype == ir.DataType.STRING for value in item.node.inputs)
    return not item.bodies and (reads_text or operator_of(item.node).has(Trait.CLERICAL))
