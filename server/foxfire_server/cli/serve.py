"""`foxfire serve`. Its options are the fields of the settings classes."""

import dataclasses
import logging
import queue
import signal
import threading
import typing
from typing import Any

import click
from click.core import ParameterSource

from foxfire.limits import LIMITS, Limits
from foxfire.observers.settings import ObserverSettings
from foxfire_server.cli import triton_flags
from foxfire_server.cli.common import json_option, print_json, printable
from foxfire_server.cli.fields import options_of, pick
from foxfire_server.door import logs
from foxfire_server.door.tuning import tune_python
from foxfire_server.onnxifi.settings import OnnxifiSettings
from foxfire_server.settings import ServerSettings

if typing.TYPE_CHECKING:
    from foxfire_server.server import Server
    from foxfire_server.workers.supervisor import Supervisor

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@click.command(
    "serve",
    params=[
        *(each for group in (ServerSettings, OnnxifiSettings, ObserverSettings, Limits) for each in options_of(group)),
        *triton_flags.options(),
    ],
)
@click.argument("paths", nargs=-1, metavar="[PATH]...", envvar="FOXFIRE_PATHS")
@json_option
@click.pass_context
def command(ctx: click.Context, paths: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Serve models over gRPC and REST.

    PATH is a .onnx file, a folder of them, a Triton-style repository, or hf://OWNER/REPO[/FILE];
    NAME=PATH serves one model as NAME. Triton's flags are taken too.
    Each option is also a variable: --grpc-port is FOXFIRE_GRPC_PORT, and PATH is FOXFIRE_PATHS.
    """
    triton = triton_flags.translate(options, lambda name: ctx.get_parameter_source(name) is not ParameterSource.DEFAULT)
    if triton.paths and ctx.get_parameter_source("paths") is not ParameterSource.COMMANDLINE:
        paths = ()
    paths, options = (*paths, *triton.paths), options | triton.settings
    settings = pick(ServerSettings, options)
    for field in dataclasses.fields(Limits):
        setattr(LIMITS, field.name, options[field.name])
    logs.configure(settings.log_level, settings.log_format, settings.log_file)
    logs.VERBOSITY.change(**triton.verbosity)
    if triton.ignored:
        logs.log("options ignored", logging.WARNING, options=" ".join(triton.ignored))
    server_class = _server_class(settings.workers)
    tune_python()
    server = server_class(paths, settings, pick(OnnxifiSettings, options), pick(ObserverSettings, options))
    if triton.starts_untraced:
        server.change_trace_settings({"trace_level": ["OFF"]})
    ending: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()  # Its put is safe in a signal handler.
    for each in _SIGNALS:
        signal.signal(each, lambda *_: ending.put(None))

    def load_and_watch() -> None:
        try:
            server.load()
            _announce(server, as_json)
            server.watch()
        except Exception as error:
            ending.put(error)

    threading.Thread(target=load_and_watch, name="foxfire-loader", daemon=True).start()
    fault = ending.get()
    for each in _SIGNALS:  # A second signal does not wait.
        signal.signal(each, signal.SIG_DFL)
    server.stop(drain=fault is None)
    if fault is not None:
        raise fault


def _server_class(workers: int) -> "type[Server | Supervisor]":
    """Only the one that is needed is imported."""
    if workers > 1:
        from foxfire_server.workers.supervisor import Supervisor

        return Supervisor
    from foxfire_server.server import Server

    return Server


def _announce(server: "Server | Supervisor", as_json: bool) -> None:
    names, obstacle = server.served_names(), server.obstacle
    if as_json:
        print_json(
            {"grpc": server.grpc_address, "http": server.http_address, "models": names, "ready": obstacle is None}
        )
    else:
        models = printable(", ".join(names)) or "none"
        line = f"gRPC on {server.grpc_address}, REST on {server.http_address}. Models: {models}."
        click.echo(f"Ready: {line}" if obstacle is None else f"Not Ready: {line} Cause: {printable(obstacle)}.")
