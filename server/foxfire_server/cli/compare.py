"""`foxfire compare`: two backends on one model, or two versions of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from foxfire.errors import FoxfireError, Status
from foxfire_server.cli import options
from foxfire_server.cli.common import json_option, print_json, print_table, printable

if TYPE_CHECKING:
    from foxfire.graph.function import Function


@click.command("compare")
@options.model_argument
@options.input_options
@options.device_options
@click.option(
    "--reference-device",
    metavar="SPEC",
    default="interpreter",
    help="Where the expected values come from. It runs the graph as written.",
)
@click.option(
    "--reference-model",
    metavar="MODEL",
    callback=options.find_model,
    help="Compare with this model, such as the one that MODEL was made from.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The error allowed, as a share of the largest expected value.  "
    "[default: 0.0001; 0.01 with --precision fast; 0.1 if the model rounds activations to 16 bits or fewer]",
)
@options.threads_option
@json_option
def command(
    model: Path,
    inputs: Sequence[str],
    shapes: options.Shapes,
    devices: Sequence[str],
    reference_device: str,
    reference_model: Path | None,
    tolerance: float | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Compare two backends or two models, and name the first node that diverges. INPUT is as in run."""
    from foxfire.graph.loader import load
    from foxfire_server.checking.divergence import Side, default_tolerance, error_between, first_divergence

    function = load(model)
    original = load(reference_model) if reference_model else function
    feed = options.gather_inputs(original, inputs, shapes)
    ours = Side(function, devices, _in_precision_of(function, feed) if reference_model else feed, threads)
    reference = Side(replace(original, as_written=True), [reference_device], feed, threads)
    if tolerance is None:
        tolerance = max(default_tolerance(side.function, side.is_rounded()) for side in (ours, reference))
    got, expected = ours.run(), reference.run()
    if got.keys() != expected.keys():
        message = f"the models' outputs differ: {sorted(got)} against {sorted(expected)}"
        raise FoxfireError(Status.UNIDENTIFIED_NAME, message)
    errors = {name: error_between(got[name], value) for name, value in expected.items()}
    match = max(errors.values()) <= tolerance
    found = None if match else first_divergence(ours, reference, tolerance)
    if as_json:
        node = found and {
            "node": found.node.name,
            "op_type": found.node.op_type,
            "value": found.value,
            "error": found.error,
        }
        print_json({"match": match, "tolerance": tolerance, "errors": errors, "first_divergence": node})
    else:
        print_table(["output", "error"], [[name, f"{error:.2g}"] for name, error in errors.items()])
        click.echo(f"\nThe outputs {'agree within' if match else 'differ by more than'} {tolerance:g}.")
        if found:
            click.echo(f"The first to diverge is {printable(found)}.")
    raise SystemExit(0 if match else 1)


def _in_precision_of(function: "Function", feed: Mapping[str, Any]) -> dict[str, Any]:
    """A model converted to another float type may take its inputs in that type too."""
    from foxfire.dtypes import numpy_type
    from foxfire_server.checking.divergence import is_float

    converted = dict(feed)
    for spec in function.inputs:
        if is_float(feed.get(spec.name)) and spec.declared.kind == "tensor":
            dtype = numpy_type(spec.declared.code)
            if "float" in dtype.name:
                converted[spec.name] = feed[spec.name].astype(dtype)
    return converted
