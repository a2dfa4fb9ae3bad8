"""Reads Triton's model configuration, from config.pbtxt or a load request, and refuses one that cannot be honoured."""

import json
import os
import re
from collections.abc import Collection
from enum import Enum
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import json_format, text_format

from foxfire.errors import FoxfireError, Status
from foxfire_proto.open_inference import messages
from foxfire_server.repository import ignored, queueing
from foxfire_server.repository.layout import CONFIG_FILE, INITIAL_STATE_FOLDER, WARM_UP_FOLDER, check_name

Config: TypeAlias = Any  # inference.ModelConfig, whose class is made at run time.

_MAX_BYTES = 1 << 20
_REFUSED = ("batch_input", "batch_output", "model_repository_agents")
# A field name followed by a list; strings and comments match first so that they are passed over.
_LIST_FIELD = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|#[^\n]*)|(?<=\w)\s*(?=\[)""")


class Kind(Enum):
    """What computes a model. Its value names it as a `platform` or `backend`."""

    ONNX = "onnxruntime_onnx"
    PYTHON = "python"
    ENSEMBLE = "ensemble"


_PLATFORMS = {"onnx_onnxv1": Kind.ONNX, "onnxruntime": Kind.ONNX} | {kind.value: kind for kind in Kind}


def _invalid(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_PROPERTY, message)


def read(folder: Path) -> tuple[Config, list[str]]:
    """The folder's configuration, empty if it has none, and the names of the fields in it that are not known."""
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
    return config, list(ignored.unknown_in_text(text))


def from_json(text: str, on_disk: Config) -> tuple[Config, list[str]]:
    """The configuration in a load request. It may name no file that the one on disk does not."""
    try:
        config = json_format.Parse(text, messages.ModelConfig(), ignore_unknown_fields=True)
        unknown = list(ignored.unknown_in_json(json.loads(text)))
    except (json_format.ParseError, RecursionError) as error:
        raise _invalid(f"parameter 'config': {' '.join(str(error).split())}") from None
    if others := _file_names(config) - _file_names(on_disk):
        raise _invalid(f"parameter 'config' names the file {min(others)!r}; only {CONFIG_FILE} may name files")
    return config, unknown


def data_files(config: Config, folder: Path) -> list[Path]:
    """The files of labels, warm-up data and initial states that a configuration names."""
    states = [folder / INITIAL_STATE_FOLDER / name for name in _initial_state_names(config)]
    warm_up = [folder / WARM_UP_FOLDER / name for name in _warm_up_names(config)]
    return [folder / name for name in _label_names(config)] + warm_up + states


def _label_names(config: Config) -> set[str]:
    return {each.label_filename for each in config.output} - {""}


def _warm_up_names(config: Config) -> set[str]:
    return {each.input_data_file for sample in config.model_warmup for each in sample.inputs.values()} - {""}


def _initial_state_names(config: Config) -> set[str]:
    return {each.data_file for state in config.sequence_batching.state for each in state.initial_state} - {""}


def _file_names(config: Config) -> set[str]:
    data = _label_names(config) | _warm_up_names(config) | _initial_state_names(config)
    return {config.default_model_filename, *data} - {""}


def stated_kind(config: Config) -> Kind | None:
    """None if the model's files must tell."""
    names = [name for name in (config.platform, config.backend) if name]
    for name in names:
        if name not in _PLATFORMS:
            message = f"only ONNX models, Python steps and ensembles are served, but this one is {name!r}"
            raise FoxfireError(Status.UNSUPPORTED_PROPERTY, message)
    kinds = {_PLATFORMS[name] for name in names}
    if config.HasField("ensemble_scheduling"):
        kinds.add(Kind.ENSEMBLE)
    if len(kinds) > 1:
        stated = " and ".join(sorted(repr(kind.value) for kind in kinds))
        raise _invalid(f"platform, backend and ensemble_scheduling disagree: the model cannot be both {stated}")
    return next(iter(kinds), None)


def check(config: Config, kind: Kind) -> None:
    """Refuse what no model could honour. It must come before any file that the configuration names is opened."""
    present = {field.name for field, _ in config.ListFields()}
    refused = [name for name in _REFUSED if name in present]
    if kind is Kind.ONNX:  # The others see each request by itself.
        refused += [f"allow_ragged_batch on {each.name!r}" for each in config.input if each.allow_ragged_batch]
    if config.sequence_batching.iterative_sequence:
        refused.append("sequence_batching.iterative_sequence")
    if kind is Kind.PYTHON and config.sequence_batching.state:
        refused.append("sequence_batching.state in a Python step, which keeps its own state,")
    if config.model_transaction_policy.decoupled:
        refused.append("a decoupled model_transaction_policy")
    if refused:
        raise FoxfireError(Status.UNSUPPORTED_PROPERTY, f"{refused[0]} is not supported")
    if kind is Kind.ENSEMBLE and not config.ensemble_scheduling.step:
        raise _invalid("an ensemble needs ensemble_scheduling with at least one step")
    if config.max_batch_size < 0:
        raise _invalid(f"max_batch_size must not be negative, got {config.max_batch_size}")
    for name in _file_names(config):
        check_name("file name", name)
    queueing.check_levels(config.dynamic_batching)


def unused_fields(config: Config, kind: Kind) -> list[str]:
    """The fields that are Triton's and are set, but change nothing for this kind of model."""
    fields = list(ignored.unused(config))
    if kind is Kind.PYTHON:
        fields = [each for each in fields if each not in ("instance_group", "parameters")]
        fields += ["parameters.EXECUTION_ENV_PATH"] * ("EXECUTION_ENV_PATH" in config.parameters)
    return fields + ["model_warmup"] * (kind is Kind.ENSEMBLE and bool(config.model_warmup))


def as_json(config: Config) -> dict[str, Any]:
    """As Triton shows a configuration to REST clients and to Python steps."""
    fields = json_format.MessageToDict(
        config, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return _with_numbers(fields, config.DESCRIPTOR)


def _with_numbers(fields: dict[str, Any], message: Any) -> dict[str, Any]:
    """Protobuf's JSON has 64-bit integers as strings, where Triton's clients expect numbers."""

    def convert(value: Any, field: Any) -> Any:
        if isinstance(value, list):
            return [convert(each, field) for each in value]
        if field.message_type is None:
            return int(value) if field.cpp_type in (field.CPPTYPE_INT64, field.CPPTYPE_UINT64) else value
        if field.message_type.GetOptions().map_entry:
            return {key: convert(each, field.message_type.fields_by_name["value"]) for key, each in value.items()}
        return _with_numbers(value, field.message_type)

    return {name: convert(value, message.fields_by_name[name]) for name, value in fields.items()}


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
