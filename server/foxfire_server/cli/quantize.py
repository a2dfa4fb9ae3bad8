"""`foxfire quantize`: a smaller model, and what it costs in accuracy."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from foxfire_server.cli import options
from foxfire_server.cli.common import json_option, print_json, print_table, printable

if TYPE_CHECKING:
    from foxfire.quantization import Difference

_FOR_INTEGERS = ("schema", "calibration", "calibrate_weights", "granularity", "bias")
_FOR_PROFILES = ("profile_file", "save_profile", "bins")
_FOR_FLOATS = ("convert_io", "clip")


def _choice(name: str, choices: str, text: str) -> Any:
    """An option whose default is its first choice."""
    return click.option(name, type=click.Choice(choices.split()), default=choices.split()[0], help=text)


@click.command("quantize")
@options.model_argument
@click.option(
    "--data", multiple=True, metavar="FILE", help="Samples, along the first axis, as INPUT of run. Repeatable."
)
@click.option("--output", "-o", type=Path, help="The model to write.")
@_choice("--precision", "int8 int16 float16 bfloat16", "The type to compute in.")
@click.option("--profile", "profile_file", type=Path, help="Use this profile; --data then only measures the error.")
@click.option("--save-profile", type=Path, help="Write the profile of --data here.")
@click.option("--bins", type=int, default=2048, help="The size of the profile's histograms.")
@_choice("--calibration", "min-max kl", "How an activation's range is chosen.")
@click.option("--calibrate-weights", is_flag=True, help="Use kl for weights too. It needs --granularity tensor.")
@_choice("--schema", "asymmetric symmetric symmetric-unsigned symmetric-power2", "How a range becomes a scale.")
@_choice("--granularity", "channel row tensor", "How much of a weight shares a scale.")
@_choice("--bias", "int32 int16 int8 float", "The type of biases.")
@click.option(
    "--tables",
    type=click.Choice(["ui8fused", "ui8fusedfp16", "ui4fused", "ui4fusedfp16"]),
    help="How the tables of ai.foxfire lookups are stored.  [default: ui8fused for integers, else as floats]",
)
@click.option("--fp16-accumulation", is_flag=True, help="Sum fused lookups in float16.")
@click.option("--convert-io", is_flag=True, help="For floats: change the type of inputs and outputs too.")
@click.option("--clip", is_flag=True, help="For floats: what overflows becomes the largest finite number.")
@click.option("--exclude", multiple=True, metavar="NAME", help="A node or an operator to leave alone. Repeatable.")
@json_option
def command(model: Path, data: Sequence[str], output: Path | None, precision: str, as_json: bool, **given: Any) -> None:
    """Quantize a model, or convert it to 16-bit floats, and report the error of each layer and output."""
    is_integer = precision.startswith("int")
    _check_call(data, output, is_integer, given)
    from foxfire import quantization
    from foxfire.graph.loader import load
    from foxfire.graph.writer import save
    from foxfire_server.cli.targets import check_targets
    from foxfire_server.cli.values import read_inputs

    read = check_targets([output, given["save_profile"]], models=[model], inputs=data, others=[given["profile_file"]])
    specs = load(model, weights=False).inputs
    samples = [read_inputs([file], specs) for file in data]
    shared = {name: given[name] for name in ("tables", "fp16_accumulation", "exclude") if given[name]}
    if is_integer:
        if given["profile_file"]:
            profile = quantization.Profile.load(given["profile_file"])
        else:
            profile = quantization.profile(model, samples, bins=given["bins"], progress=True)
        if given["save_profile"]:
            profile.save(given["save_profile"])
        if output is None:
            return print_json({"profile": str(given["save_profile"])}) if as_json else None
        settings = {name: given[name] for name in _FOR_INTEGERS}
        changed = quantization.quantize(model, profile, precision=precision, **settings, **shared)
    else:
        changed = quantization.convert(model, precision, **{name: given[name] for name in _FOR_FLOATS}, **shared)
    assert output is not None
    found = (
        quantization.measure(model, changed, samples, progress=True) if samples else quantization.Differences((), ())
    )
    result = load(changed)
    save(result, output, keep=[*read, *filter(None, [given["save_profile"]])])
    before, after = (
        sum(v.const_value.nbytes for v in each.graph.initializers.values() if v.const_value)
        for each in (load(model, weights=False), result)
    )
    if as_json:
        return print_json({"output": str(output), "weight_bytes": {"before": before, "after": after}} | asdict(found))
    if samples:
        print_table(
            ["layer", "operator", "error", "largest", "cosine"],
            [[e.name, e.op_type, *_figures(e)] for e in found.layers],
        )
        click.echo()
        print_table(["output", "error", "largest", "cosine"], [[each.name, *_figures(each)] for each in found.outputs])
        click.echo()
    click.echo(f"Wrote {printable(output)}. Its weights take {after:,} bytes, and the original's {before:,}.")


def _figures(each: "Difference") -> list[str]:
    return [f"{each.relative_error:.2%}", f"{each.max_error:.3g}", f"{each.cosine:.5f}"]


def _check_call(data: Sequence[str], output: Path | None, is_integer: bool, given: dict[str, Any]) -> None:
    context = click.get_current_context()
    typed = {
        p.name: p.opts[0]
        for p in context.command.params
        if context.get_parameter_source(str(p.name)) is not ParameterSource.DEFAULT
    }
    for name in _FOR_FLOATS if is_integer else _FOR_INTEGERS + _FOR_PROFILES:
        if name in typed:
            raise click.UsageError(
                f"{typed[name]} is for --precision {'float16 or bfloat16' if is_integer else 'int8 or int16'}"
            )
    if given["profile_file"] and typed.keys() & {"bins", "save_profile"}:
        raise click.UsageError("--bins and --save-profile are for a new profile, so they cannot go with --profile")
    if is_integer and not data and not given["profile_file"]:
        raise click.UsageError("give sample inputs with --data, or a profile of them with --profile")
    if output is None and not given["save_profile"]:
        raise click.UsageError("say where to write the model with --output")
