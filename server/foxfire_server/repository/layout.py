"""Where models lie on disk: single files, folders of files, and Triton's layout."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from foxfire.errors import FoxfireError, Status
from foxfire.text.files import TOKENIZER, TextFiles

CONFIG_FILE = "config.pbtxt"
MODEL_FILE = "model.onnx"
PYTHON_FILE = "model.py"
EXPORT_FOLDER = "onnx"  # Where a text model's folder may have its model file.
GENERIC_NAMES = ("model", EXPORT_FOLDER)  # What a text model's own folder would call it.
WARM_UP_FOLDER = "warmup"
INITIAL_STATE_FOLDER = "initial_state"
VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Root:
    """A path given to `foxfire serve`. `name` is given to the one model that it holds.

    One from the Hub has its `repo`, and perhaps a folder with the files of the `original` that it was converted from.
    """

    path: Path
    name: str | None = None
    repo: str | None = None
    original: Path | None = None


def split_name(text: str) -> tuple[str | None, str]:
    """NAME=PATH in two. A text that leads somewhere as it stands is all path."""
    name, equals, path = text.partition("=")
    if not (equals and name and path) or "/" in name or os.path.lexists(text.partition("/")[0]):
        return None, text
    check_name("model name", name)
    return name, path


def check_name(kind: str, name: str) -> None:
    """Refuse a name that could not be one component of a path."""
    if not 0 < len(name) <= 255 or name in (".", "..") or "/" in name or "\\" in name or not name.isprintable():
        raise FoxfireError(Status.INVALID_NAME, f"{kind} {name!r} must be a plain name, without path parts")


def discover(roots: Iterable[Root]) -> dict[str, list[Path]]:
    """The files or folders that claim each model name. Raises OSError if a folder cannot be listed."""
    found: dict[str, list[Path]] = {}
    for root in roots:
        if root.path.is_file() or _has_versions(root.path) or (root.name and (root.path / MODEL_FILE).is_file()):
            paths = [root.path]
        elif root.path.exists():
            paths = [path for path in sorted(root.path.iterdir()) if _is_model(path)]
        else:
            paths = []
        for path in paths:
            claims = found.setdefault(root.name or _name(path), [])
            if path not in claims:
                claims.append(path)
    return tell_apart(found)


def tell_apart(found: Mapping[str, list[Path]]) -> dict[str, list[Path]]:
    """Text models that would all be called `model` are named after their folders."""
    apart: dict[str, list[Path]] = {}
    for name, paths in found.items():
        for path in paths:
            is_ambiguous = name in GENERIC_NAMES and len(paths) > 1
            files = TextFiles.beside(path / MODEL_FILE if path.is_dir() else path) if is_ambiguous else None
            apart.setdefault(files.home.name if files else name, []).append(path)
    return apart


def _name(path: Path) -> str:
    return os.path.basename(os.path.abspath(path)) if path.is_dir() else path.stem  # A root may be "." or "..".


def _has_versions(folder: Path) -> bool:
    """Whether a root is itself one model's folder, and not a repository."""
    return (folder / CONFIG_FILE).is_file() or holds(folder, MODEL_FILE) or holds(folder, PYTHON_FILE)


def holds(folder: Path, filename: str) -> bool:
    """Whether a version folder has this file."""
    return any((each / filename).exists() for each in version_folders(folder))


def _is_model(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    if not path.is_dir():
        return path.suffix.lower() == ".onnx"
    try:
        if (path / TOKENIZER).exists() and (path / EXPORT_FOLDER / MODEL_FILE).exists():
            return True
        return (path / CONFIG_FILE).exists() or (path / MODEL_FILE).exists() or bool(version_folders(path))
    except PermissionError:  # Its load will name the cause, which is better than a model that is silently absent.
        return path.name != "lost+found"


def version_folders(folder: Path) -> list[Path]:
    return [each for each in folder.glob("*") if VERSION.fullmatch(each.name) and each.is_dir()]


def version_files(path: Path, filename: str) -> Mapping[int, Path]:
    """The model file of each version. A model without version folders is version 1."""
    if not path.is_dir():
        return {1: path}
    files = {int(each.name): each / filename for each in version_folders(path)}
    if not files and not (path / filename).exists():
        if (path / EXPORT_FOLDER / filename).exists():
            return {1: path / EXPORT_FOLDER / filename}
        raise FoxfireError(Status.INVALID_MODEL, f"found no version folder, such as 1/{filename}")
    files = files or {1: path / filename}
    return {version: file / MODEL_FILE if file.is_dir() else file for version, file in files.items()}
