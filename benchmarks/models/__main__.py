import warnings
from collections.abc import Sequence

import click
import numpy as np

from benchmarks.models import DECODERS, ENCODERS, GROUPS, MODELS, TESTED_GROUPS, Model


def build(model: Model) -> None:
    # PyTorch and the boosting libraries are needed only when a model is missing.
    if model.group == "tabular":
        from benchmarks.models.tabular import RECIPES
    else:
        from benchmarks.models.recipes import RECIPES

    if model.source and not MODELS[model.source].file.exists():
        build(MODELS[model.source])
    model.file.parent.mkdir(parents=True, exist_ok=True)
    draft = model.file.with_name("draft.onnx")
    with warnings.catch_warnings(action="ignore"):  # Tracing warns of every Python branch that it passes.
        cases = RECIPES[model.name](draft)
    for case, feed in cases.items():
        np.savez(draft.with_name(f"{case}.npz"), allow_pickle=False, **feed)
    draft.rename(model.file)  # Last, so that an interrupted build is done again.


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, "decoders", "encoders", *MODELS, *DECODERS, *ENCODERS]))
def main(names: Sequence[str]) -> None:
    """Build the named models and groups that the cache lacks; by default, those that the tests need."""
    for model in (MODELS | DECODERS | ENCODERS).values():
        if {model.name, model.group} & set(names or (*TESTED_GROUPS, "decoders", "encoders")):
            if not model.file.exists():
                build(model)
            click.echo(model.file)


main(prog_name="python -m benchmarks.models")
