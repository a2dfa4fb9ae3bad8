"""`foxfire compile`. Its options are those of `serve` that decide what is compiled."""

import dataclasses
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from foxfire.limits import LIMITS, Limits
from foxfire_server.cli.common import json_option, print_json, print_refusal, print_table, printable
from foxfire_server.cli.fields import options_of
from foxfire_server.cli.progress import showing_progress
from foxfire_server.door.logs import Formatter
from foxfire_server.settings import ServerSettings

if TYPE_CHECKING:
    from foxfire_server.repository.precompiling import Outcome

_SETTINGS = ("workers", "threads", "device", "precision", "load_model", "pooling", "normalize")


@click.command(
    "compile", params=[*(each for each in options_of(ServerSettings) if each.name in _SETTINGS), *options_of(Limits)]
)
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", envvar="FOXFIRE_PATHS")
@json_option
@click.pass_context
def command(ctx: click.Context, paths: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Fill the cache, so that a server starts without compiling.

    PATH is what `serve` takes. Give both commands the same options, or the same FOXFIRE_* variables, on the same kind
    of processor. The cache is in FOXFIRE_CACHE_DIR.
    """
    for field in dataclasses.fields(Limits):
        setattr(LIMITS, field.name, options.pop(field.name))
    from foxfire.cache import folder
    from foxfire_server.repository.precompiling import precompile
    from foxfire_server.workers.plan import share_of

    settings = ServerSettings(**options)
    with showing_progress(), _showing_warnings():
        outcomes = precompile(paths, share_of(settings, 0) if settings.workers > 1 else settings)
    results = [_result(each) for each in outcomes]
    if as_json:
        for result in results:
            print_json(result)
    else:
        print_table(["model", "versions", "cache", "MiB"], map(_row, results))
        click.echo(f"The cache is in {printable(folder.root())}")
    faults = [each.fault for each in outcomes if each.fault is not None]
    for fault in faults:
        print_refusal(fault)
    ctx.exit(1 if faults else 0)


@contextmanager
def _showing_warnings() -> Iterator[None]:
    """As a server would log them. The faults of models are told at the end."""
    logger, handler = logging.getLogger("foxfire"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(Formatter(as_json=False))
    handler.addFilter(lambda record: record.levelno == logging.WARNING or bool(record.exc_info))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _result(outcome: "Outcome") -> dict[str, Any]:
    result = {"model": outcome.name, "versions": list(outcome.versions)}
    if (fault := outcome.fault) is not None:
        return result | {"cache": "failed", "bytes": 0, "status": fault.status.name, "message": fault.message}
    states = {entry.state for entry in outcome.entries}
    state = "stored" if "stored" in states else "found" if states else "no graph"
    return result | {"cache": state, "bytes": sum(entry.file_bytes for entry in outcome.entries)}


def _row(result: dict[str, Any]) -> list[str]:
    size = f"{result['bytes'] / 2**20:.2f}" if result["bytes"] else ""
    return [result["model"], " ".join(map(str, result["versions"])), result["cache"], size]
