"""Finds the models that a path names, by the server's own rules."""

from collections.abc import Sequence
from pathlib import Path

from foxfire.errors import FoxfireError, Status
from foxfire_server.repository import hub, layout
from foxfire_server.repository.config import Kind
from foxfire_server.repository.recipes import Finding, Recipe, survey

_NAMES_SHOWN = 20


def find_models(roots: Sequence[layout.Root]) -> list[Finding]:
    """Each root must hold a model."""
    for root in roots:
        if not root.path.exists():
            raise FoxfireError(Status.INVALID_MODEL, f"cannot read {str(root.path)!r}: no such file or folder")
        if not layout.discover([root]):
            message = f"found no model in {str(root.path)!r}: expected NAME.onnx or NAME/VERSION/model.onnx"
            raise FoxfireError(Status.INVALID_MODEL, message)
    return list(survey(roots))


def model_file(path: str) -> Path:
    """The file that a server would answer from, given a path that names one model."""
    root = hub.root_of(path)
    if not root.path.is_dir():
        return root.path
    findings = find_models([root])
    # A test case, or an export with its variants.
    usual = [each for each in findings if each.recipes and file_of(each.recipes[-1]) == root.path / layout.MODEL_FILE]
    if len(usual or findings) > 1:
        names = ", ".join(each.name for each in findings[:_NAMES_SHOWN])
        message = f"{path!r} holds several models, so name the file or folder of one: {names}"
        raise FoxfireError(Status.INVALID_NAME, message)
    ((name, recipes, fault),) = usual or findings
    if fault is not None:
        raise fault.within(f"model {name!r}")
    if recipes[-1].kind is not Kind.ONNX:
        message = f"model {name!r} is an ensemble or a Python step, which only a server runs; name an ONNX model"
        raise FoxfireError(Status.UNSUPPORTED_PROPERTY, message)
    return file_of(recipes[-1])


def graph_files(findings: Sequence[Finding]) -> list[Path]:
    return [file_of(each) for found in findings for each in found.recipes if each.kind is Kind.ONNX]


def file_of(recipe: Recipe) -> Path:
    assert isinstance(recipe.source, Path)  # Only a client uploads bytes.
    return recipe.source
