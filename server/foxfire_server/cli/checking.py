"""Checks the models of a repository as a server would load them, each with its configuration."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from foxfire.errors import FoxfireError, Status
from foxfire.graph.files import model_files
from foxfire.graph.loader import load
from foxfire.report import Report
from foxfire_server.cli.models import file_of
from foxfire_server.repository.recipes import Finding, Recipe


@dataclass(frozen=True)
class CheckedVersion:
    """There is no `version` if the configuration could not be read. `ignored` are its fields without effect."""

    model: str
    version: int | None
    ignored: tuple[str, ...]
    report: Report


def check_versions(findings: Iterable[Finding], check_file: Callable[[Path], Report]) -> Iterator[CheckedVersion]:
    for name, recipes, fault in findings:
        if fault is not None:
            yield CheckedVersion(name, None, (), Report(fault.status, fault.message))
        for recipe in recipes:
            yield CheckedVersion(name, recipe.version, recipe.ignored, _check_version(recipe, check_file))


def _check_version(recipe: Recipe, check_file: Callable[[Path], Report]) -> Report:
    """What `check_file` raises, such as a bad device or an absent server, is no fault of one model."""
    try:
        function, files = load(recipe.source, weights=False), model_files(file_of(recipe))
    except FoxfireError as error:
        return Report(error.status, error.message)
    report = check_file(files[0])
    try:
        if missing := [file for file in files if not file.exists()]:
            raise FoxfireError(Status.INVALID_MODEL, f"cannot read {str(missing[0])!r}: no such file")
        recipe.check(function)
    except FoxfireError as error:
        return replace(report, status=error.status, message=error.message) if report.ok else report
    return report
