"""An option and a variable for each field of a settings class."""

import dataclasses
import os
import threading
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

_Settings = TypeVar("_Settings")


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


def options_of(settings: type) -> Iterator[click.Option]:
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


def pick(settings: Callable[..., _Settings], options: Mapping[str, Any]) -> _Settings:
    return settings(**{field.name: options[field.name] for field in dataclasses.fields(settings)})  # type: ignore[arg-type]
