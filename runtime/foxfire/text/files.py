"""The files that come with a text model, as the Hugging Face libraries and onnxruntime-genai write them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from foxfire.documents import parse_json
from foxfire.errors import FoxfireError, Status

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
GENAI_CONFIG = "genai_config.json"
TEMPLATE = "chat_template.jinja"
TEMPLATE_CONFIG = "chat_template.json"
MODULES = "modules.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
PROMPTS_CONFIG = "config_sentence_transformers.json"
USUAL_POOLING = "1_Pooling"
MODULE_WEIGHTS = "model.safetensors"
# All that may be read, but for the folders that modules.json names.
NAMES = (
    *(TOKENIZER_CONFIG, SPECIAL_TOKENS, CONFIG, GENERATION_CONFIG, GENAI_CONFIG, TEMPLATE, TEMPLATE_CONFIG),
    *(MODULES, TRANSFORMER_CONFIG, PROMPTS_CONFIG, f"{USUAL_POOLING}/{CONFIG}", TOKENIZER),
)
FOLDERS_SEARCHED = 3  # The model's own, and two above it.

_Kind = TypeVar("_Kind")
_KINDS = {int: "a whole number", bool: "true or false", str: "a string", list: "an array", dict: "an object"}


def bad_file(name: str, cause: object) -> FoxfireError:
    return FoxfireError(Status.INVALID_MODEL, f"{name}: {' '.join(str(cause).split())}")


class JsonObject(dict[str, Any]):
    """A JSON object from the file `name`."""

    def __init__(self, name: str, members: object) -> None:
        if not isinstance(members, Mapping):
            raise bad_file(name, f"expected an object, got {members!r:.40}")
        super().__init__(members)
        self.name = name

    def typed(self, key: str, kind: type[_Kind]) -> _Kind | None:
        """None if it is absent or null."""
        value = self.get(key)
        if kind is int and type(value) is float and value.is_integer():  # JavaScript writes "no limit" as 1e+30.
            value = int(value)
        if value is not None and type(value) is not kind:
            raise bad_file(self.name, f"{key!r} must be {_KINDS[kind]}, got {value!r:.40}")
        return value

    def size(self, key: str) -> int | None:
        """A stated size. Those that stand for "no limit" are None."""
        value = self.typed(key, int)
        return value if value is not None and 0 < value < 1 << 31 else None

    def inner(self, key: str) -> "JsonObject":
        return JsonObject(self.name, self.typed(key, dict) or {})


class TextFiles:
    """Each file is taken from the first of the `folders` that has it. `home` is the one that names the model."""

    def __init__(self, folders: Sequence[Path], home: Path) -> None:
        self._folders, self.home = folders, home

    @classmethod
    def beside(cls, model: Path, original: Path | None = None) -> "TextFiles | None":
        """None without a tokenizer.json. `original` has the files of the model that this one was converted from."""
        above = folders_above(model)
        count = next((i + 1 for i, folder in enumerate(above) if os.path.lexists(folder / TOKENIZER)), 0)
        # A folder with a configuration of its own holds a whole model, and what lies above it is another's.
        if not count or any(not _is_inner(each) and os.path.lexists(each / CONFIG) for each in above[: count - 1]):
            return None
        # A tokenizer may have been copied into an export's folder, or a version's, and the rest left above it.
        own = above[: count + _is_inner(above[count - 1])]
        return cls([*own, *filter(None, [original])], own[-1])

    def find(self, name: str) -> Path | None:
        return next((folder / name for folder in self._folders if os.path.lexists(folder / name)), None)

    def text(self, name: str) -> str | None:
        if (path := self.find(name)) is None:
            return None
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise bad_file(name, f"the file is not UTF-8: {error}") from None
        except OSError as error:
            raise bad_file(name, error.strerror) from None

    def json(self, name: str) -> Any:
        text = self.text(name)
        try:
            return None if text is None else parse_json(text)
        except (ValueError, RecursionError) as error:
            raise bad_file(name, error) from None

    def settings(self, name: str) -> JsonObject:
        """Empty if there is no such file."""
        return JsonObject(name, self.json(name) if self.find(name) else {})

    def modules(self) -> list[tuple[str, PurePosixPath]] | None:
        """The class and the folder of each step of a sentence-transformers model."""
        if self.find(MODULES) is None:
            return None
        if not isinstance(listed := self.json(MODULES), list):
            raise bad_file(MODULES, "expected an array of modules")
        modules = []
        for entry in (JsonObject(MODULES, each) for each in listed):
            kind, folder = entry.typed("type", str), PurePosixPath(entry.typed("path", str) or "")
            if not kind or folder.is_absolute() or ".." in folder.parts:
                raise bad_file(MODULES, f"a module needs a 'type', and a 'path' inside the model's folder: {entry}")
            modules.append((kind.rpartition(".")[2], folder))
        return modules

    def module_files(self) -> list[str]:
        """The names that the steps after the model itself may read."""
        folders = [folder for kind, folder in self.modules() or () if kind != "Transformer"]
        return [str(folder / name) for folder in folders if folder.parts for name in (CONFIG, MODULE_WEIGHTS)]


def _is_inner(folder: Path) -> bool:
    """Whether it holds an export or a version, inside the folder of the model."""
    return folder.name in ("onnx", "model.onnx") or folder.name.isdecimal()


def folders_above(model: Path) -> list[Path]:
    """Links are not followed: in the Hugging Face cache they lead away from a model's other files."""
    return list(Path(os.path.abspath(model)).parents)[:FOLDERS_SEARCHED]


def watched_paths(model: Path) -> set[Path]:
    """Every path whose coming, change or going would change how a model reads text."""
    if (files := TextFiles.beside(model)) is None:
        return {folder / TOKENIZER for folder in folders_above(model)}
    try:
        names = [*NAMES, *files.module_files()]
    except FoxfireError:
        names = list(NAMES)
    return {folder / name for folder in folders_above(model) if folder.is_relative_to(files.home) for name in names}
