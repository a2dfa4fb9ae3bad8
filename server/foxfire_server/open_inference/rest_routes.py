"""What each REST route does, apart from how HTTP is spoken."""

import base64
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.protobuf import json_format
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.access import Right
from foxfire_server.open_inference import rest_codec
from foxfire_server.open_inference.core import Core, OnLeave
from foxfire_server.open_inference.rest_codec import JSON_LENGTH_HEADER, WINDOW_BITS, member
from foxfire_server.open_inference.tensors import whole_number

_COMPRESS_FROM_BYTES = 1024


class Ask(NamedTuple):
    """`name` and `version` come from the path, and are empty if it has none."""

    name: str
    version: str
    headers: Mapping[str, str]
    body: bytes
    on_leave: OnLeave


@dataclass(slots=True)
class Answer:
    body: bytes
    status: int = 200
    headers: dict[str, str] = field(default_factory=lambda: {"Content-Type": "application/json"})


class Route(NamedTuple):
    """One that needs no right is a probe: it is answered at once, however busy the server is."""

    method: str
    path: str
    right: Right
    answer: Callable[[Ask], Answer]


def _json(call: Callable[[Ask], object]) -> Callable[[Ask], Answer]:
    return lambda ask: Answer(rest_codec.dump({} if (result := call(ask)) is None else result))


def _probe(ready: bool, **fields: str) -> Answer:
    return Answer(rest_codec.dump({**fields, "ready": ready}), 200 if ready else 503)


class Routes:
    def __init__(self, core: Core) -> None:
        self._core = core

    def __iter__(self) -> Iterator[Route]:
        core = self._core
        yield Route("GET", "/v2/health/live", Right.NONE, _json(lambda _: {"live": True}))
        yield Route("GET", "/v2/health/ready", Right.NONE, lambda _: _probe(core.ready))
        yield Route("GET", "/metrics", Right.INFER, self._metrics)
        for path in ("/v2", "/v2/"):
            yield Route("GET", path, Right.INFER, _json(lambda _: core.server_metadata()))
        statistics = _json(lambda ask: core.statistics(ask.name, ask.version))
        yield Route("GET", "/v2/models/stats", Right.INFER, statistics)
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            yield Route("POST", f"{model}/infer", Right.INFER, self._infer)
            yield Route("GET", model, Right.INFER, _json(lambda ask: core.model_metadata(ask.name, ask.version)))
            yield Route("GET", f"{model}/ready", Right.NONE, self._model_ready)
            yield Route("GET", f"{model}/config", Right.INFER, _json(self._config))
            yield Route("GET", f"{model}/stats", Right.INFER, statistics)
        yield Route("POST", "/v2/repository/index", Right.INFER, _json(self._index))
        model = "/v2/repository/models/{name}"
        yield Route("POST", f"{model}/load", Right.LOAD, _json(self._load))
        yield Route("POST", f"{model}/unload", Right.LOAD, _json(lambda ask: core.repository.unload(ask.name)))
        region = "/v2/systemsharedmemory/region/{name}"
        yield Route("POST", f"{region}/register", Right.INFER, _json(self._register))
        for path in (region, "/v2/systemsharedmemory"):
            yield Route("GET", f"{path}/status", Right.INFER, _json(lambda ask: core.region_status(ask.name)))
            yield Route("POST", f"{path}/unregister", Right.INFER, _json(lambda ask: core.regions.unregister(ask.name)))
        yield Route("POST", "/v2/foxfire/check", Right.LOAD, _json(lambda ask: core.check(ask.body)))

    def _fields(self, ask: Ask) -> dict[str, Any]:
        return rest_codec.parse_object(ask.body, self._core.settings.max_json_bytes)

    def _metrics(self, _: Ask) -> Answer:
        return Answer(self._core.metrics.render(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    def _model_ready(self, ask: Ask) -> Answer:
        return _probe(self._core.model_ready(ask.name, ask.version), name=ask.name)

    def _config(self, ask: Ask) -> dict[str, Any]:
        config = self._core.model_config(ask.name, ask.version)
        fields = json_format.MessageToDict(
            config, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        return _with_numbers(fields, config.DESCRIPTOR)

    def _index(self, ask: Ask) -> list[dict[str, str]]:
        entries = self._core.index(member(self._fields(ask), "ready", bool))
        return [{key: value for key, value in entry.items() if value} for entry in entries]

    def _load(self, ask: Ask) -> None:
        parameters = member(self._fields(ask), "parameters", dict)
        for key in [key for key in parameters if key.startswith("file:")]:
            try:
                parameters[key] = base64.b64decode("".join(member(parameters, key, str).split()), validate=True)
            except ValueError as error:
                raise FoxfireError(Status.INVALID_VALUE, f"parameter {key!r} is not base64: {error}") from None
        self._core.load(ask.name, parameters)

    def _register(self, ask: Ask) -> None:
        fields = self._fields(ask)
        key = member(fields, "key", str, required=True)
        self._core.regions.register(ask.name, key, whole_number(fields, "offset"), whole_number(fields, "byte_size"))

    def _infer(self, ask: Ask) -> Answer:
        core, length = self._core, ask.headers.get(JSON_LENGTH_HEADER)
        if length is not None and not (length.isdecimal() and len(length) < 20):
            raise FoxfireError(Status.INVALID_SIZE, f"{JSON_LENGTH_HEADER} must be a whole number, got {length!r}")
        if length is not None and int(length) == 0:
            signature = core.repository.find(ask.name, ask.version).signature
            request = rest_codec.read_bare_request(ask.name, ask.version, ask.body, signature)
        else:
            json_length = len(ask.body) if length is None else int(length)
            request = rest_codec.read_request(
                ask.name, ask.version, ask.body, json_length, core.settings.max_json_bytes
            )
        call = core.start(request, None, ask.on_leave, ask.headers.get("traceparent", ""), wait=True)
        body, head_length = rest_codec.write_response(request, call.version, call.finish())
        answer = Answer(body)
        if head_length is not None:
            answer.headers = {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(head_length)}
        return _compressed(answer, ask.headers.get("Accept-Encoding", ""))


def _compressed(answer: Answer, accepted: str) -> Answer:
    """Only for a client that names one encoding. Libraries list several by default, and it costs more than it saves."""
    encoding = accepted.strip().lower()
    if encoding in WINDOW_BITS and len(answer.body) >= _COMPRESS_FROM_BYTES:
        answer.body = zlib.compress(answer.body, 1, WINDOW_BITS[encoding])
        answer.headers["Content-Encoding"] = encoding
    return answer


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
