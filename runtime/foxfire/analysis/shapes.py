"""Gives every dimension of a graph as an expression in its inputs' dimensions.

It applies each operator's shape rule in turn, and itself follows If, Loop and Scan into their subgraphs.

Where `has_rule(node)` and the guards of the node and of those it depends on hold, the operator is legal for its
inputs' shapes, and its outputs are exactly as described. Values are not guarded: an index can still be out of range.
Any other node may refuse when it runs; if it does not, what is said of its outputs is true.
"""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from foxfire import progress
from foxfire.analysis.element_types import element_type
from foxfire.errors import FoxfireError
from foxfire.graph.function import Function
from foxfire.graph.guards import Guard
from foxfire.graph.symbolic import Dim, symbol, symbols_of
from foxfire.operators.kit.facts import INTEGER_RANGES, Info, Shape, Shapes
from foxfire.operators.kit.shapes import OVERFLOW, Equalities, ShapeSite, UnknownError, replaced
from foxfire.operators.record import operator_of

# What a rule raises when it meets attributes or inputs that make no sense.
_NONSENSE = (UnknownError, ValueError, LookupError, TypeError, ArithmeticError, AttributeError, FoxfireError)
# A loop's body is analysed until its shapes settle. These bound the repeats, which multiply with nesting.
_MAX_PASSES = 3
_MAX_REPEATED_DEPTH = 2

Partial = Sequence[Dim | None] | None


def analyze(function: Function, *leading: Dim, wary: bool = False, trusted: Collection[ir.Node] = ()) -> Shapes:
    """Each dynamic dimension of an input has its own symbol; no other declared shape is trusted.

    Given `leading` dimensions, the answer is only for runs in which every required input starts with those.
    A `wary` analysis is for rewrites, after which nothing checks a guard: it makes only mild assumptions, and gives
    a new symbol to each dimension that would rest on another. Of the `trusted` Reshapes it also believes the -1.
    """
    analysis = _Analysis(function, wary, trusted)
    for value, spec in zip(function.graph.inputs, function.inputs, strict=True):
        declared = spec.declared
        if declared.kind == "tensor":
            fixed = [dim if isinstance(dim, int) and dim >= 0 else None for dim in declared.shape or ()]
            dims = [*leading[: len(fixed)], *fixed[len(leading) :]] if spec.required else fixed
            dtype = ir.DataType(declared.code) if declared.code else None
            analysis.define(value, dtype, None if declared.shape is None else dims)
        else:
            analysis.define(value, None, None)
    analysis.visit(function.graph)
    return analysis.shapes


