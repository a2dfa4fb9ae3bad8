"""Asks each node's rule for a recipe, fuses, and emits the items in order."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from foxfire.backends.cpu.codegen.operations import TYPES
from foxfire.backends.cpu.lowering import rules  # noqa: F401
from foxfire.backends.cpu.lowering.attention import emit_attention
from foxfire.backends.cpu.lowering.emitter import Emitter, main_order, with_innermost
from foxfire.backends.cpu.lowering.fusion import Group, fuse
from foxfire.backends.cpu.lowering.placement import Placement
from foxfire.backends.cpu.lowering.site import (
    RULES,
    SHORTCUTS,
    Anchor,
    DeclinedError,
    Fusible,
    Recipe,
    Site,
    Standalone,
    require,
)
from foxfire.backends.cpu.lowering.terms import Term
from foxfire.backends.cpu.lowering.values import Values
from foxfire.backends.cpu.lowering.views import View
from foxfire.backends.cpu.machine.target import Target
from foxfire.backends.cpu.program.items import Check, Emulation, Label, LoweredGraph, Reading, needed_items
from foxfire.backends.interpreter import verdict
from foxfire.dtypes import numpy_type
from foxfire.graph.function import Function, all_graphs, captures, origins, place, reads, subgraphs
from foxfire.graph.shapes import analyze
from foxfire.graph.symbolic import Expr, symbols_of
from foxfire.report import Support


class _Model:
    """What the graphs of one Function share."""

    def __init__(self, function: Function, target: Target, threads: int, may_read_weights: bool) -> None:
        self.function, self.emitter_options = function, (target, threads, may_read_weights)
        self.shapes = analyze(function)
        self.sources: dict[ir.Value, list[tuple[Expr, int]]] = defaultdict(list)
        guards = (guard for graph in all_graphs(function.graph) for node in graph for guard in self.shapes.guards(node))
        # An assumption that is false for every input leaves the shapes after it meaningless.
        self.is_trusted = not any(g.assumed and isinstance(g.dim, int) and not g.holds(g.dim) for g in guards)
        for symbol, (value, axis) in self.shapes.sources.items() if self.is_trusted else ():
            self.sources[value].append((symbol, axis))


def choose_recipes(function: Function, target: Target) -> "Lowering":
    """The quick half of lowering, after which `reasons` names the emulated nodes. It reads no large weight."""
    return Lowering(function.graph, _Model(function, target, threads=1, may_read_weights=False))


def lower(function: Function, target: Target, threads: int) -> LoweredGraph:
    return Lowering(function.graph, _Model(function, target, threads, may_read_weights=True)).run()


def keep_assumptions(original: Function, lowered: LoweredGraph) -> None:
    """Check what was assumed of the inputs' sizes when `original` was rewritten. Its nodes may be gone."""
    shapes, known = analyze(original), {reading.symbol for reading in lowered.readings}
    checks = []
    for node in original.graph:
        assumed = (guard for guard in shapes.guards(node) if guard.assumed and isinstance(guard.dim, Expr))
        if guards := [guard for guard in assumed if symbols_of(guard.dim, *guard.dims) <= known]:
            checks.append(Check(None, place(node), guards, []))
    lowered.items[:0] = checks


def _label(nodes: Iterable[ir.Node]) -> Label:
    return Label(tuple((name, node.op_type) for node in nodes for name in origins(node)))


