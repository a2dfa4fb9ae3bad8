"""`foxfire run`: one inference, or the replay of saved ones."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from foxfire.errors import FoxfireError
from foxfire.tracing import Trace
from foxfire_server.cli import options
from foxfire_server.cli.common import json_option, print_json, print_refusal, print_table, printable

if TYPE_CHECKING:
    from foxfire.host.manager import Network

_SHOWN = 6


@click.command("run")
@click.argument("model")
@options.input_options
@click.option("--output", "-o", "outputs", multiple=True, help="Return this output or intermediate value. Repeatable.")
@click.option("--save", type=Path, metavar="FILE.npz", help="Write the outputs to this file.")
@click.option("--trace", "trace_file", type=Path, metavar="FILE.json", help="Write a trace that Perfetto opens.")
@click.option("--tolerance", type=click.FloatRange(0), help="Against saved outputs, as in compare.")
@options.device_options
@options.threads_option
@options.plan_option
@json_option
def command(
    model: str,
    inputs: Sequence[str],
    shapes: options.Shapes,
    outputs: Sequence[str],
    save: Path | None,
    trace_file: Path | None,
    tolerance: float | None,
    devices: Sequence[str],
    threads: int | None,
    plan: str | None,
    as_json: bool,
) -> None:
    """Run a model once, or replay saved runs.

    INPUT is a .npz, .npy, .pb, .json or .csv file, NAME=FILE, or a test_data_set folder, whose saved outputs are
    compared too. MODEL may be a folder with model.onnx and such folders, as a capture is: then each is replayed.
    """
    from foxfire.graph.loader import load
    from foxfire.host.manager import HostManager
    from foxfire.host.placing.plan import read_plan
    from foxfire.observers.capture import MANIFEST, check_version
    from foxfire_server.checking.divergence import default_tolerance
    from foxfire_server.cli.models import model_file
    from foxfire_server.cli.targets import check_targets
    from foxfire_server.cli.values import to_json

    if save and save.suffix != ".npz":
        raise click.UsageError(f"--save writes .npz, got {str(save)!r}; for JSON use --json")
    file, saved = model_file(model), []
    if Path(model).is_dir():
        check_version(Path(model))
        saved = [] if inputs or shapes else _saved_runs(Path(model))
    if len(saved) > 1 and (save or trace_file):
        raise click.UsageError(f"--save and --trace take one run: name one of the {len(saved)} in the folder as INPUT")
    read = [*inputs, *map(str, saved)]
    check_targets([save, trace_file], models=[file], inputs=read, others=[plan, Path(model, MANIFEST)])
    function = load(file, extra_outputs=outputs)
    failures = 0
    with HostManager(devices, threads=threads) as host:
        network = host.add(function, name=file.stem, plan=read_plan(plan))
        if tolerance is None:
            tolerance = default_tolerance(function, bool(network.report.rounded_nodes))
        for arguments in [[str(folder)] for folder in saved] or [list(inputs)]:
            run = {"run": arguments[0]} if saved else {}
            if saved and not as_json:
                click.echo(f"\n{printable(arguments[0])}")
            try:
                feed = options.gather_inputs(function, arguments, shapes)
                values = _run(network, feed, outputs, save, trace_file)
                errors = _errors_against_saved(network, values, arguments)
            except FoxfireError as error:  # A capture keeps failed runs too.
                print_refusal(error, as_json, **run)
                failures += 1
                continue
            match = all(error <= tolerance for error in errors.values())
            if as_json:
                result = {"outputs": {name: to_json(value) for name, value in values.items()}}
                print_json(run | result | ({"errors": errors, "match": match} if errors else {}))
            else:
                _show(values, errors)
            if not match:
                click.echo(f"error: outputs differ from the saved ones by more than {tolerance:g}", err=True)
                failures += 1
    raise SystemExit(1 if failures else 0)


def _saved_runs(folder: Path) -> list[Path]:
    return sorted(folder.glob("test_data_set_*"), key=lambda path: (len(path.name), path.name))


def _run(
    network: "Network", feed: dict[str, Any], outputs: Sequence[str], save: Path | None, trace_file: Path | None
) -> dict[str, Any]:
    from foxfire_server.cli.values import save_npz

    trace = Trace()
    try:
        values = network.run(feed, outputs, trace=trace if trace_file else None)
    finally:
        if trace_file:
            trace.save(trace_file)
    if save:
        save_npz(save, values)
    return values


def _errors_against_saved(network: "Network", values: dict[str, Any], arguments: Sequence[str]) -> dict[str, float]:
    from foxfire_server.checking.comparison import relative_error
    from foxfire_server.cli.values import read_data_set

    if len(arguments) != 1 or not Path(arguments[0]).is_dir():
        return {}
    expected = read_data_set(Path(arguments[0]), "output", network.outputs)
    return {name: relative_error(value, expected[name]) for name, value in values.items() if name in expected}


def _show(values: dict[str, Any], errors: dict[str, float]) -> None:
    from foxfire.dtypes import describe

    rows = [[name, describe(value), _preview(value)] for name, value in values.items()]
    if errors:
        rows = [[*row, f"{errors[row[0]]:.2g}" if row[0] in errors else ""] for row in rows]
    print_table(["output", "type", "values", *["error"] * bool(errors)], rows)


def _preview(value: Any) -> str:
    from foxfire_server.cli.values import to_json

    if not hasattr(value, "shape"):
        text = json.dumps(to_json(value), ensure_ascii=False)
        return text if len(text) <= 72 else f"{text[:68]} ..."
    shown = [f"{item:.5g}" if isinstance(item, float) else repr(item) for item in value.ravel()[:_SHOWN].tolist()]
    return " ".join(shown) + (" ..." if value.size > _SHOWN else "")