class _Analysis:
    def __init__(self, function: Function, wary: bool, trusted: Collection[ir.Node]) -> None:
        self.function, self.wary, self.trusted = function, wary, trusted
        self.shapes = Shapes(function.graph)
        self.loop_depth = 0
        self.assumptions = 0
        self.equalities: Equalities = {}
        self.control = {("", "If"): self._if, ("", "Loop"): self._loop, ("", "Scan"): self._scan}

    def define(self, value: ir.Value, dtype: ir.DataType | None, shape: Partial, contents: Shape | None = None) -> None:
        """Record a value, with a new symbol for each dimension that is None."""
        dims = None
        if shape is not None:
            dims = tuple(self._fresh(value, axis) if dim is None else dim for axis, dim in enumerate(shape))
        self.shapes.infos[value] = Info(dtype, dims, contents if dtype in INTEGER_RANGES else None)

    def _fresh(self, value: ir.Value, axis: int) -> Dim:
        fresh = symbol(f"{value.name}[{axis}]#{len(self.shapes.sources)}")
        self.shapes.sources[fresh] = value, axis
        return fresh

    def visit(self, graph: ir.Graph) -> None:
        for node in progress.counted("finding shapes", graph):
            self._visit_node(node)

    def _visit_node(self, node: ir.Node) -> None:
        # What a body proves holds only if it runs, and what it assumes may go unchecked.
        equalities = self.equalities if node.graph is self.function.graph and not self.wary else {}
        record = operator_of(node)
        site = ShapeSite(node, record.inputs, self.function.opset(node), self.shapes, equalities)
        apply = self.control.get((node.domain, node.op_type)) or record.shape
        try:
            if apply is not None:
                apply(site)
        except _NONSENSE:
            site.outputs, site.guards = [], [guard for guard in site.guards if not guard.assumed]
        if self.wary:
            _forget_what_is_assumed(site, trusts_filler=node in self.trusted)
        complete = site.complete and bool(site.outputs)
        for index, value in enumerate(node.outputs):
            dtype, shape, contents = site.outputs[index] if index < len(site.outputs) else (None, None, None)
            dtype = dtype or element_type(site, index)
            complete = complete and dtype is not None and shape is not None and None not in shape
            self.define(value, dtype, shape, contents)
        self.shapes.conditions[node] = site.guards
        self.assumptions += sum(
            guard.assumed and not (guard.mild and guard.message == OVERFLOW) for guard in site.guards
        )
        if complete:
            self.shapes.parameters[node] = site.parameters
        else:
            self.shapes.parameters.pop(node, None)

    def _visit_body(self, graph: ir.Graph, inputs: Sequence[tuple[ir.DataType | None, Partial]]) -> list[Info]:
        """The outputs of a subgraph, with None for each dimension that cannot be told from outside it."""
        known, assumptions = len(self.shapes.sources), self.assumptions
        for value, (dtype, shape) in zip(graph.inputs, inputs, strict=True):
            self.define(value, dtype, shape)
        self.visit(graph)
        sources = reversed(self.shapes.sources)
        inner = {next(sources) for _ in range(len(self.shapes.sources) - known)}
        # A body may be interpreted, and then nothing checks what its shapes assumed.
        trusted = self.assumptions == assumptions

        def outer(dims: Shape | None) -> tuple[Dim | None, ...] | None:
            return dims and tuple(dim if trusted and inner.isdisjoint(symbols_of(dim)) else None for dim in dims)

        infos = [self.shapes[value] for value in graph.outputs]
        return [Info(info.dtype, outer(info.shape), outer(info.contents)) for info in infos]  # type: ignore[arg-type]

    def _if(self, site: ShapeSite) -> None:
        then, otherwise = (self._visit_body(site.attribute(name), []) for name in ("then_branch", "else_branch"))
        if isinstance(condition := site.scalar(0), int):
            then = otherwise = then if condition else otherwise
        for a, b in zip(then, otherwise, strict=True):
            if a.dtype != b.dtype or a.dtype is None:
                site.output(None)
                continue
            same = a == b and a.contents is not None and None not in a.contents
            site.output(_agreed(a.shape, b.shape), a.contents if same else None, a.dtype)

    def _iterate(
        self, site: ShapeSite, before: list[Info], carried: list[Info], after: list[Info], skipped: int
    ) -> list[Info]:
        """Find what every iteration keeps of the carried values, output that, and give the body's other outputs."""
        self.loop_depth += 1
        passes = _MAX_PASSES if self.loop_depth <= _MAX_REPEATED_DEPTH else 0
        state: list[tuple[ir.DataType | None, Partial]] = [(info.dtype, info.shape) for info in carried]
        known = len(self.shapes.sources)
        try:
            for attempt in range(passes + 1):
                if attempt == passes:
                    state = [(None, None)] * len(state)
                while len(self.shapes.sources) > known:
                    self.shapes.sources.popitem()
                inputs = [*(info[:2] for info in before), *state, *(info[:2] for info in after)]
                results = self._visit_body(site.attribute("body"), inputs)[skipped:]
                kept: list[tuple[ir.DataType | None, Partial]] = [
                    (dtype, _agreed(shape, result.shape)) if dtype == result.dtype else (None, None)
                    for (dtype, shape), result in zip(state, results[: len(state)], strict=True)
                ]
                if kept == state:
                    break
                state = kept
        finally:
            self.loop_depth -= 1
        for dtype, shape in state:
            site.output(shape, dtype=dtype)
        return results[len(state) :]

    def _loop(self, site: ShapeSite) -> None:
        carried = [site.info(index) for index in range(2, len(site.inputs))]
        body = site.attribute("body")
        # The kernel gives the number and the condition the ranks that are declared.
        number, condition = ((1,) if each.shape else () for each in body.inputs[:2])
        counters = [Info(ir.DataType.INT64, number), Info(ir.DataType.BOOL, condition)]
        trips, starts = site.scalar(0) if site.has(0) else 1, not site.has(1) or site.scalar(1) == 1
        results = self._iterate(site, counters, carried, [], skipped=1)
        length, runs = None, isinstance(trips, int) and trips > 0 and starts
        is_counted = site.has(0) and trips is not None and starts and self._never_breaks(body)
        if results and is_counted and (runs or not (isinstance(trips, int) or self.wary)):
            assert trips is not None
            site.assume_nonnegative(trips - 1, "the loop has no iterations")
            length, runs = trips, True
        for result in results:
            # After no iterations there is nothing to stack, so not even the rank is certain.
            site.output((length, *result.shape) if runs and result.shape is not None else None, dtype=result.dtype)

    def _never_breaks(self, body: ir.Graph) -> bool:
        again = body.outputs[0]
        while (node := again.producer()) and (node.domain, node.op_type) == ("", "Identity") and node.inputs[0]:
            again = node.inputs[0]
        return again is body.inputs[1] or self.shapes[again].contents == (1,)

    def _scan(self, site: ShapeSite) -> None:
        if site.opset < 9:
            return
        count = site.attribute("num_scan_inputs")
        states = len(site.inputs) - count
        slices, lengths = [], list[Dim]()
        for index, given in enumerate(site.attribute("scan_input_axes", [0] * count), states):
            shape = site.shape(index)
            (axis,) = site.axes([given], len(shape))
            slices.append(Info(site.info(index).dtype, shape[:axis] + shape[axis + 1 :]))
            lengths.append(site.equal(lengths[0], shape[axis], "the scanned lengths") if lengths else shape[axis])
        results = self._iterate(site, [], [site.info(index) for index in range(states)], slices, skipped=0)
        if results:
            site.assume_nonnegative(lengths[-1] - 1, "there is nothing to scan")
        for result, given in zip(results, site.attribute("scan_output_axes", [0] * len(results)), strict=True):
            if result.shape is None:
                site.output(None, dtype=result.dtype)
                continue
            (axis,) = site.axes([given], len(result.shape) + 1)
            site.output(replaced(result.shape, axis, lengths[-1], *result.shape[axis : axis + 1]), dtype=result.dtype)


def _forget_what_is_assumed(site: ShapeSite, trusts_filler: bool) -> None:
    doubts = [guard for guard in site.guards if guard.assumed and not guard.mild]
    if trusts_filler:
        doubts = [guard for guard in doubts if guard.filler is None]
    if not doubts:
        return

    def rests_on(guard: Guard, axis: int, dim: Dim) -> bool:
        if guard.filler is not None:
            return axis == guard.filler
        # Any entry of a Reshape changes its -1, and an assumption that is always false points at no dimension.
        if site.node.op_type == "Reshape" or isinstance(guard.dim, int):
            return True
        return dim in guard.dims or not symbols_of(guard.dim).isdisjoint(symbols_of(dim))

    def certain(axis: int, dim: Dim | None) -> Dim | None:
        return None if dim is None or any(rests_on(guard, axis, dim) for guard in doubts) else dim

    site.outputs = [
        (dtype, shape and [certain(axis, dim) for axis, dim in enumerate(shape)], None)
        for dtype, shape, _ in site.outputs
    ]
    site.guards = [guard for guard in site.guards if guard not in doubts]
    site.mark_incomplete()


def _agreed(a: Partial, b: Partial) -> Partial:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))
