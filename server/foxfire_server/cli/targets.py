"""Keeps a command from writing over what it reads."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from foxfire import drafts
from foxfire.errors import FoxfireError
from foxfire.graph.files import model_files
from foxfire_server.cli.values import input_files


def check_targets(
    targets: Iterable[Path | None],
    *,
    models: Iterable[Path] = (),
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
    read += [*input_files(inputs), *map(Path, filter(None, others))]
    try:
        drafts.check_targets(wanted, keep=filter(Path.exists, read))
    except FoxfireError as error:
        raise click.UsageError(error.message) from None
    return read
