"""`foxfire serve`. Its options are the fields of the settings classes."""

import dataclasses
import gc
import logging
import os
import queue
import signal
import threading
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from foxfire.limits import LIMITS, Limits
from foxfire.observers.settings import ObserverSettings
from foxfire_server.cli import triton_flags
from foxfire_server.cli.common import json_option, print_json, printable
from foxfire_server.door import logs
from foxfire_server.onnxifi.settings import OnnxifiSettings
from foxfire_server.settings import ServerSettings

if typing.TYPE_CHECKING:
    from foxfire_server.server import Server

_Settings = TypeVar("_Settings")
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class _Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        return number if number <= threading.TIMEOUT_MAX else self.fail(f"{value} is out of range", param, ctx)


class _GuardOption(click.Option):
    """Click takes a blank variable for an unset one, which would leave the server open without a word."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        text = os.environ.get(str(self.envvar))
        if text is not None and not text.strip():
            raise click.UsageError(f"{self.envvar} is empty; give it a value, or unset it to do without", ctx)
        return text


def _click_type(kind: Any, bounds: Mapping[str, Any]) -> Any:
    if typing.get_origin(kind) is typing.Literal:
        return click.Choice(typing.get_args(kind), case_sensitive=False)
    if typing.get_origin(kind) in (types.UnionType, typing.Union, tuple):
        return _click_type(typing.get_args(kind)[0], bounds)
    if kind in (int, float):
        return (click.IntRange if kind is int else _Number)(bounds.get("min", 0), bounds.get("max"))
    return click.Path(path_type=Path) if kind is Path else kind


def _options(settings: type) -> Iterator[click.Option]:
    kinds = typing.get_type_hints(settings)
    for field in dataclasses.fields(settings):
        kind = kinds[field.name]
        option_class = _GuardOption if field.metadata.get("guards") else click.Option
        yield option_class(
            [f"--{field.name.replace('_', '-')}"],
            type=_click_type(kind, field.metadata),
            default=field.default,
            is_flag=field.default is False or None,  # One that is on by default takes a value: --NAME=false.
            multiple=typing.get_origin(kind) is tuple,
            # Kubernetes sets FOXFIRE_METRICS_PORT to a URL wherever a service is called foxfire-metrics.
            envvar=f"FOXFIRE_{field.name.upper()}" if field.metadata.get("variable", True) else None,
            help=field.metadata.get("help", "A limit of the runtime; see docs/limits.md."),
        )


def _pick(settings: Callable[..., _Settings], options: Mapping[str, Any]) -> _Settings:
    return settings(**{field.name: options[field.name] for field in dataclasses.fields(settings)})  # type: ignore[arg-type]


@click.command(
    "serve",
    params=[
        *(each for group in (ServerSettings, OnnxifiSettings, ObserverSettings, Limits) for each in _options(group)),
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
    settings = _pick(ServerSettings, options)
    for field in dataclasses.fields(Limits):
        setattr(LIMITS, field.name, options[field.name])
    logs.configure(settings.log_level, settings.log_format, settings.log_file)
    logs.VERBOSITY.change(**triton.verbosity)
    if triton.ignored:
        logs.log("options ignored", logging.WARNING, options=" ".join(triton.ignored))
    from foxfire_server.server import Server

    gc.freeze()  # A full collection would otherwise walk every imported object, and stall all requests meanwhile.
    server = Server(paths, settings, _pick(OnnxifiSettings, options), _pick(ObserverSettings, options))
    if triton.starts_untraced:
        server.trace_settings.exchange("", {"trace_level": ["OFF"]})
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


def _announce(server: "Server", as_json: bool) -> None:
    names = list(dict.fromkeys(model.name for model in server.repository.serving()))
    obstacle = server.obstacle
    if as_json:
        print_json(
            {"grpc": server.grpc_address, "http": server.http_address, "models": names, "ready": obstacle is None}
        )
    else:
        models = printable(", ".join(names)) or "none"
        line = f"gRPC on {server.grpc_address}, REST on {server.http_address}. Models: {models}."
        click.echo(f"Ready: {line}" if obstacle is None else f"Not Ready: {line} Cause: {printable(obstacle)}.")
