"""Options and output that the subcommands share."""

import json
from collections.abc import Iterable, Sequence

import click

from foxfire.errors import FoxfireError

_JSON = "foxfire.json"


def _remember_json(ctx: click.Context, _: click.Parameter, value: bool) -> bool:
    ctx.meta[_JSON] = value
    return value


def wants_json(ctx: click.Context) -> bool:
    """Whether the subcommand was given `--json`, so that its refusal is printed as JSON too."""
    return bool(ctx.meta.get(_JSON))


json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    is_eager=True,
    callback=_remember_json,
    help="Print the result as one line of JSON.",
)


def print_json(result: object) -> None:
    """JSON has no NaN or infinity, so they become the strings "NaN", "Infinity" and "-Infinity"."""
    click.echo(json.dumps(json.loads(json.dumps(result), parse_constant=str)))


def print_refusal(error: FoxfireError, as_json: bool = False, **members: str) -> None:
    if as_json:
        print_json(members | {"status": error.status.name, "message": error.message})
    click.echo(f"error: {printable(error.message)} ({error.status.name})", err=True)


def printable(text: object) -> str:
    """Text from a model or a user, on one line and unable to drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Each row stays on one line however long it is, so that grep can find it."""
    lines = [list(headings), *([printable(cell) for cell in row] for row in rows)]
    # One very long name should not push every other row off the screen.
    widths = [min(max(map(len, column)), 72) for column in zip(*lines, strict=True)]
    heading, *body = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    click.secho(heading, bold=True)
    for line in body:
        click.echo(line)
