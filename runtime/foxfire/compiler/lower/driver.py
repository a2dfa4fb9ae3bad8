"""Asks each node's lowering for a recipe, fuses, and emits the items in order."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from foxfire import progress
from foxfire.analysis.shapes import analyze
from foxfire.compiler.ir.constants import filled
from foxfire.compiler.ir.formulas import ITEM_SIZES
from foxfire.compiler.ir.steps import Check, Emulation, Label, LoweredGraph, Reading, needed_items
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower import rules  # noqa: F401
from foxfire.compiler.lower.destinations import Destinations
from foxfire.compiler.lower.emitter import Emitter, main_order, with_innermost
from foxfire.compiler.lower.emulation import label_of, refusal
from foxfire.compiler.lower.fusion import Group, Reader, fuse
from foxfire.compiler.lower.ordering import with_text_apart
from foxfire.compiler.lower.site import (
    Anchor,
    Counted,
    DeclinedError,
    Fusible,
    InlinedBody,
    LoweringSite,
    Recipe,
    Standalone,
    require,
)
from foxfire.compiler.lower.table import Lowerings
from foxfire.compiler.lower.values import Values
from foxfire.dtypes import numpy_type
from foxfire.errors import Status
from foxfire.graph.function import Function, all_graphs, captures, place, reads, subgraphs
from foxfire.graph.symbolic import Expr, symbols_of


class _Model:
    """What the graphs of one Function share."""

    def __init__(self, function: Function, lowerings: Lowerings, new_emitter: Callable[[], Emitter]) -> None:
        self.function, self.lowerings, self.new_emitter = function, lowerings, new_emitter
        self.shapes = analyze(function)
        self.sources: dict[ir.Value, list[tuple[Expr, int]]] = defaultdict(list)
        guards = (guard for graph in all_graphs(function.graph) for node in graph for guard in self.shapes.guards(node))
        # An assumption that is false for every input leaves the shapes after it meaningless.
        self.is_trusted = not any(g.assumed and isinstance(g.dim, int) and not g.holds(g.dim) for g in guards)
        if self.is_trusted:
            for symbol, (value, axis) in self.shapes.sources.items():
                self.sources[value].append((symbol, axis))


def choose_recipes(function: Function, lowerings: Lowerings, new_emitter: Callable[[], Emitter]) -> "GraphLowering":
    """The quick half of lowering, after which `reasons` names the emulated nodes. `run` does the rest."""
    return GraphLowering(function.graph, _Model(function, lowerings, new_emitter))


def keep_assumptions(original: Function, lowered: LoweredGraph) -> None:
    """Check what was assumed of the inputs' sizes when `original` was rewritten. Its nodes may be gone."""
    shapes, known = analyze(original), {reading.symbol for reading in lowered.readings}
    checks = []
    for node in original.graph:
        assumed = (guard for guard in shapes.guards(node) if guard.assumed and isinstance(guard.dim, Expr))
        if guards := [guard for guard in assumed if symbols_of(guard.dim, *guard.dims) <= known]:
            checks.append(Check(None, place(node), guards, []))
    lowered.items[:0] = checks


