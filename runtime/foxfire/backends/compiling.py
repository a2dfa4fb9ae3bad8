"""From a Function to verdicts, steps or a Build, for any compiled backend."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from foxfire.backends import interpreter
from foxfire.backends.protocol import Assessment, Verdict
from foxfire.cache.restoring import Later
from foxfire.compiler.executable import Build
from foxfire.compiler.ir.steps import Emulation, LoweredGraph
from foxfire.compiler.lower.driver import choose_recipes, keep_assumptions
from foxfire.compiler.lower.emitter import Emitter
from foxfire.compiler.lower.table import Lowerings
from foxfire.compiler.run.arena import Arenas
from foxfire.compiler.run.machine import Machine
from foxfire.compiler.run.originals import Originals
from foxfire.compiler.run.resources import Resources, weight_bytes
from foxfire.graph.function import Function, origins, subgraphs
from foxfire.graph.outline import outline
from foxfire.limits import SMALL_TENSOR_ELEMENTS
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait
from foxfire.passes.decompose import decompose
from foxfire.passes.streamlining import streamline
from foxfire.report import Support


@dataclass(frozen=True)
class Compiler:
    lowerings: Lowerings
    new_emitter: Callable[..., Emitter]
    machine: Machine
    arenas: Arenas

    def assess(self, function: Function) -> Assessment:
        new_emitter = functools.partial(self.new_emitter, may_read_weights=False)
        lowering = choose_recipes(streamline(decompose(function)), self.lowerings, new_emitter)
        tensors = [value.const_value for value in function.graph.initializers.values() if value.const_value is not None]
        is_small = all(tensor.size <= SMALL_TENSOR_ELEMENTS for tensor in tensors)
        if is_small and not lowering.reasons and not lowering.emitter.may_round:
            # The steps would tell nothing more, and ONNXIFI clients ask about one node at a time.
            return Assessment(dict.fromkeys(function.graph, Verdict(Support.NATIVE)), sum(t.nbytes for t in tensors))
        lowered = lowering.run()
        emulated = [item for item in lowered.items if isinstance(item, Emulation)]
        emulated = [item for item in emulated if not operator_of(item.node).has(Trait.SIZING)]
        reasons = {name: item.reason for item in emulated for name in origins(item.node)}
        rounded, verdicts = _rounded_names(lowering.graph, lowered), {}
        for node in function.graph:
            verdict = interpreter.verdict(node, function)
            reason = next(filter(None, map(reasons.get, origins(node))), None)
            is_emulated = reason and verdict.support is Support.NATIVE
            verdict = Verdict(Support.EMULATED, str(reason)) if is_emulated else verdict
            if verdict.support is not Support.UNSUPPORTED and not rounded.isdisjoint(origins(node)):
                rounding = lowering.emitter.rounding
                verdict = Verdict(verdict.support, f"{verdict.reason}; {rounding}" if verdict.reason else rounding)
            verdicts[node] = verdict
        copied_bytes = Originals(function, lowered, self.machine).copied_bytes()
        return Assessment(verdicts, weight_bytes(lowered, self.machine) + copied_bytes)

    def lower(self, function: Function) -> LoweredGraph:
        new_emitter = functools.partial(self.new_emitter, may_read_weights=True)
        return choose_recipes(function, self.lowerings, new_emitter).run()

    def build(self, function: Function) -> Build:
        rewritten = streamline(decompose(function))
        lowered = self.lower(rewritten)
        if rewritten is not function:
            keep_assumptions(function, lowered)
        originals = Originals(function, lowered, self.machine)
        resources = Resources(lowered, self.machine, self.arenas)
        given = originals.function(resources)
        return Build(resources, lowered, outline(rewritten), None if given is None else Later.of(given))


def _rounded_names(graph: ir.Graph, lowered: LoweredGraph) -> set[str]:
    """The model's nodes that are computed in less precision, or have a body with such a node."""
    rounded = {node for each in lowered.all_graphs() for node in each.rounded_nodes}

    def is_rounded(node: ir.Node) -> bool:
        return node in rounded or any(is_rounded(inner) for body in subgraphs(node).values() for inner in body)

    return {name for node in filter(is_rounded, graph) for name in origins(node)} if rounded else set()
