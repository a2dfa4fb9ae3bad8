"""What each partition holds and takes from the others, in the names of the model's own values."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from foxfire.analysis.shapes import analyze
from foxfire.dtypes import ValueSpec, describe_tensor
from foxfire.graph.function import Function, reads
from foxfire.graph.symbolic import Dim
from foxfire.operators.kit.facts import Shapes
from foxfire.report import PartitionReport, Report, Support

_LONGEST_PERIOD = 64
_LEAST_FOLDED = 3


class Crossing(NamedTuple):
    """A value that enters a partition, from another or, without a `source`, from the caller."""

    source: int | None
    name: str
    type: str


@dataclass
class Stage:
    index: int
    partition: PartitionReport
    operators: Counter[str] = field(default_factory=Counter)
    emulated: int = 0
    crossings: list[Crossing] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)  # Those of the model.


class Repeat(NamedTuple):
    """From the stage `first` on, the `period` stages before it come again so many `times`."""

    first: int
    period: int
    times: int


def describe_spec(spec: ValueSpec) -> str:
    declared = spec.declared
    return f"{spec.name} {describe_tensor(declared.code, declared.shape) if declared.kind == 'tensor' else declared}"


def stages_of(function: Function, report: Report) -> list[Stage]:
    """It needs only the model and the report, so it serves for a server's report too."""
    stages = [Stage(index, partition) for index, partition in enumerate(report.partitions)]
    fates, shapes = {node.name: node for node in report.nodes}, analyze(function)
    homes: dict[ir.Value, int | None] = dict.fromkeys(function.graph.inputs)
    # A node that was folded away is a constant now, or hands on its first input.
    same: dict[ir.Value, ir.Value] = {}
    taken: list[dict[ir.Value, None]] = [{} for _ in stages]
    for node in function.graph:
        fate, values = fates[str(node.name)], [same.get(value, value) for value in reads(node)]
        if fate.partition is None:
            first = next((value for value in values if value in homes), None)
            if first is not None and shapes[node.outputs[0]].contents is None:
                same[node.outputs[0]] = first
            continue
        stages[fate.partition].operators[node.op_type] += 1
        stages[fate.partition].emulated += fate.support is Support.EMULATED
        taken[fate.partition] |= dict.fromkeys(value for value in values if value in homes)
        homes |= dict.fromkeys(node.outputs, fate.partition)
    for stage, entering in zip(stages, taken, strict=True):
        sources = {None, *stage.partition.depends_on}
        stage.crossings = [
            Crossing(homes[value], str(value.name), _type(value, shapes))
            for value in entering
            if homes[value] in sources
        ]
    for output in function.graph.outputs:
        if (home := homes.get(same.get(output, output))) is not None:
            stages[home].outputs.append(str(output.name))
    return stages


def _type(value: ir.Value, shapes: Shapes) -> str:
    def spelled(dim: Dim) -> object:
        if isinstance(dim, int):
            return dim
        source, axis = shapes.sources.get(dim, (None, 0))
        declared = source.shape[axis] if source is not None and source.is_graph_input() and source.shape else None
        return declared.value if isinstance(declared, ir.SymbolicDim) else None

    info = shapes[value]
    if info.dtype is None:
        return ""
    return describe_tensor(info.dtype, None if info.shape is None else list(map(spelled, info.shape)))


def fold_repeats(stages: Sequence[Stage]) -> list[Stage | Repeat]:
    """A network's layers are cut alike, so only the first of them needs showing."""
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_kind(stage), len(numbers)) for stage in stages]
    steps: list[Stage | Repeat] = []
    index = shown = 0  # `shown` counts the stages since the last fold.
    while index < len(stages):
        repeats = [_repeat(kinds, index, period) for period in range(1, min(shown, _LONGEST_PERIOD) + 1)]
        best = max(repeats, key=lambda each: each.period * each.times, default=Repeat(index, 0, 0))
        if best.period * best.times >= _LEAST_FOLDED:
            steps.append(best)
            index, shown = index + best.period * best.times, 0
        else:
            steps.append(stages[index])
            index, shown = index + 1, shown + 1
    return steps


def _kind(stage: Stage) -> Hashable:
    return stage.partition.devices, frozenset(stage.operators.items()), tuple(each.type for each in stage.crossings)


def _repeat(kinds: Sequence[int], first: int, period: int) -> Repeat:
    end = first
    while end < len(kinds) and kinds[end] == kinds[end - period]:
        end += 1
    return Repeat(first, period, (end - first) // period)
