"""`foxfire quantize`: a smaller model, and what it costs in accuracy."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from foxfire.errors import FoxfireError, Status
from foxfire_server.cli import options
from foxfire_server.cli.common import json_option, print_json, print_table, printable

if TYPE_CHECKING:
    import onnx

    from foxfire.graph.function import Function
    from foxfire.quantization import Choice, Difference, Differences, Profile
    from foxfire.quantization.sampling.samples import Feed

_FOR_STATIC = ("schema", "calibration", "calibrate_weights", "granularity", "bias")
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
@_choice("--mode", "auto static dynamic weight-only", "Round activations in fixed ranges, in each run's own, or never.")
@_choice("--precision", "int8 int4 int16 float16 bfloat16", "The type of the weights.")
@click.option(
    "--max-error",
    type=float,
    metavar="SHARE",
    help="Write nothing that is further off on any sample.  [default: 0.2 for auto, else only a warning]",
)
@click.option(
    "--block-size", type=int, help="For weight-only: weights to a scale.  [default: 32 for int4, else a channel]"
)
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
def command(model: Path, data: Sequence[str], output: Path | None, as_json: bool, **given: Any) -> None:
    """Quantize a model, or convert it to 16-bit floats, and report the error of each layer and output.

    Unless a mode is named, the fastest 8-bit one that is accurate enough on the samples is chosen.
    """
    from foxfire import quantization
    from foxfire.graph.loader import load
    from foxfire.graph.writer import save
    from foxfire.quantization.choosing import MAX_ERROR, check_max_error
    from foxfire_server.cli.targets import check_targets
    from foxfire_server.cli.values import read_inputs

    mode = _checked_mode(data, output, given)
    limit = MAX_ERROR if given["max_error"] is None else given["max_error"]
    check_max_error(limit)
    read = check_targets([output, given["save_profile"]], models=[model], inputs=data, others=[given["profile_file"]])
    original = load(model, weights=False)
    samples = [read_inputs([file], original.inputs) for file in data]
    profile = _profile(model, samples, mode, given)
    if output is None:
        return print_json({"profile": str(given["save_profile"])}) if as_json else None
    changed, choice = _rewrite(model, samples, profile, mode, limit, given)
    found = (
        quantization.measure(model, changed, samples, progress=True) if samples else quantization.Differences((), ())
    )
    if choice is None:
        _judge_what_was_asked_for(found, limit, is_binding=given["max_error"] is not None)
    result = load(changed)
    save(result, output, keep=[*read, *filter(None, [given["save_profile"]])])
    before, after = _weight_bytes(original), _weight_bytes(result)
    if after >= before:
        _warn("the weights are no smaller: only float32 ones of the main graph are changed")
    if as_json:
        sizes = {"before": before, "after": after}
        made = {"mode": choice.chosen.mode if choice else mode, "precision": given["precision"]}
        trials = [asdict(each) | {"chosen": each is choice.chosen} for each in choice.trials] if choice else []
        return print_json({"output": str(output), "weight_bytes": sizes, **made, "trials": trials} | asdict(found))
    if samples:
        _print_differences(found)
    if choice:
        _print_choice(choice, limit)
    else:
        click.echo(f"Made {given['precision']}{'' if mode == 'floats' else f', {mode}'}, as asked.")
    click.echo(f"Wrote {printable(output)}. Its weights take {after:,} bytes, and the original's {before:,}.")


def _checked_mode(data: Sequence[str], output: Path | None, given: dict[str, Any]) -> str:
    """The mode that the options name or imply, which for 16-bit floats is "floats"."""
    from foxfire.quantization.integers import implied_mode

    context = click.get_current_context()
    typed = {
        p.name: p.opts[0]
        for p in context.command.params
        if context.get_parameter_source(str(p.name)) is not ParameterSource.DEFAULT
    }

    def refuse(names: Sequence[str], use: str) -> None:
        for name in names:
            if name in typed:
                raise click.UsageError(f"{typed[name]} is for {use}")

    mode: str = given["mode"]
    if not given["precision"].startswith("int"):
        refuse(("mode", "block_size", *_FOR_STATIC, *_FOR_PROFILES), "an integer --precision")
        mode = "floats"
    else:
        refuse(_FOR_FLOATS, "--precision float16 or bfloat16")
        if mode == "auto":
            mode = implied_mode(given["precision"], given["block_size"], not typed.keys().isdisjoint(_FOR_STATIC))
        if mode != "weight-only":
            refuse(["block_size"], "--mode weight-only")
        if mode not in ("auto", "static"):
            refuse(_FOR_STATIC + _FOR_PROFILES, "--mode static")
        elif not data and not given["profile_file"]:
            message = "give sample inputs with --data, or a profile of them with --profile"
            raise click.UsageError(f"{message}; --mode weight-only and --mode dynamic need neither")
    if given["profile_file"] and typed.keys() & {"bins", "save_profile"}:
        raise click.UsageError("--bins and --save-profile are for a new profile, so they cannot go with --profile")
    if "max_error" in typed and not data:
        raise click.UsageError("--max-error needs --data to measure the error on")
    if output is None and not given["save_profile"]:
        raise click.UsageError("say where to write the model with --output")
    return mode


def _profile(model: Path, samples: "Sequence[Feed]", mode: str, given: dict[str, Any]) -> "Profile | None":
    from foxfire import quantization

    if given["profile_file"]:
        return quantization.Profile.load(given["profile_file"])
    if mode not in ("auto", "static"):
        return None
    profile = quantization.profile(model, samples, bins=given["bins"], progress=True)
    if given["save_profile"]:
        profile.save(given["save_profile"])
    return profile


def _rewrite(
    model: Path, samples: "Sequence[Feed]", profile: "Profile | None", mode: str, limit: float, given: dict[str, Any]
) -> "tuple[onnx.ModelProto, Choice | None]":
    """The new model and, unless its mode was named, how that was chosen."""
    from foxfire import quantization

    shared = {name: given[name] for name in ("tables", "fp16_accumulation", "exclude") if given[name]}
    if mode == "auto":
        choice = quantization.choose(model, samples or None, profile=profile, max_error=limit, progress=True, **shared)
        return choice.model, choice
    if mode == "floats":
        settings = {name: given[name] for name in ("precision", *_FOR_FLOATS)}
        return quantization.convert(model, **settings, **shared), None
    settings = {name: given[name] for name in ("precision", "block_size", *_FOR_STATIC)}
    return quantization.quantize(model, profile, mode=mode, **settings, **shared), None


def _judge_what_was_asked_for(found: "Differences", limit: float, is_binding: bool) -> None:
    if not found.outputs:
        return _warn("the error was not measured; give --data to see it")
    worst = max(found.outputs, key=lambda each: each.worst_error or 0)
    if (worst.worst_error or 0) > limit:
        message = f"output {worst.name!r} has an error of {worst.worst_error:.1%} at worst, over {limit * 100:.3g}%"
        if is_binding:
            raise FoxfireError(Status.INVALID_VALUE, f"{message}, so nothing was written")
        _warn(message)


def _warn(message: str) -> None:
    click.echo(f"warning: {printable(message)}", err=True)


def _weight_bytes(function: "Function") -> int:
    from foxfire.graph.function import all_graphs

    graphs = list(all_graphs(function.graph))
    tensors = [value.const_value for graph in graphs for value in graph.initializers.values()]
    tensors += [node.attributes.get_tensor("value") for g in graphs for node in g if node.op_type == "Constant"]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None and not tensor.dtype.is_string())


def _print_differences(found: "Differences") -> None:
    def figures(each: "Difference") -> list[str]:
        return [f"{each.relative_error:.2%}", f"{each.max_error:.3g}", f"{each.cosine:.5f}"]

    headings = ["error", "largest", "cosine"]
    print_table(["layer", "operator", *headings], [[e.name, e.op_type, *figures(e)] for e in found.layers])
    click.echo()
    print_table(["output", *headings, "worst"], [[e.name, *figures(e), f"{e.worst_error:.2%}"] for e in found.outputs])
    click.echo()


def _print_choice(choice: "Choice", limit: float) -> None:
    for trial in choice.trials:
        click.echo(printable(trial))
    if choice.chosen.error is None:
        why = "judged by the profile alone; give --data too, and the error is measured"
    elif choice.chosen.has_margin:
        why = f"the fastest mode that is safely within an error of {limit * 100:.3g}%"
    else:
        why = f"the most accurate of the modes that are within an error of {limit * 100:.3g}%"
    click.echo(f"Chose int8, {choice.chosen.title}: {why}.")
