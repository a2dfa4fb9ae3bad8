"""The interpreter's time over ONNX Runtime's, on the float models of the core group, at one thread."""

from collections.abc import Sequence

import click

from benchmarks import runners
from benchmarks.common import against, hardware, markdown_table
from benchmarks.models import MODELS
from benchmarks.speed import measure

_FLOAT_MODELS = ("resnet18", "resnet50", "distilbert", "minilm", "vit")
_TARGET = 3


@click.command(help=__doc__)
@click.option("--model", "-m", "names", multiple=True, type=click.Choice(MODELS), default=_FLOAT_MODELS)
@click.option("--rounds", "-r", type=click.IntRange(1), help="By default 7, and more for quick cases.")
def main(names: Sequence[str], rounds: int | None) -> None:
    rows = []
    try:
        for model in (MODELS[name] for name in names):
            for result in measure(model, list(model.cases), 1, "interpreter", False, rounds):
                ratio = 1 / result.ratios["onnxruntime"]
                times = [f"{result.milliseconds[name]:.1f}" for name in ("foxfire", "onnxruntime")]
                target = against(ratio, at_most=_TARGET if model.name in _FLOAT_MODELS else None)
                rows.append([result.label, *times, f"{ratio:.2f}", target, f"{result.control:.2f}"])
    except (runners.WrongAnswer, FileNotFoundError) as fault:
        raise click.ClickException(str(fault)) from None
    headings = ["case", "interpreter ms", "ONNX Runtime ms", "ratio", "target", "control"]
    click.echo(f"{hardware()}\n\n{markdown_table(headings, rows)}")


if __name__ == "__main__":
    main()
