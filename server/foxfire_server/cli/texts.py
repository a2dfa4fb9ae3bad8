"""What the commands for text models share."""

import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from foxfire_server.cli.common import json_option
from foxfire_server.cli.options import device_options, threads_option

if TYPE_CHECKING:
    from foxfire.text import TextModel

truncate_option = click.option("--truncate", is_flag=True, help="Cut a text that is past the model's limit.")


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes `as_json`, and the arguments of `open_model`."""
    return click.argument("model")(device_options(threads_option(json_option(command))))


def open_model(**arguments: Any) -> "TextModel":
    from foxfire.text import TextModel

    return TextModel(**arguments)


def read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise click.UsageError(f"standard input is not UTF-8: {error}") from None


def lines_of_stdin(what: str) -> list[str]:
    """Those that are not blank."""
    lines = [] if sys.stdin.isatty() else [line for line in re.split("\r\n?|\n", read_stdin()) if line.strip()]
    if not lines:
        raise click.UsageError(f"give {what}, as arguments or as lines on standard input")
    return lines
