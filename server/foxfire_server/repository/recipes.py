"""What the files of a repository ask to have served, found without loading any model."""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from foxfire.cache.sources import ModelSource, as_source
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire.graph.outline import Outline, outline
from foxfire.host.binder import Binder
from foxfire.host.carried import carry
from foxfire.state import Carried
from foxfire_proto.open_inference import messages
from foxfire_server.repository import completion, layout, sequencing
from foxfire_server.repository import config as configs
from foxfire_server.repository.config import Config, Kind
from foxfire_server.repository.signature import Signature
from foxfire_server.repository.warm_up import warm_up_inputs

_MAX_IGNORED = 100
_MAX_IGNORED_LENGTH = 200


@dataclass(frozen=True)
class Recipe:
    """One version of a model. `folder` holds the files that `config` names, and `ignored` are its idle fields."""

    name: str
    version: int
    source: Path | bytes
    config: Config
    folder: Path | None
    ignored: tuple[str, ...]
    kind: Kind = Kind.ONNX

    def check(self, given: "Function | ModelSource") -> Signature:
        """Raises if the configuration, its labels or its warm-up do not fit the model, which needs no weights."""
        model = as_source(given)
        try:
            function = model.fact(outline)
            signature = completion.describe(model, self.config, self.folder)
            controls = sequencing.Controls(self.config, function)
            binder = Binder(function.inputs, function.outputs, function.defaults)
            if pairs := self.carried_pairs(function):
                binder = model.fact(_binder_of_callers, pairs)
            for sample in self.config.model_warmup:
                try:
                    binder.bind_inputs(warm_up_inputs(sample, signature, self.folder) | controls.for_warm_up())
                except FoxfireError as error:
                    raise error.within(f"model_warmup {sample.name!r}") from None
        except OSError as error:
            raise unreadable(error) from None
        return signature

    def carried_pairs(self, function: Outline) -> list[Carried]:
        return sequencing.carried_pairs(self.config, function, self.folder)

    def check_source(self) -> ast.Module:
        """Raises unless a Python step's file can be read as Python. Nothing in it is run."""
        assert isinstance(self.source, Path)
        try:
            return ast.parse(self.source.read_bytes(), self.source.name)
        except OSError as error:
            raise unreadable(error) from None
        except (SyntaxError, ValueError, RecursionError) as error:
            raise FoxfireError(Status.INVALID_MODEL, f"{self.source.name} is not valid Python: {error}") from None

    def describe(self) -> Signature:
        """For a model without a graph."""
        try:
            sequencing.Controls(self.config)
            return completion.describe_without_graph(self.config, self.folder)
        except OSError as error:
            raise unreadable(error) from None


def _binder_of_callers(function: Function, pairs: Sequence[Carried]) -> Binder:
    return carry(function, pairs).binder


def pack_ensemble(recipe: Recipe) -> tuple[Any, ...]:
    """For another process, since a configuration cannot be pickled. An ensemble reads no source."""
    return recipe.name, recipe.version, recipe.config.SerializeToString(deterministic=True), recipe.folder


def unpack_ensemble(name: str, version: int, config: bytes, folder: Path | None) -> Recipe:
    return Recipe(name, version, b"", messages.ModelConfig.FromString(config), folder, (), Kind.ENSEMBLE)


class Finding(NamedTuple):
    """A model has either the recipes of the versions that its policy picks, or a fault."""

    name: str
    recipes: Sequence[Recipe]
    fault: FoxfireError | None


def survey(roots: Iterable[layout.Root]) -> Iterator[Finding]:
    """Every model that a server would find. Raises if a root cannot be listed."""
    try:
        found = layout.discover(roots)
    except OSError as error:
        raise unreadable(error) from None
    for name, paths in found.items():
        try:
            yield Finding(name, read_recipes(name, paths), None)
        except FoxfireError as error:
            yield Finding(name, (), error)


def read_recipes(
    name: str, paths: Sequence[Path], override: str | None = None, uploads: Mapping[int, bytes] | None = None
) -> list[Recipe]:
    """`paths` claim the name. `override` is JSON that replaces config.pbtxt, and `uploads` replace the versions."""
    if not uploads and not paths:
        raise FoxfireError(Status.INVALID_GRAPH, "it has no files in the repository")
    if not uploads and len(paths) > 1:
        raise FoxfireError(Status.INVALID_NAME, f"both {paths[0]} and {paths[1]} have this name; rename one")
    try:
        folder = paths[0] if not uploads and paths[0].is_dir() else None
        config, fields = (messages.ModelConfig(), []) if folder is None else configs.read(folder)
        if override is not None:
            config, fields = configs.from_json(override, config)
        kind = configs.stated_kind(config) or _kind_on_disk(config, folder)
        fields = configs.unused_fields(config, kind) + fields
        if config.name not in ("", name):
            fields.append("name")
        ignored = tuple(dict.fromkeys(each[:_MAX_IGNORED_LENGTH] for each in fields))[:_MAX_IGNORED]
        with _naming(ignored):
            configs.check(config, kind)
            if uploads and kind is Kind.PYTHON:
                raise FoxfireError(Status.PERMISSION_DENIED, "a Python step is never taken from an upload")
            sources: Mapping[int, Path | bytes] = uploads or _version_files(paths[0], config, kind)
            versions = configs.select_versions(config, sources)
    except OSError as error:
        raise unreadable(error) from None
    return [Recipe(name, version, sources[version], config, folder, ignored, kind) for version in versions]


def _kind_on_disk(config: Config, folder: Path | None) -> Kind:
    if folder is None:
        return Kind.ONNX
    if config.default_model_filename:
        return Kind.PYTHON if config.default_model_filename.endswith(".py") else Kind.ONNX
    has_graph = layout.holds(folder, layout.MODEL_FILE) or (folder / layout.MODEL_FILE).exists()
    return Kind.PYTHON if layout.holds(folder, layout.PYTHON_FILE) and not has_graph else Kind.ONNX


def _version_files(path: Path, config: Config, kind: Kind) -> Mapping[int, Path]:
    if kind is Kind.ENSEMBLE:  # Its version folders are empty, so git and object stores lose them.
        return {int(each.name): each for each in layout.version_folders(path)} or {1: path}
    usual = layout.PYTHON_FILE if kind is Kind.PYTHON else layout.MODEL_FILE
    files = layout.version_files(path, config.default_model_filename or usual)
    if kind is Kind.PYTHON and (others := [file for file in files.values() if file.suffix != ".py"]):
        raise FoxfireError(Status.INVALID_MODEL, f"a Python step is a .py file, and {others[0].name!r} is not")
    return files


@contextmanager
def _naming(ignored: Sequence[str]) -> Iterator[None]:
    """Adds the ignored fields to the refusal of a wrong setting, since a misspelt one may be its cause."""
    try:
        yield
    except FoxfireError as error:
        if not ignored or error.status is Status.UNSUPPORTED_PROPERTY:
            raise
        raise FoxfireError(error.status, f"{error.message}; ignored fields: {', '.join(map(repr, ignored))}") from None


def unreadable(error: OSError) -> FoxfireError:
    return FoxfireError(Status.INVALID_MODEL, f"cannot read {error.filename!r}: {error.strerror}")
