"""A partition plan as an SVG picture: the model's inputs, a card for each partition, and its outputs."""

import math
from collections import Counter
from collections.abc import Sequence

from foxfire.graph.function import Function
from foxfire.host.devices.spec import describe_size
from foxfire.report import Report
from foxfire_server.cli.drawing.canvas import GAP, Canvas, Card, device_colour
from foxfire_server.cli.drawing.stages import Repeat, Stage, describe_spec, fold_repeats, stages_of

_CARD_WIDTH, _LEAST_WIDTH, _COLUMNS = 290, 720, 4


def draw_plan(name: str, function: Function, report: Report) -> str:
    stages = stages_of(function, report)
    devices = list(dict.fromkeys(device for each in report.partitions for device in each.devices))
    colours = {device: device_colour(index) for index, device in enumerate(devices)}
    steps = fold_repeats(stages)
    # A plan that does not fold grows in both directions.
    columns = min(len(steps), max(_COLUMNS, math.isqrt(len(steps) // 2))) or 1
    canvas = Canvas(max(_LEAST_WIDTH, columns * (_CARD_WIDTH + GAP) - GAP))
    counts = f"{_counted(len(report.nodes), 'node')} in {_counted(len(stages), 'partition')}"
    gone = sum(node.partition is None for node in report.nodes)
    canvas.title(name, f"{counts}, {describe_size(report.memory_bytes)}" + (f"; {gone} need no device" if gone else ""))
    for device in devices:
        canvas.key(colours[device], f"{device}: {_share(device, stages)}")
    canvas.band([[colours[device] for device in stage.partition.devices] for stage in stages])
    canvas.row([Card("Inputs", [describe_spec(spec) for spec in function.inputs])], 1)
    for start in range(0, len(steps), columns):
        canvas.row([_card(step, colours) for step in steps[start : start + columns]], columns)
    makers = {name: stage.index for stage in stages for name in stage.outputs if len(stages) > 1}
    outputs = [describe_spec(s) + (f", from {makers[s.name]}" if s.name in makers else "") for s in function.outputs]
    canvas.row([Card("Outputs", outputs)], 1)
    return canvas.svg()


def _card(step: Stage | Repeat, colours: dict[str, str]) -> Card:
    if isinstance(step, Repeat):
        model = f"{step.first - step.period} to {step.first - 1}" if step.period > 1 else step.first - 1
        again = f"As {model}, {_counted(step.times, 'more time')}: the same devices, operators and types at the cuts."
        return Card(f"{step.first} to {step.first + step.period * step.times - 1}", [again], is_dashed=True)
    partition = step.partition
    crossings = sorted(step.crossings, key=lambda each: each.source is None)
    taken = [f"← {'input' if each.source is None else each.source}: {each.name} {each.type}" for each in crossings]
    sources = {each.source for each in step.crossings}
    taken += [f"← {index}: values that optimizing made" for index in partition.depends_on if index not in sources]
    operators = ", ".join(f"{count} {op_type}" for op_type, count in step.operators.most_common())
    size = f"{_counted(step.operators.total(), 'node')}, {describe_size(partition.memory_bytes)}"
    return Card(
        f"{step.index}: {' or '.join(partition.devices)}",
        [size + (f", {step.emulated} emulated" if step.emulated else ""), operators],
        colours=[colours[device] for device in partition.devices],
        above=taken,
    )


def _share(device: str, stages: Sequence[Stage]) -> str:
    own = [stage for stage in stages if device in stage.partition.devices]
    nodes = sum((stage.operators for stage in own), Counter()).total()
    return f"{_counted(nodes, 'node')} in {_counted(len(own), 'partition')}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
