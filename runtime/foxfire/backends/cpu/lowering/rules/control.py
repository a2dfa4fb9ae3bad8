"""If, Loop and Scan as steps that jump. A body's steps lie between two of them, in the table of the graph around it."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from foxfire.backends.cpu.codegen.control import jump, stack_row
from foxfire.backends.cpu.lowering.emitter import CpuEmitter
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.backends.cpu.machine.calls import Jump
from foxfire.compiler.ir.buffers import typical
from foxfire.compiler.ir.constants import filled
from foxfire.compiler.ir.steps import Step
from foxfire.compiler.ir.terms import Term, constant, load, size_term
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.rules.lookups import look_up
from foxfire.compiler.lower.site import InlinedBody, Standalone, require
from foxfire.graph.function import all_graphs
from foxfire.graph.symbolic import product

_CONDITIONS = "[small bodies](cpu-backend.md#emulation) that are native; others are compiled, and driven from Python"
# A body's memory is claimed whether or not it runs, and beside larger tensors Python's share of the time is slight.
_MAX_ELEMENTS = 1 << 20

# Emits an iteration from its number and the state. It gives the condition, the new state, and a row for each stack.
Iteration = Callable[[View, list[View]], tuple[Term, list[View], list[View]]]


def _body(site: CpuSite, name: str) -> tuple[ir.Graph, InlinedBody]:
    graph = site.attribute(name)
    for value in (*graph.inputs, *graph.outputs, *site.node.outputs):
        require(site.shapes[value].shape is not None, "values of known rank")
        require(site.emitter.supports(site.values.dtype(value)), "tensors of numbers")
    shapes = (site.shapes[value].shape or () for node in graph for value in node.outputs)
    require(all(typical(product(shape)) <= _MAX_ELEMENTS for shape in shapes), "small bodies; these are compiled")
    return graph, site.inline(graph)


def _require_scalar(site: CpuSite, value: ir.Value | None, dtype: str) -> None:
    if value is not None:
        shape = site.shapes[value].shape
        require(shape is not None and product(shape) == 1 and site.values.dtype(value) == dtype, f"a single {dtype}")


def _scalar(view: View) -> View:
    return view.permute(())


def _fresh(site: CpuSite, values: Sequence[ir.Value]) -> list[View]:
    return [View.fresh(site.values.dtype(value), site.values.shape(value)) for value in values]


def _jump(emitter: CpuEmitter, condition: View, when: bool, to: Jump, results: Sequence[View]) -> Step:
    """It counts as writing the node's `results`, so that it is kept exactly when one of them is wanted."""
    emitter.step(jump, _scalar(condition), 1, 0, condition=condition.address, when=when, distance=to)
    step = emitter.items[-1]
    assert isinstance(step, Step)
    step.writes = tuple(view.buffer for view in results)
    return step


@lowers("If", _CONDITIONS)
def branch(site: CpuSite) -> Standalone:
    _require_scalar(site, site.input(0), "bool")
    bodies = [_body(site, name) for name in ("then_branch", "else_branch")]
    for graph, _ in bodies:
        results = [site.shapes[value][:2] for value in graph.outputs]
        require(results == [site.shapes[value][:2] for value in site.node.outputs], "branches of the same shapes")
        # Both branches are planned, and an input may well suit only the one that it takes.
        guards = (guard for each in all_graphs(graph) for node in each for guard in site.shapes.guards(node))
        require(all(isinstance(guard.dim, int) for guard in guards), "branches that suit all sizes; these are compiled")

    def emit_branch(body: InlinedBody, results: list[View]) -> None:
        with site.emitter.conditionally():
            for given, result in zip(body([]), results, strict=True):
                site.emitter.store(load(given), result)

    def emit() -> list[View]:
        emitter, results, true = site.emitter, _fresh(site, site.node.outputs), filled("bool", (), True)
        to_else, to_end = Jump(), Jump()
        _jump(emitter, site.view(0), False, to_else, results)
        emit_branch(bodies[0][1], results)
        to_else.target = _jump(emitter, true, True, to_end, results)
        emit_branch(bodies[1][1], results)
        to_end.target = _jump(emitter, true, False, to_end, results)  # It only marks the place.
        return results

    return Standalone(emit)


