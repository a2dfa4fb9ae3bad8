"""Names the fields of a model configuration that have no effect, by paths such as `dynamic_batching.preserve_ordering`.

Protobuf's parsers either stop at an unknown field or drop it in silence. A newer Triton's fields must not stop a load,
and a misspelt one must be seen, so what has been parsed is walked again here.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf import json_format, text_format

from foxfire_proto.open_inference import messages

_CONFIG = messages.ModelConfig.DESCRIPTOR
_UNUSED = (
    *("instance_group", "optimization", "parameters", "response_cache", "cc_model_filenames"),
    *("metric_tags", "model_metrics", "model_operations", "runtime"),
)
_UNUSED_IN_BATCHING = ("preferred_batch_size", "preserve_ordering")
_UNUSED_IN_OLDEST = (*_UNUSED_IN_BATCHING, "max_candidate_sequences")
_UNUSED_IN_STATES = ("use_same_buffer_for_input_output", "use_growable_memory")
_UNUSED_IN_TENSORS = ("is_shape_tensor", "is_non_linear_format_io")
_PUNCTUATION = frozenset(":,;{}<>[]")


def unused(config: Any) -> Iterator[str]:
    """The fields that are Triton's and are set, but change nothing here."""
    yield from _present(config, _UNUSED)
    batching = config.dynamic_batching
    yield from (f"dynamic_batching.{name}" for name in _present(batching, _UNUSED_IN_BATCHING))
    if batching.priority_queue_policy and not batching.priority_levels:
        yield "dynamic_batching.priority_queue_policy"
    sequences, ensemble = config.sequence_batching, config.ensemble_scheduling
    for path, parts, names in (
        ("sequence_batching.direct", [sequences.direct], ("minimum_slot_utilization",)),
        ("sequence_batching.oldest", [sequences.oldest], _UNUSED_IN_OLDEST),
        ("sequence_batching.state", sequences.state, _UNUSED_IN_STATES),
        ("ensemble_scheduling", [ensemble], ("max_inflight_requests",)),
        ("ensemble_scheduling.step", ensemble.step, ("model_namespace",)),
    ):
        yield from (f"{path}.{name}" for part in parts for name in _present(part, names))
    for side in ("input", "output"):
        for entry in getattr(config, side):
            yield from (f"{side}.{name}" for name in _present(entry, _UNUSED_IN_TENSORS))
            if entry.HasField("reshape") and not entry.dims:
                yield f"{side}.reshape"


def _present(message: Any, names: tuple[str, ...]) -> list[str]:
    return [field.name for field, _ in message.ListFields() if field.name in names]


def unknown_in_text(text: str) -> Iterator[str]:
    """The fields that the schema lacks, in a text that is known to parse."""
    tokens, previous = text_format.Tokenizer(text.split("\n")), ";"
    message: Any = _CONFIG  # None within an unknown field, whose own name says enough.
    outer: list[tuple[Any, str]] = []  # For each open brace, the message around it and the field that it belongs to.
    name = ""
    while not tokens.AtEnd():
        token = tokens.token
        if token in (":", "{", "<", "[") and previous not in _PUNCTUATION:
            name = previous
            if message is not None and name not in message.fields_by_name:
                yield ".".join([*(each for _, each in outer), name])
        if token in ("{", "<"):
            outer.append((message, name))
            field = None if message is None else message.fields_by_name.get(name)
            message = None if field is None else field.message_type
        elif token in ("}", ">"):
            message, name = outer.pop()
        previous = token
        tokens.NextToken()


def unknown_in_json(members: Any, message: Any = _CONFIG, prefix: str = "") -> Iterator[str]:
    """The fields that the schema lacks, in a value that is known to parse. Raises for an enum value that it lacks."""
    if not isinstance(members, Mapping):
        if members is not None:  # The parser takes an empty list or string for a message.
            raise json_format.ParseError(f"{prefix.removesuffix('.') or 'it'} must be a JSON object")
        return
    for name, value in members.items():
        field = message.fields_by_name.get(name) or message.fields_by_camelcase_name.get(name)
        if field is None:
            yield prefix + name
        elif field.enum_type is not None:
            _check_enum(prefix + name, field.enum_type, value)
        elif field.message_type is not None and value is not None:
            inner, items = field.message_type, value if field.is_repeated else [value]
            if inner.GetOptions().map_entry:
                inner, items = inner.fields_by_name["value"].message_type, value.values()
            for item in items if inner is not None else ():
                yield from unknown_in_json(item, inner, f"{prefix}{name}.")


def _check_enum(path: str, enum: Any, value: object) -> None:
    if isinstance(value, str) and value not in enum.values_by_name and not value.isdecimal():
        raise json_format.ParseError(f"{path} is {value!r}, which is none of {', '.join(enum.values_by_name)}")