class Lowering:
    def __init__(self, graph: ir.Graph, model: _Model) -> None:
        self.graph, self.model, self.shapes = graph, model, model.shapes
        self.lowered = LoweredGraph()
        self.emitter = Emitter(self.lowered.items, *model.emitter_options)
        self.values = Values(self.lowered, self.shapes, self.emitter)
        self.sites: dict[ir.Node, Site] = {}
        self.recipes: dict[ir.Node, Recipe] = {}
        self.reasons: dict[ir.Node, str] = {}
        self.readers: dict[ir.Value, list[tuple[ir.Node | None, bool]]] = defaultdict(list)
        self.outputs = set(graph.outputs)
        self.placement = Placement(self.values, self.sites, self.recipes, self.readers, self.shapes)
        for node in graph:
            self._choose(node)

    def run(self) -> LoweredGraph:
        lowered, values = self.lowered, self.values
        lowered.readings = self._readings(self.graph.inputs, [values.new_slot(each) for each in self.graph.inputs])
        for value in captures(self.graph):
            values.new_slot(value) if value.const_value is None else values.unnamed_slot()
        for value in self.outputs:
            self.readers[value].append((None, False))
        groups = fuse(self.sites, self.recipes, self.readers)
        numbers: dict[ir.Value, int] = {}
        for number, node in enumerate(self.graph):
            lowered.producers.append([numbers[value] for value in reads(node) if value in numbers])
            numbers.update(dict.fromkeys(node.outputs, number))
            self.emitter.owner, self.emitter.label = number, _label([node])
            self._emit(number, node, groups.get(node))
        for value in self.graph.outputs:
            self.emitter.label = Label(((str(value.name), "Copy"),))
            lowered.outputs.append((values.slot(value), numbers.get(value)))
        lowered.items = needed_items(lowered.items, lowered.producers, lowered.outputs)
        used = {slot for item in lowered.items if isinstance(item, Emulation) for slot in item.reads}
        used.update(slot for slot, _ in lowered.outputs)
        lowered.constants = {slot: tensor for slot, tensor in lowered.constants.items() if slot in used}
        return lowered

    def _readings(self, values: Iterable[ir.Value], slots: Iterable[int]) -> list[Reading]:
        pairs = zip(values, slots, strict=True)
        return [Reading(symbol, slot, axis) for value, slot in pairs for symbol, axis in self.model.sources[value]]

    def _choose(self, node: ir.Node) -> None:
        site = self.sites[node] = Site(node, self.model.function.opset(node), self.shapes, self.values, self.emitter)
        try:
            recipe = self._recipe(site)
        except DeclinedError as declined:
            self.reasons[node] = str(declined)
            for value in reads(node):
                self.readers[value].append((node, False))
            return
        if recipe is not None:
            self.recipes[node] = recipe
            for value, index in site.reads:
                inlines = isinstance(recipe, Fusible) and index is not None and index in recipe.inlines
                self.readers[value].append((node, inlines))

    def _recipe(self, site: Site) -> Recipe | None:
        """None for arithmetic on shapes, which each plan does for itself."""
        node, found = site.node, RULES.get((site.node.domain, site.node.op_type))
        if (interpreted := verdict(node, self.model.function)).support is Support.UNSUPPORTED:
            raise DeclinedError(interpreted.reason)
        is_described = self.model.is_trusted and self.shapes.has_rule(node)
        is_known = (self.shapes[v].contents is not None and self.values.dtype(v) in TYPES for v in node.outputs)
        if is_described and all(is_known) and not subgraphs(node):
            return None
        if found is None:
            raise DeclinedError("its bodies are compiled" if subgraphs(node) else "there is no native kernel")
        require(is_described, "shapes that follow from those of the model's inputs")
        require(all(g.holds(g.dim) for g in self.shapes.guards(node) if isinstance(g.dim, int)), "shapes that agree")
        for attempt in SHORTCUTS.get((node.domain, node.op_type), ()):
            with contextlib.suppress(DeclinedError):
                return self._apply(attempt, site)
        return self._apply(found.apply, site)

    def _apply(self, apply: Callable[[Site], Recipe], site: Site) -> Recipe:
        node = site.node
        site.reads = [(value, index) for index, value in enumerate(node.inputs) if value is not None]
        recipe = apply(site)
        site.require_native_types()
        if not isinstance(recipe, Standalone):
            require(not any(each.uses() or each in self.outputs for each in node.outputs[1:]), "a single output")
        return recipe

    def _emit(self, number: int, node: ir.Node, group: Group | None) -> None:
        if node in self.reasons:
            return self._emulate(number, node)
        infos = [self.shapes[value] for value in node.outputs]
        results = [(i.shape, numpy_type(i.dtype).itemsize) for i in infos if i.shape is not None and i.dtype]
        self.lowered.items.append(Check(number, place(node), self.shapes.guards(node), results))
        if isinstance(recipe := self.recipes.get(node), Standalone):
            self.values.views.update(zip(node.outputs, recipe.emit(), strict=False))
        elif group is not None and group.root is node and not group.is_weighing:
            self.emitter.label = _label(group.nodes)
            self._emit_group(group)

    def _emulate(self, number: int, node: ir.Node) -> None:
        taken = [self.values.slot(value) for value in node.inputs if value is not None]
        # A body has its own copy of each constant that it captures, perhaps packed.
        for value in reads(node)[len(taken) :]:
            taken.append(self.values.slot(value) if value.const_value is None else self.values.unnamed_slot())
        given = [self.values.new_slot(value) for value in node.outputs]
        bodies = {graph: Lowering(graph, self.model).run() for graph in subgraphs(node).values()}
        readings = self._readings(node.outputs, given)
        label, reason = self.emitter.label, self.reasons[node]
        self.lowered.items.append(Emulation(number, label, node, reason, taken, given, readings, bodies))
        assumptions = [guard for guard in self.shapes.guards(node) if guard.assumed]
        if assumptions and self.model.is_trusted and any(value.uses() for value in node.outputs):
            self.lowered.items.append(Check(number, place(node), assumptions, []))

    def _formula(self, group: Group, result: Term | None = None) -> Term:
        """What a group computes, given what its anchor does."""
        inlined = self.values.inlined
        if group.anchor is not None and result is not None:
            inlined[group.anchor.outputs[0]] = result.cast(self.sites[group.anchor].out_dtype)
        for node in reversed(group.formulas):
            recipe = self.recipes[node]
            assert isinstance(recipe, Fusible)
            inlined[node.outputs[0]] = recipe.build().cast(self.sites[node].out_dtype)
        return inlined.pop(group.root.outputs[0])

    def _emit_group(self, group: Group) -> None:
        def finish(result: Term, order: Sequence[int] | None = None) -> tuple[Term, View]:
            return self._formula(group, result), self.placement.place(group.root.outputs[0], order)

        if group.anchor is None:
            term, value, rank = self._formula(group), group.root.outputs[0], len(group.shape)
            order = main_order(term, group.shape)
            if group.reduces:
                self.emitter.store_rows(term, group.shape, self.placement.place(value, with_innermost(order, rank - 1)))
            else:
                self.emitter.store(term, self.placement.place(value, order))
        elif (weighing := group.weighing) and weighing.anchor:
            weigh = functools.partial(self._formula, weighing)
            emit_attention(self.sites[weighing.anchor], weigh, self.sites[group.anchor], finish)
        else:
            recipe = self.recipes[group.anchor]
            assert isinstance(recipe, Anchor)
            recipe.emit(finish)