def _repeat(
    emitter: CpuEmitter, starts: Term, trips: View | None, state: list[View], stacks: list[View], iteration: Iteration
) -> None:
    """`state` holds the first values, and is left with the last. The `stacks` have a row for each of the `trips`."""
    number, going, results = emitter.compute(constant(0, "int64"), ()), View.fresh("bool", ()), [*state, *stacks]
    emitter.store(starts if trips is None else starts & (load(trips) > 0), going)
    to_end, first = Jump(), len(emitter.items)
    entry = _jump(emitter, going, False, to_end, results)
    with emitter.conditionally():
        again, following, rows = iteration(number, state)
        emitter.store(again if trips is None else again & (load(number) + 1 < load(trips)), going)
        for row, stack in zip(rows, stacks, strict=True):
            row = row if row.is_dense else emitter.compute(load(row), row.shape, range(row.rank))
            size = product(row.shape) * row.itemsize
            emitter.step(stack_row, stack, 1, 0, row=row.address, size=size, number=number.address, stack=stack.address)
        _carry(emitter, following, state)
        emitter.store(load(number) + 1, number)
    to_end.target = back = _jump(emitter, going, True, Jump(entry), results)

    # What one iteration leaves for the next must keep its memory for the whole loop.
    steps = [item for item in emitter.items[first:] if isinstance(item, Step)]
    written = {buffer for step in steps for buffer in step.writes}
    read_only = [buffer for step in steps for buffer in step.buffers if buffer not in written]
    lasting = [*read_only, *(view.buffer for view in (number, *results))]
    entry.buffers += lasting
    back.buffers += lasting


def _carry(emitter: CpuEmitter, following: list[View], state: list[View]) -> None:
    """A new value that is a view of the old state is set aside before any of that is overwritten."""
    old = {view.buffer for view in state}
    changed = [(new, place) for new, place in zip(following, state, strict=True) if new != place]
    safe = [(emitter.compute(load(new), new.shape) if new.buffer in old else new, place) for new, place in changed]
    for new, place in safe:
        emitter.store(load(new), place)


def _initial_state(site: CpuSite, first_input: int, count: int) -> list[View]:
    state = _fresh(site, site.node.outputs[:count])
    return [site.emitter.store(load(site.view(index)), place) for index, place in enumerate(state, first_input)]


@lowers("Loop", _CONDITIONS)
def loop(site: CpuSite) -> Standalone:
    (graph, body), count = _body(site, "body"), len(site.node.inputs) - 2
    require(0 <= count <= len(site.node.outputs) == len(graph.outputs) - 1, "a result for each output of the body")
    require(all(map(site.has, range(2, 2 + count))), "a first value for each that is carried")
    for value, dtype in zip((*site.node.inputs[:2], graph.outputs[0]), ("int64", "bool", "bool"), strict=True):
        _require_scalar(site, value, dtype)

    def iteration(number: View, state: list[View]) -> tuple[Term, list[View], list[View]]:
        number_shape, condition_shape = map(site.values.shape, graph.inputs[:2])
        again, *results = body([number.pad_rank(len(number_shape)), filled("bool", condition_shape, True), *state])
        return load(_scalar(again)), results[:count], results[count:]

    def emit() -> list[View]:
        state, stacks = _initial_state(site, 2, count), _fresh(site, site.node.outputs[count:])
        starts = load(_scalar(site.view(1))) if site.has(1) else constant(True, "bool")
        trips = _scalar(site.view(0)) if site.has(0) else None
        _repeat(site.emitter, starts, trips, state, stacks, iteration)
        return [*state, *stacks]

    return Standalone(emit)


@lowers("Scan", _CONDITIONS)
def scan(site: CpuSite) -> Standalone:
    (graph, body), scanned = _body(site, "body"), site.attribute("num_scan_inputs")
    count = len(site.node.inputs) - scanned
    stacked = len(graph.outputs) - count
    input_axes, input_directions = (site.attribute(f"scan_input_{n}") or [0] * scanned for n in ("axes", "directions"))
    output_axes, output_directions = (
        site.attribute(f"scan_output_{n}") or [0] * stacked for n in ("axes", "directions")
    )
    require(count >= 0 and scanned == len(input_axes) == len(input_directions), "a direction for each input")
    require(len(site.node.outputs) - count == stacked == len(output_axes) == len(output_directions), "every output")
    length = site.shape(count)[input_axes[0]]

    def in_order(view: View, axis: int, is_backwards: int) -> View:
        return view.slice(axis, length - 1, length, -1) if is_backwards else view

    def iteration(number: View, state: list[View]) -> tuple[Term, list[View], list[View]]:
        slices = []
        for index, (given, is_backwards) in enumerate(zip(input_axes, input_directions, strict=True), count):
            axis, shape = given % len(site.shape(index)), site.values.shape(graph.inputs[index])
            picked = look_up(in_order(site.view(index), axis, is_backwards), {axis: load(number)}, inserted=0)
            slices.append(site.emitter.compute(picked, shape, range(len(shape))))
        results = body([*state, *slices])
        return constant(True, "bool"), results[:count], results[count:]

    def emit() -> list[View]:
        state, shape_of = _initial_state(site, 0, count), site.values.shape
        stacks = [View.fresh(site.values.dtype(each), (length, *shape_of(each))) for each in graph.outputs[count:]]
        trips = site.emitter.compute(size_term(length, "int64"), ())
        _repeat(site.emitter, constant(True, "bool"), trips, state, stacks, iteration)
        results = []
        for stack, axis, is_backwards in zip(stacks, output_axes, output_directions, strict=True):
            order = list(range(1, stack.rank))
            order.insert(axis % stack.rank, 0)
            results.append(in_order(stack, 0, is_backwards).permute(order))
        return [*state, *results]

    return Standalone(emit)
