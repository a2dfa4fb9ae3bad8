"""The `foxfire` command. Exit status 0 is success, 1 a refusal or mismatch, and 2 a wrong call.

Each subcommand is the `command` of the module with its name. These modules import the runtime inside
their functions, so that `--help` answers at once.
"""

import importlib
import sys
from typing import Any

import click

from foxfire.errors import FoxfireError, Status
from foxfire_server.cli.common import print_refusal, printable, wants_json
from foxfire_server.cli.progress import showing_progress

__all__ = ["main"]

_COMMANDS = ("demo", "serve", "compile", "check", "run", "bench", "compare", "quantize", "embed", "rerank", "chat")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            hint = f"see '{(error.ctx or ctx).command_path} --help'"
            click.echo(f"error: {printable(error.format_message().rstrip('.'))}; {hint}", err=True)
            ctx.exit(2)
        except FoxfireError as error:
            refusal = error
        except BrokenPipeError:
            raise  # Click ends quietly when the reader of a pipe has gone.
        except OSError as error:
            cause = error.strerror or str(error)
            refusal = FoxfireError(
                Status.NO_SYSTEM_RESOURCES, f"{error.filename}: {cause}" if error.filename else cause
            )
        print_refusal(refusal, wants_json(ctx))
        ctx.exit(1)


@click.group("foxfire", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="foxfire", message="foxfire %(version)s")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Check, run and serve ONNX models on CPUs."""
    if sys.stderr.isatty() and ctx.invoked_subcommand not in ("serve", "compile"):  # These two have their own ways.
        ctx.with_resource(showing_progress())
