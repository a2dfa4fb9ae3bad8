"""Keeps a command from writing over what it reads."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from foxfire import drafts
from foxfire.errors import FoxfireError
from foxfire.graph.files import model_files
from foxfire_server.cli.values import input_files
from foxfire_server.repository.layout import CONFIG_FILE


def check_targets(
    targets: Iterable[Path | None],
    *,
    models: Sequence[Path] = (),
    inputs: Sequence[str] = (),
    others: Iterable[Path | str | None] = (),
) -> list[Path]:
    """Refuse a wrong call before any work is done. `inputs` are INPUT arguments, and None is an option left out.

    Returns the files that the command reads, external data included, for `writer.save` to keep.
    """
    wanted = [target for target in targets if target is not None]
    if not wanted:
        return []
    read = [file for model in models for file in model_files(model)]
    read += [folder / CONFIG_FILE for model in models for folder in model.parents]
    read += [*input_files(inputs), *map(Path, filter(None, others))]
    try:
        drafts.check_targets(wanted, keep=[file for file in read if os.path.exists(file)])
    except FoxfireError as error:
        raise click.UsageError(error.message) from None
    return read
