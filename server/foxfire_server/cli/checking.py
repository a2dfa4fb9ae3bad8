"""Checks the models of a repository as a server would load them, each with its configuration."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from foxfire.errors import FoxfireError, Status
from foxfire.graph.files import model_files
from foxfire.graph.loader import load
from foxfire.report import Report
from foxfire_server.cli.models import file_of
from foxfire_server.repository.config import Kind
from foxfire_server.repository.executors import wiring
from foxfire_server.repository.recipes import Finding, Recipe
from foxfire_server.repository.signature import Signature


@dataclass(frozen=True)
class CheckedVersion:
    """There is no `version` if the configuration could not be read. `ignored` are its fields without effect.

    `note` describes a model that has no nodes to report. A Python step's `signature` may be known only once it runs.
    """

    model: str
    version: int | None
    ignored: tuple[str, ...]
    report: Report
    note: str = ""
    signature: Signature | None = None


def check_versions(findings: Sequence[Finding], check_file: Callable[[Path], Report]) -> Iterator[CheckedVersion]:
    checker = _Checker(findings, check_file)
    for finding in findings:
        yield from checker.versions_of(finding.name)


class _Checker:
    """Each model is checked once, when it is first needed, so that an ensemble's members come before it."""

    def __init__(self, findings: Sequence[Finding], check_file: Callable[[Path], Report]) -> None:
        self._findings, self._check_file = {each.name: each for each in findings}, check_file
        self._checked: dict[str, list[CheckedVersion]] = {}

    def versions_of(self, name: str) -> list[CheckedVersion]:
        if name not in self._checked:
            _, recipes, fault = self._findings[name]
            faults = [] if fault is None else [CheckedVersion(name, None, (), Report(fault.status, fault.message))]
            self._checked[name] = faults + [self._check(recipe) for recipe in recipes]
        return self._checked[name]

    def _check(self, recipe: Recipe) -> CheckedVersion:
        checked = CheckedVersion(recipe.name, recipe.version, recipe.ignored, Report(Status.SUCCESS, ""))
        if recipe.kind is Kind.ONNX:
            report, signature = _check_graph(recipe, self._check_file)
            return replace(checked, report=report, signature=signature)
        try:
            note, signature = _check_python(recipe) if recipe.kind is Kind.PYTHON else self._check_ensemble(recipe)
        except FoxfireError as error:
            return replace(checked, report=Report(error.status, error.message))
        return replace(checked, note=note, signature=signature)

    def _check_ensemble(self, recipe: Recipe) -> tuple[str, Signature]:
        wiring.members_first(recipe.name, [recipe], lambda name: getattr(self._findings.get(name), "recipes", ()))
        signature, steps = recipe.describe(), wiring.read_steps(recipe.config)
        wiring.check_members(signature, steps, [self._member(step).signature for step in steps])
        return f"An ensemble of {', '.join(step.model for step in steps)}.", signature

    def _member(self, step: wiring.EnsembleStep) -> CheckedVersion:
        if step.model not in self._findings:
            raise FoxfireError(Status.INVALID_MODEL, f"{step}: there is no such model")
        versions = self.versions_of(step.model)
        if failed := [each.report for each in versions if not each.report.ok]:
            raise FoxfireError(Status.INVALID_MODEL, f"{step}: {failed[0].message}")
        if not (picked := [each for each in versions if step.version in ("", str(each.version))]):
            raise FoxfireError(Status.INVALID_MODEL, f"{step}: its version_policy does not pick version {step.version}")
        return picked[-1]


def _check_python(recipe: Recipe) -> tuple[str, Signature | None]:
    """Its code is not run, so a configuration that the code completes cannot be checked."""
    functions = [node.name for node in ast.walk(recipe.check_source()) if isinstance(node, ast.FunctionDef)]
    note = "A Python step, which is served with --allow-python-models. Its code was not run."
    return note, None if "auto_complete_config" in functions else recipe.describe()


def _check_graph(recipe: Recipe, check_file: Callable[[Path], Report]) -> tuple[Report, Signature | None]:
    """What `check_file` raises, such as a bad device or an absent server, is no fault of one model."""
    try:
        function, files = load(recipe.source, weights=False), model_files(file_of(recipe))
    except FoxfireError as error:
        return Report(error.status, error.message), None
    report = check_file(files[0])
    try:
        if missing := [file for file in files if not file.exists()]:
            raise FoxfireError(Status.INVALID_MODEL, f"cannot read {str(missing[0])!r}: no such file")
        return report, recipe.check(function)
    except FoxfireError as error:
        return replace(report, status=error.status, message=error.message) if report.ok else report, None
