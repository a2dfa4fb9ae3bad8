"""The arguments that say which model to run, where, and on what."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from foxfire_server.cli.common import printable

if TYPE_CHECKING:
    from foxfire.graph.function import Function

Shapes = dict[str, tuple[int, ...]]


def find_model(_: click.Context, __: click.Parameter, path: str | None) -> Path | None:
    """A callback that takes what `serve` takes, if that is one model, and gives its file."""
    if path is None:
        return None
    from foxfire_server.cli.models import model_file

    return model_file(path)


model_argument = click.argument("model", callback=find_model)
threads_option = click.option(
    "--threads", type=click.IntRange(1), help="Compute threads in all.  [default: the cores available]"
)
plan_option = click.option("--plan", help="How to partition: auto, balanced, replicated, tables or a JSON file.")
_device_option = click.option(
    "--device",
    "devices",
    multiple=True,
    default=["cpu"],
    metavar="SPEC",
    help="BACKEND[:key=value,...], such as interpreter or cpu:memory=400MiB. Repeatable.",
)
_precision_option = click.option(
    "--precision",
    type=click.Choice(["exact", "fast"], case_sensitive=False),
    default="exact",
    help="fast multiplies in 16-bit integers on cpu, tf32 on cuda.",
)


def device_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes `devices`, with --precision written into them."""

    @functools.wraps(command)
    def with_devices(*, devices: Sequence[str], precision: str, **others: Any) -> None:
        if precision != "exact":
            from foxfire.host.devices.spec import with_precision

            devices = with_precision(devices, precision)
        command(devices=devices, **others)

    return _device_option(_precision_option(with_devices))


def _parse_shapes(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> Shapes:
    shapes = {}
    for text in texts:
        name, _equals, dims = text.rpartition("=")
        sizes = dims.strip("[]() ").replace("x", ",").replace(",", " ").split()
        if not name or not all(size.isdecimal() for size in sizes):
            raise click.BadParameter(f"expected NAME=SIZE,SIZE,... such as image=1,3,224,224, got {text!r}")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes `inputs` and `shapes`, for `gather_inputs`."""
    shape = click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_parse_shapes,
        metavar="NAME=SIZES",
        help="With no INPUT, the shape of a made-up input or the size of a named dimension. Repeatable.",
    )
    return click.argument("inputs", nargs=-1, metavar="[INPUT]...")(shape(command))


def gather_inputs(function: "Function", inputs: Sequence[str], shapes: Shapes) -> dict[str, Any]:
    """Read the inputs that were named or, if none was, make some up and say so."""
    from foxfire.dtypes import describe
    from foxfire_server.checking.samples import sample_inputs
    from foxfire_server.cli.values import read_inputs

    specs = function.inputs
    if inputs and shapes:
        raise click.UsageError("--shape is for made-up inputs, so it cannot go with INPUT")
    if inputs:
        return read_inputs(inputs, specs)
    named = {dim for spec in specs for dim in spec.shape or ()} - {spec.name for spec in specs}
    dims = {name: sizes[0] for name, sizes in shapes.items() if name in named and len(sizes) == 1}
    values = sample_inputs(function, {name: sizes for name, sizes in shapes.items() if name not in dims}, dims)
    if values:
        made = ", ".join(f"{name} {describe(value)}" for name, value in values.items())
        click.echo(f"Using made-up inputs: {printable(made)}", err=True)
    return values
