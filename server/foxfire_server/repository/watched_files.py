"""Tells when the files that a model reads have changed."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from foxfire.errors import FoxfireError
from foxfire.graph.files import model_files
from foxfire.text.files import watched_paths
from foxfire_server.repository.config import Kind, data_files
from foxfire_server.repository.layout import version_folders
from foxfire_server.repository.recipes import read_recipes

Fingerprint: TypeAlias = frozenset[tuple[Path, tuple[int, ...]]]


class WatchedFiles:
    """All that lies in a model's folder, its text files, and what its files name: weights, labels and warm-up data."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._known: tuple[Fingerprint | None, set[Path]] = None, set()  # The named files, and as of when.

    def fingerprint(self, paths: Sequence[Path]) -> Fingerprint:
        """Changes whenever one of the files does. The model is parsed again only then."""
        as_of, named = self._known
        listed = _listed_files(paths)
        found = _stamps(listed | named)
        if found == as_of:
            return found
        named = _named_files(self._name, paths)
        self._known = found, named  # Stamped before the parsing, so that a change during it shows next time.
        return _stamps(listed | named)


def _listed_files(paths: Iterable[Path]) -> set[Path]:
    files = set()
    for path in paths:
        if path.is_dir():
            # Version folders are named again because rglob does not follow links.
            files |= {file for folder in (path, *version_folders(path)) for file in folder.rglob("*")}
        else:
            files.add(path)
    return {file for file in files if "__pycache__" not in file.parts}


def _named_files(name: str, paths: Sequence[Path]) -> set[Path]:
    """As far as they can be told. A file that is too broken to name others is itself among them."""
    files: set[Path] = set()
    with suppress(FoxfireError):
        for recipe in read_recipes(name, paths):
            if recipe.folder is not None:
                files.update(data_files(recipe.config, recipe.folder))
            if isinstance(recipe.source, Path) and recipe.kind is Kind.ONNX:
                files |= {recipe.source, *watched_paths(recipe.source)}
                with suppress(Exception):  # The load reports it; here it would end the watch.
                    files.update(model_files(recipe.source))
    return files


def _stamps(files: Iterable[Path]) -> Fingerprint:
    """Through links. The change time shows a copy that keeps size and date, and permissions that were mended."""
    stamps = set()
    for file in files:
        with suppress(OSError):  # One that is absent shows when it comes.
            if file.is_file():
                info = file.stat()
                stamps.add((file, (info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)))
    return frozenset(stamps)