class GraphLowering:
    """With an `outer` one, the graph is a body whose steps go among those of that."""

    def __init__(self, graph: ir.Graph, model: _Model, outer: "GraphLowering | None" = None) -> None:
        self.graph, self.model, self.shapes = graph, model, model.shapes
        self.emitter: Emitter = outer.emitter if outer else model.new_emitter()
        self.lowered: LoweredGraph = (
            outer.lowered if outer else LoweredGraph(self.emitter.items, self.emitter.rounded_nodes)
        )
        self.values: Values = outer.values if outer else Values(self.lowered, self.shapes, self.emitter)
        self.sites: dict[ir.Node, LoweringSite] = {}
        self.recipes: dict[ir.Node, Recipe] = {}
        self.reasons: dict[ir.Node, str] = {}
        self.readers: dict[ir.Value, list[Reader]] = defaultdict(list)
        self.outputs = set(graph.outputs)
        self.destinations = Destinations(self.values, self.sites, self.recipes, self.readers, self.shapes)
        for node in progress.counted("choosing kernels", graph):
            self._choose(node)

    def run(self) -> LoweredGraph:
        lowered, values = self.lowered, self.values
        lowered.readings = self._readings(self.graph.inputs, [values.new_slot(each) for each in self.graph.inputs])
        for value in captures(self.graph):
            if value.const_value is None:
                values.new_slot(value)
            else:
                values.unnamed_slot()
        groups = self._fuse()
        numbers: dict[ir.Value, int] = {}
        for number, node in enumerate(progress.counted("lowering nodes", self.graph)):
            lowered.producers.append([numbers[value] for value in reads(node) if value in numbers])
            numbers.update(dict.fromkeys(node.outputs, number))
            self.emitter.owner, self.emitter.label = number, label_of([node])
            self._emit(number, node, groups.get(node))
        for value in self.graph.outputs:
            self.emitter.label = Label(((str(value.name), "Copy"),))
            lowered.outputs.append((values.slot(value), numbers.get(value)))
        lowered.items = with_text_apart(needed_items(lowered.items, lowered.producers, lowered.outputs), self.shapes)
        used = {slot for item in lowered.items if isinstance(item, Emulation) for slot in item.reads}
        used.update(slot for slot, _ in lowered.outputs)
        lowered.constants = {slot: tensor for slot, tensor in lowered.constants.items() if slot in used}
        return lowered

    def _fuse(self) -> dict[ir.Node, Group]:
        for value in self.outputs:
            self.readers[value].append(Reader(None))
        return fuse(self.sites, self.recipes, self.readers)

    def _inline(self, site: LoweringSite, graph: ir.Graph) -> InlinedBody:
        body = GraphLowering(graph, self.model, self)
        for node in graph:
            is_native = node not in body.reasons and not isinstance(body.recipes.get(node), Counted)
            require(is_native, f"a native kernel for node {node.name!r} ({node.op_type}); its bodies are compiled")
        site.reads += [(value, None) for value in (*body.readers, *graph.outputs)]
        return body._emit_inline

    def _emit_inline(self, inputs: Sequence[View]) -> list[View]:
        emitter, groups, first = self.emitter, self._fuse(), len(self.emitter.items)
        assert emitter.owner is not None
        self.values.views.update(zip(self.graph.inputs, inputs, strict=True))
        label = emitter.label
        for node in self.graph:
            emitter.label = label_of([node])
            self._emit(emitter.owner, node, groups.get(node))
        emitter.label = label
        for item in emitter.items[first:]:
            if isinstance(item, Check):  # The body may never run, so where a guard fails the interpreter decides.
                item.guards = [replace(guard, status=Status.UNSUPPORTED_SHAPE) for guard in item.guards]
        return [self.values.view(value) for value in self.graph.outputs]

    def _readings(self, values: Iterable[ir.Value], slots: Iterable[int]) -> list[Reading]:
        pairs = zip(values, slots, strict=True)
        return [Reading(symbol, slot, axis) for value, slot in pairs for symbol, axis in self.model.sources[value]]

    def _choose(self, node: ir.Node) -> None:
        opset, site_type = self.model.function.opset(node), self.model.lowerings.site_type
        site = self.sites[node] = site_type(node, opset, self.shapes, self.values, self.emitter)
        try:
            recipe = self._recipe(site)
        except DeclinedError as declined:
            self.reasons[node] = str(declined)
            for value in reads(node):
                self.readers[value].append(Reader(node))
            return
        if recipe is not None:
            self.recipes[node] = recipe
            for value, index in site.reads:
                inlines = isinstance(recipe, Fusible) and index is not None and index in recipe.inlines
                self.readers[value].append(Reader(node, inlines))

    def _recipe(self, site: LoweringSite) -> Recipe | None:
        """None for arithmetic on shapes, which each plan does for itself."""
        node, lowerings = site.node, self.model.lowerings
        found = lowerings.by_operator.get((node.domain, node.op_type))
        if error := refusal(node, self.model.function):
            raise DeclinedError(error.message)
        is_described = self.model.is_trusted and self.shapes.has_rule(node)
        is_known = (self.shapes[v].contents is not None and self.values.dtype(v) in ITEM_SIZES for v in node.outputs)
        if is_described and all(is_known) and not subgraphs(node):
            return None
        if found is None:
            raise DeclinedError("its bodies are compiled" if subgraphs(node) else "there is no native kernel")
        require(
            is_described or (found.is_counted and self.model.is_trusted),
            "shapes that follow from those of the model's inputs",
        )
        require(all(g.holds(g.dim) for g in self.shapes.guards(node) if isinstance(g.dim, int)), "shapes that agree")
        for attempt in lowerings.shortcuts.get((node.domain, node.op_type), ()):
            with contextlib.suppress(DeclinedError):
                return self._apply(attempt, site)
        return self._apply(found.apply, site)

    def _apply(self, apply: Callable[[LoweringSite], Recipe], site: LoweringSite) -> Recipe:
        node = site.node
        site.reads = [(value, index) for index, value in enumerate(node.inputs) if value is not None]
        site.inline = functools.partial(self._inline, site)
        try:
            recipe = apply(site)
        finally:
            del site.inline  # It would make a cycle, which keeps the weights alive.
        site.require_native_types()
        if not isinstance(recipe, Standalone):
            require(not any(each.uses() or each in self.outputs for each in node.outputs[1:]), "a single output")
        return recipe

    def _emit(self, number: int, node: ir.Node, group: Group | None) -> None:
        if node in self.reasons:
            return self._emulate(number, node)
        if isinstance(recipe := self.recipes.get(node), Counted):
            return self._emit_counted(number, node, recipe)
        infos = [self.shapes[value] for value in node.outputs]
        results = [(i.shape, numpy_type(i.dtype).itemsize) for i in infos if i.shape is not None and i.dtype]
        self.lowered.items.append(Check(number, place(node), self.shapes.guards(node), results))
        if isinstance(recipe, Standalone):
            self.values.views.update(zip(node.outputs, recipe.emit(), strict=False))
        elif group is not None and group.root is node and not group.is_weighing:
            self.emitter.label = label_of(group.nodes)
            self._emit_group(group)

    def _emit_counted(self, number: int, node: ir.Node, recipe: Counted) -> None:
        """Later steps need the count for their plan, so the stretch ends here, with a Slice that only makes a view."""
        self.lowered.items.append(Check(number, place(node), self.shapes.guards(node), []))
        room, count = recipe.emit()
        taken = [self.values.export(each) for each in (room, filled(count.dtype, (1,), 0), count)]
        given = [self.values.new_slot(node.outputs[0])]
        cut = ir.Node("", "Slice", [ir.Value() for _ in taken], version=13)
        readings = self._readings(node.outputs, given)
        self.lowered.items.append(Emulation(number, self.emitter.label, cut, "", taken, given, readings, {}))

    def _emulate(self, number: int, node: ir.Node) -> None:
        taken = [self.values.slot(value) for value in node.inputs if value is not None]
        # A body has its own copy of each constant that it captures, perhaps packed.
        for value in reads(node)[len(taken) :]:
            taken.append(self.values.slot(value) if value.const_value is None else self.values.unnamed_slot())
        given = [self.values.new_slot(value) for value in node.outputs]
        bodies = {graph: GraphLowering(graph, self.model).run() for graph in subgraphs(node).values()}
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
            return self._formula(group, result), self.destinations.place(group.root.outputs[0], order)

        if group.anchor is None:
            term, value, rank = self._formula(group), group.root.outputs[0], len(group.shape)
            order = main_order(term, group.shape)
            if group.reduces:
                out = self.destinations.place(value, with_innermost(order, rank - 1))
                self.emitter.store_rows(term, group.shape, out)
            else:
                self.emitter.store(term, self.destinations.place(value, order))
        elif (weighing := group.weighing) and weighing.anchor:
            weigh = functools.partial(self._formula, weighing)
            assert self.model.lowerings.chained_products is not None
            self.model.lowerings.chained_products(self.sites[weighing.anchor], weigh, self.sites[group.anchor], finish)
        else:
            recipe = self.recipes[group.anchor]
            assert isinstance(recipe, Anchor)
            recipe.emit(finish)
