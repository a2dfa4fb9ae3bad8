"""Triton's model configuration: reading it, and sorting its fields into used, ignored and refused."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import json_format, text_format

from foxfire.errors import FoxfireError, Status
from foxfire_proto.open_inference import messages
from foxfire_server.repository.layout import CONFIG_FILE, check_name

Config: TypeAlias = Any  # inference.ModelConfig, whose class is made at run time.

_MAX_BYTES = 1 << 20
_PLATFORMS = ("", "onnxruntime_onnx", "onnx_onnxv1", "onnxruntime")
_REFUSED = ("sequence_batching", "ensemble_scheduling", "batch_input", "batch_output", "model_repository_agents")
_IGNORED = (
    *("instance_group", "optimization", "parameters", "response_cache", "cc_model_filenames"),
    *("metric_tags", "model_metrics", "model_operations", "runtime"),
)
_IGNORED_IN_BATCHING = ("preferred_batch_size", "preserve_ordering", "priority_queue_policy")
# A field name followed by a list; strings and comments match first so that they are passed over.
_LIST_FIELD = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|#[^\n]*)|(?<=\w)\s*(?=\[)""")


def _invalid(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_PROPERTY, message)


def read(folder: Path) -> tuple[Config, list[str]]:
    """The folder's configuration, empty if it has none, and the names of the fields in it that have no effect."""
    path = folder / CONFIG_FILE
    if not path.is_file():
        return messages.ModelConfig(), []
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise _invalid(f"the file is larger than {_MAX_BYTES} bytes")
        return _parse_text(path.read_text(encoding="utf-8-sig"))
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise _invalid(f"{CONFIG_FILE}: {error}") from None
    except FoxfireError as error:
        raise error.within(CONFIG_FILE) from None


def _parse_text(text: str) -> tuple[Config, list[str]]:
    # The parser can pass over an unknown list only if a colon comes before it.
    text = _LIST_FIELD.sub(lambda match: match[1] or f":{match[0]}", text)
    config = text_format.Parse(text, messages.ModelConfig(), allow_unknown_field=True)
    return config, _check(config) + _unknown_top_level_fields(text)


def _unknown_top_level_fields(text: str) -> list[str]:
    """Misspelt settings, most likely. The text is known to parse."""
    tokens, depth, previous, unknown = text_format.Tokenizer(text.split("\n")), 0, "", []
    while not tokens.AtEnd():
        token = tokens.token
        if depth == 0 and token in (":", "{", "<") and previous != ":":
            unknown += [] if previous in messages.ModelConfig.DESCRIPTOR.fields_by_name else [previous]
        depth += (token in ("{", "[", "<")) - (token in ("}", "]", ">"))
        previous = token
        tokens.NextToken()
    return unknown


def from_json(text: str, on_disk: Config) -> tuple[Config, list[str]]:
    """The configuration in a load request. It may name no file that the one on disk does not."""
    try:
        config = json_format.Parse(text, messages.ModelConfig(), ignore_unknown_fields=True)
    except (json_format.ParseError, RecursionError) as error:
        raise _invalid(f"parameter 'config': {' '.join(str(error).split())}") from None
    if others := _files(config) - _files(on_disk):
        raise _invalid(f"parameter 'config' names the file {min(others)!r}; only {CONFIG_FILE} may name files")
    return config, _check(config)


def _files(config: Config) -> set[str]:
    warm_up = (each.input_data_file for sample in config.model_warmup for each in sample.inputs.values())
    return {config.default_model_filename, *(each.label_filename for each in config.output), *warm_up} - {""}


def _check(config: Config) -> list[str]:
    present = {field.name for field, _ in config.ListFields()}
    refused = [name for name in _REFUSED if name in present]
    refused += [f"allow_ragged_batch on {each.name!r}" for each in config.input if each.allow_ragged_batch]
    refused += ["a decoupled model_transaction_policy"] * config.model_transaction_policy.decoupled
    if refused:
        raise FoxfireError(Status.UNSUPPORTED_PROPERTY, f"{refused[0]} is not supported")
    for name in (config.platform, config.backend):
        if name not in _PLATFORMS:
            raise FoxfireError(Status.UNSUPPORTED_PROPERTY, f"only ONNX models are served, but this one is {name!r}")
    if config.max_batch_size < 0:
        raise _invalid(f"max_batch_size must not be negative, got {config.max_batch_size}")
    for name in _files(config):
        check_name("file name", name)
    batching = {field.name for field, _ in config.dynamic_batching.ListFields()}
    ignored = [name for name in _IGNORED if name in present]
    return ignored + [f"dynamic_batching.{name}" for name in _IGNORED_IN_BATCHING if name in batching]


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
