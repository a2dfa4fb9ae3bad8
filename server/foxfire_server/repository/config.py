"""Reads Triton's model configuration, from config.pbtxt or a load request, and refuses one that cannot be honoured."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import json_format, text_format

from foxfire.errors import FoxfireError, Status
from foxfire_proto.open_inference import messages
from foxfire_server.repository import ignored, queueing
from foxfire_server.repository.layout import CONFIG_FILE, WARM_UP_FOLDER, check_name

Config: TypeAlias = Any  # inference.ModelConfig, whose class is made at run time.

_MAX_BYTES = 1 << 20
_PLATFORMS = ("", "onnxruntime_onnx", "onnx_onnxv1", "onnxruntime")
_REFUSED = ("sequence_batching", "ensemble_scheduling", "batch_input", "batch_output", "model_repository_agents")
# A field name followed by a list; strings and comments match first so that they are passed over.
_LIST_FIELD = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|#[^\n]*)|(?<=\w)\s*(?=\[)""")


def _invalid(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_PROPERTY, message)


def read(folder: Path) -> tuple[Config, list[str]]:
    """The folder's configuration, empty if it has none, and the names of the fields in it that have no effect."""
    path = folder / CONFIG_FILE
    if not os.path.lexists(path):
        return messages.ModelConfig(), []
    try:
        if not path.is_file():
            raise _invalid("it is not a file, or is a link to nothing")
        if path.stat().st_size > _MAX_BYTES:
            raise _invalid(f"the file is larger than {_MAX_BYTES} bytes")
        return _parse_text(read_text(path))
    except (text_format.ParseError, RecursionError) as error:
        raise _invalid(f"{CONFIG_FILE}: {error}") from None
    except FoxfireError as error:
        raise error.within(CONFIG_FILE) from None


def read_text(path: Path) -> str:
    """A configuration or a label file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise _invalid(f"the file is not UTF-8: {error}") from None


def _parse_text(text: str) -> tuple[Config, list[str]]:
    # The parser can pass over an unknown list only if a colon comes before it.
    text = _LIST_FIELD.sub(lambda match: match[1] or f":{match[0]}", text)
    config = text_format.Parse(text, messages.ModelConfig(), allow_unknown_field=True)
    return config, [*ignored.unused(config), *ignored.unknown_in_text(text)]


def from_json(text: str, on_disk: Config) -> tuple[Config, list[str]]:
    """The configuration in a load request. It may name no file that the one on disk does not."""
    try:
        config = json_format.Parse(text, messages.ModelConfig(), ignore_unknown_fields=True)
        unknown = list(ignored.unknown_in_json(json.loads(text)))
    except (json_format.ParseError, RecursionError) as error:
        raise _invalid(f"parameter 'config': {' '.join(str(error).split())}") from None
    if others := _file_names(config) - _file_names(on_disk):
        raise _invalid(f"parameter 'config' names the file {min(others)!r}; only {CONFIG_FILE} may name files")
    return config, [*ignored.unused(config), *unknown]


def data_files(config: Config, folder: Path) -> list[Path]:
    """The label and warm-up files that a configuration names."""
    warm_up = [folder / WARM_UP_FOLDER / name for name in _warm_up_names(config)]
    return [folder / name for name in _label_names(config)] + warm_up


def _label_names(config: Config) -> set[str]:
    return {each.label_filename for each in config.output} - {""}


def _warm_up_names(config: Config) -> set[str]:
    return {each.input_data_file for sample in config.model_warmup for each in sample.inputs.values()} - {""}


def _file_names(config: Config) -> set[str]:
    return {config.default_model_filename, *_label_names(config), *_warm_up_names(config)} - {""}


def check(config: Config) -> None:
    """Refuse what no model could honour. It must come before any file that the configuration names is opened."""
    present = {field.name for field, _ in config.ListFields()}
    refused = [name for name in _REFUSED if name in present]
    refused += [f"allow_ragged_batch on {each.name!r}" for each in config.input if each.allow_ragged_batch]
    if config.model_transaction_policy.decoupled:
        refused.append("a decoupled model_transaction_policy")
    if refused:
        raise FoxfireError(Status.UNSUPPORTED_PROPERTY, f"{refused[0]} is not supported")
    for name in (config.platform, config.backend):
        if name not in _PLATFORMS:
            raise FoxfireError(Status.UNSUPPORTED_PROPERTY, f"only ONNX models are served, but this one is {name!r}")
    if config.max_batch_size < 0:
        raise _invalid(f"max_batch_size must not be negative, got {config.max_batch_size}")
    for name in _file_names(config):
        check_name("file name", name)
    queueing.check_levels(config.dynamic_batching)


def select_versions(config: Config, available: Collection[int]) -> list[int]:
    policy = config.version_policy
    if policy.HasField("all"):
        return sorted(available)
    if not policy.HasField("specific"):
        return sorted(available)[-(policy.latest.num_versions or 1) :]
    wanted = sorted(set(policy.specific.versions))
    if not wanted or not set(wanted) <= set(available):
        raise _invalid(f"version_policy asks for versions {wanted}, but there are {sorted(available)}")
    return wanted
