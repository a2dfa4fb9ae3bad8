"""Applies rules to a graph.

A rule looks at one node, and either declines with None or returns what replaces its outputs. It never edits the
graph: it builds nodes and constants that belong to none, and the driver splices in those that the result needs.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from foxfire import progress
from foxfire.analysis.shapes import analyze
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, all_graphs, constant, origins, place, reads, subgraphs, values_of
from foxfire.graph.names import Names
from foxfire.graph.protobuf.wire import too_deep
from foxfire.graph.reading.reader import check_node_count
from foxfire.graph.schemas import check_node, spell
from foxfire.graph.tensors import constant_tensor
from foxfire.limits import LIMITS
from foxfire.operators.kit.facts import Shapes

# A node stands for all of its outputs, and an array for a new constant. An output that nothing reads may be left out.
Replacement: TypeAlias = ir.Node | ir.Value | Array | Sequence[ir.Value | Array | None] | None


@dataclass(frozen=True)
class Rule:
    """A rule that names no operator is offered every node."""

    apply: Callable[[ir.Node, "Rewriter"], Replacement]
    op_types: tuple[str, ...]
    domain: str

    def takes(self, domain: str, op_type: str) -> bool:
        return not self.op_types or (domain == self.domain and op_type in self.op_types)


def rule(*op_types: str, domain: str = "") -> Callable[[Callable[[ir.Node, "Rewriter"], Replacement]], Rule]:
    return lambda apply: Rule(apply, op_types, domain)


def is_operator(node: ir.Node, *op_types: str) -> bool:
    """Whether it is one of these operators of the default domain."""
    return not node.domain and node.op_type in op_types


def with_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
    """A new node that applies the same operator to other values. It must have no subgraph."""
    attributes = node.attributes.values()
    return ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs), version=node.version)


def producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node that computes `value`, if it is that operator of the default domain."""
    node = None if value is None else value.producer()
    return node if node is not None and is_operator(node, op_type) else None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def has_one_reader(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


class Rewriter:
    """Edits a Function that is not yet published. Rules use `function`, `opset`, `shapes` and `may_merge`."""

    def __init__(self, function: Function, keep: Collection[str] = ()) -> None:
        self.function = function
        self._keep = frozenset(keep)
        self.opset = function.opset
        graphs = list(all_graphs(function.graph))
        self._node_names = Names(node.name for graph in graphs for node in graph)
        self._value_names = Names(value.name for graph in graphs for value in values_of(graph))
        self._node_count = sum(map(len, graphs))
        self._shapes: Shapes | None = None
        self._is_wary = True
        self._depths: dict[ir.Node, int] = {}
        self._positions: dict[ir.Graph, dict[ir.Value, list[int]]] = {}
        self._changes = 0

    @property
    def shapes(self) -> Shapes:
        """As of its first use in this sweep. Of later values, it knows those that replace earlier ones."""
        if self._shapes is None:
            self._shapes = analyze(self.function, wary=self._is_wary)
        return self._shapes

    def may_merge(self, *nodes: ir.Node) -> bool:
        """Whether one node may take the place of all of these. They may have been promised to different devices."""
        return all(self._keep.isdisjoint(origins(node)) for node in nodes)

    def sweep(self, rules: Sequence[Rule], *, wary: bool = True) -> bool:
        """Offer each node, new ones too, to the rules in order. Returns whether any applied.

        Only rules whose replacements check their own inputs may do without `wary` shapes.
        """
        if not wary:
            self._shapes, self._is_wary = None, False
        before = self._changes
        self._depths.clear()
        self._visit(self.function.graph, functools.cache(lambda *kind: [r for r in rules if r.takes(*kind)]), 0)
        if self._changes > before or not wary:
            self._shapes, self._is_wary = None, True
        if self._changes > before:
            remove_dead_code(self.function.graph)
        return self._changes > before

    def _visit(self, graph: ir.Graph, rules_for: Callable[[str, str], list[Rule]], nesting: int) -> None:
        if nesting > LIMITS.max_nesting:
            raise too_deep()
        for node in graph:
            progress.reach("rewriting the graph")
            try:
                for each in rules_for(node.domain, node.op_type):
                    if (replacement := each.apply(node, self)) is not None:
                        self.replace(node, replacement)
                        break
                else:
                    for inner in subgraphs(node).values():
                        self._visit(inner, rules_for, nesting + 1)
            except FoxfireError as error:
                raise error.within(place(node)) from None

    def replace(self, node: ir.Node, replacement: Replacement) -> None:
        """The new nodes stand for this one, and for those that only it needed."""
        graph, sources = node.graph, reads(node)
        assert graph is not None
        new_nodes = self._splice(node, replacement)
        replaced = [node, *_remove_unused(sources, graph)] if new_nodes else []
        for new in new_nodes:
            # The first origin is the one that errors name, and that a device's `ops` must allow.
            ordered = sorted(replaced, key=lambda each, new=new: each.op_type != new.op_type)  # type: ignore[misc]
            new.meta["origins"] = tuple(dict.fromkeys(name for each in ordered for name in origins(each)))

    def replace_together(self, replacements: Mapping[ir.Node, Replacement]) -> None:
        """For replacements that keep the meaning only as a whole: the values between them may change their shapes.

        Each stands for its own node alone. It may read what the replacement of an earlier node makes.
        """
        if not replacements:
            return
        self._shapes = None
        self._depths.clear()
        for node in [node for graph in all_graphs(self.function.graph) for node in graph if node in replacements]:
            new_nodes = self._splice(node, replacements[node])
            for new in new_nodes:
                new.meta["origins"] = origins(node)
                for value in new.outputs:
                    value.shape = value.shape if value.is_graph_output() else None
            if heirs := [new for new in new_nodes if new.op_type == node.op_type]:
                heirs[-1].name = node.name
        remove_dead_code(self.function.graph)

    def _splice(self, node: ir.Node, replacement: Replacement) -> list[ir.Node]:
        """Put the replacement where the node was, and return its new nodes."""
        graph = node.graph
        assert graph is not None
        depth = self._depths.get(node, 0) + 1
        if depth > 2 * LIMITS.max_nesting:
            raise too_deep()
        values = _as_values(replacement, len(node.outputs))
        pairs = list(zip(node.outputs, values, strict=True))
        new_nodes = self._adopt_all(node, pairs, graph)
        self._depths.update(dict.fromkeys(new_nodes, depth))
        graph.insert_after(node, new_nodes)
        _remove(node)
        self._changes += 1
        return new_nodes

    def _adopt_all(
        self, node: ir.Node, pairs: list[tuple[ir.Value, ir.Value | None]], graph: ir.Graph
    ) -> list[ir.Node]:
        """Name and check what is new, point the readers of the old values at it, and return the new nodes in order."""
        heirs: dict[ir.Value, ir.Value] = {}
        for index, (old, new) in enumerate(pairs):
            if new is None and is_used(old):
                raise FoxfireError(Status.INVALID_MODEL, f"nothing computes its output {old.name!r}")
            if new is not None and old.is_graph_output() and (new in heirs or not _is_new(new)):
                new = ir.Node("", "Identity", [new]).outputs[0]  # An output keeps its name and its graph.
                pairs[index] = old, new
            if new is not None and _is_new(new):
                heirs.setdefault(new, old)
        new_nodes, constants = unattached(new for _, new in pairs if new is not None)
        for value in constants:
            self._name(value, node, heirs)
            graph.initializers.add(value)
        for new_node in new_nodes:
            self._adopt(new_node, node, heirs)
        check_node_count(self._node_count)
        for old, new in pairs:
            if new is not None:
                self._redirect(old, new, graph)
        return new_nodes

    def _adopt(self, new: ir.Node, parent: ir.Node, heirs: dict[ir.Value, ir.Value]) -> None:
        self._node_count += 1
        label = new.name or new.op_type
        new.name = self._node_names.fresh(f"{origins(parent)[0]}/{label}")
        for inner in subgraphs(new).values():
            for value in (*inner.inputs, *inner.initializers.values()):
                self._name(value, parent, heirs)
            for each in inner:
                self._adopt(each, parent, heirs)
        for value in new.outputs:
            self._name(value, parent, heirs)
        try:
            check_node(new, self.opset(new))
        except FoxfireError as error:
            raise error.within(f"its part {label!r} ({new.op_type})") from None

    def _name(self, value: ir.Value, parent: ir.Node, heirs: dict[ir.Value, ir.Value]) -> None:
        wanted = f"{origins(parent)[0]}/{value.name or 'value'}"
        value.name = heirs[value].name if value in heirs else self._value_names.fresh(wanted)

    def _redirect(self, old: ir.Value, new: ir.Value, graph: ir.Graph) -> None:
        if isinstance(old.type, ir.TensorType) and new.type is not None and new.type != old.type:
            message = f"its output {old.name!r} is declared as {spell(old.type)}, but is {spell(new.type)}"
            raise FoxfireError(Status.MISMATCHING_DATATYPE, message)
        if new.name == old.name and new.const_value is None:
            new.type, new.shape = new.type or old.type, old.shape
            if self._shapes is not None:
                self._shapes.infos[new] = self._shapes[old]
        for user, index in old.uses():
            user.replace_input_with(index, new)
        if old.is_graph_output():
            if graph not in self._positions:
                self._positions[graph] = defaultdict(list)
                for index, value in enumerate(graph.outputs):
                    self._positions[graph][value].append(index)
            positions = self._positions[graph]
            positions[new] = positions.pop(old)
            for index in positions[new]:
                graph.outputs[index] = new


def remove_dead_code(graph: ir.Graph) -> None:
    """Remove the nodes and constants that no output depends on."""
    live = set(graph.outputs)
    for node in reversed(graph):
        if live.isdisjoint(node.outputs):
            _remove(node)
            continue
        for inner in subgraphs(node).values():
            remove_dead_code(inner)
        live.update(reads(node))
    for name in [name for name, value in graph.initializers.items() if value not in live]:
        del graph.initializers[name]


def _remove(node: ir.Node) -> None:
    """Take a node out of its graph, and out of the uses of all that it and its subgraphs read."""
    for each in (node, *(each for top in subgraphs(node).values() for inner in all_graphs(top) for each in inner)):
        for index in range(len(each.inputs)):
            each.replace_input_with(index, None)
    if node.graph is not None:
        node.graph.remove(node)


def _remove_unused(values: list[ir.Value], graph: ir.Graph) -> list[ir.Node]:
    """Remove the nodes of `graph` that only led to `values`, if nothing reads those any more."""
    removed = []
    while values:
        node = values.pop().producer()
        if node is not None and node.graph is graph and not any(map(is_used, node.outputs)):
            values += reads(node)
            _remove(node)
            removed.append(node)
    return removed


def _as_values(replacement: Replacement, count: int) -> list[ir.Value | None]:
    if isinstance(replacement, ir.Node):
        replacement = replacement.outputs
    given = [replacement] if isinstance(replacement, ir.Value | np.ndarray) else list(replacement or ())
    values = [constant(constant_tensor(each)) if isinstance(each, np.ndarray) else each for each in given[:count]]
    return values + [None] * (count - len(values))


def _is_new(value: ir.Value) -> bool:
    return value.graph is None


def unattached(results: Iterable[ir.Value]) -> tuple[list[ir.Node], list[ir.Value]]:
    """The new nodes, in an order in which they can run, and the new constants that `results` depend on."""
    nodes: list[ir.Node] = []
    constants: dict[ir.Value, None] = {}
    seen: set[ir.Node] = set()
    stack: list[ir.Value | ir.Node] = list(results)
    stack.reverse()
    while stack:
        item = stack.pop()
        if isinstance(item, ir.Node):
            nodes.append(item)
        elif _is_new(item):
            if (node := item.producer()) is None:
                constants[item] = None
            elif node not in seen:
                seen.add(node)
                stack += [node, *reversed(reads(node))]
    return nodes, list(constants)
