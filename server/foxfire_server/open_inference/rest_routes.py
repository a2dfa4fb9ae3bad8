"""What each REST route does, apart from how HTTP is spoken."""

import base64
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.access import Right
from foxfire_server.door.http.body import WINDOW_BITS
from foxfire_server.door.http.json_body import member, parse_object
from foxfire_server.door.http.routes import Answer, Ask, Route, RouteSet, json_answer
from foxfire_server.door.visit import Visit
from foxfire_server.open_inference import rest_codec
from foxfire_server.open_inference.calls import OpenInferenceCalls
from foxfire_server.open_inference.rest_codec import JSON_LENGTH_HEADER
from foxfire_server.open_inference.tensors import Request, whole_number
from foxfire_server.repository.config import as_json

_COMPRESS_FROM_BYTES = 1024


def routes(calls: OpenInferenceCalls) -> RouteSet:
    return RouteSet("/v2", list(_Routes(calls)))


def _json(call: Callable[[Ask], object]) -> Callable[[Ask], Answer]:
    return lambda ask: json_answer({} if (result := call(ask)) is None else result)


def _of_model(call: Callable[[str, str], object]) -> Callable[[Ask], Answer]:
    return _json(lambda ask: call(ask.visit.model, ask.visit.version))


def _of_region(call: Callable[[str], object]) -> Callable[[Ask], Answer]:
    return _json(lambda ask: call(ask.path.get("region", "")))


def _probe(ready: bool, **fields: str) -> Answer:
    return json_answer({**fields, "ready": ready}, 200 if ready else 503)


class _Routes:
    def __init__(self, calls: OpenInferenceCalls) -> None:
        self._calls, self._door = calls, calls.door

    def __iter__(self) -> Iterator[Route]:
        calls = self._calls
        yield Route("GET", "/v2/health/live", Right.NONE, _json(lambda _: {"live": True}))
        yield Route("GET", "/v2/health/ready", Right.NONE, lambda _: _probe(self._door.ready))
        for path in ("/v2", "/v2/"):
            yield Route("GET", path, Right.INFER, _json(lambda _: calls.server_metadata()))
        yield Route("GET", "/v2/models/stats", Right.INFER, _of_model(calls.statistics))
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            yield Route("POST", f"{model}/infer", Right.INFER, self._infer, is_quick=self._is_quick)
            yield Route("GET", model, Right.INFER, _of_model(calls.model_metadata))
            yield Route("GET", f"{model}/ready", Right.NONE, self._model_ready)
            yield Route("GET", f"{model}/config", Right.INFER, _of_model(self._config))
            yield Route("GET", f"{model}/stats", Right.INFER, _of_model(calls.statistics))
        yield Route("POST", "/v2/repository/index", Right.INFER, _json(self._index))
        model = "/v2/repository/models/{model}"
        yield Route("POST", f"{model}/load", Right.LOAD, _json(self._load))
        yield Route("POST", f"{model}/unload", Right.LOAD, _json(self._unload))
        region = "/v2/systemsharedmemory/region/{region}"
        yield Route("POST", f"{region}/register", Right.INFER, _json(self._register))
        for path in (region, "/v2/systemsharedmemory"):
            yield Route("GET", f"{path}/status", Right.INFER, _of_region(calls.region_status))
            yield Route("POST", f"{path}/unregister", Right.INFER, _of_region(self._door.regions.unregister))
        region = "/v2/cudasharedmemory/region/{region}"
        yield Route("POST", f"{region}/register", Right.INFER, _json(lambda _: calls.register_cuda_region()))
        for path in (region, "/v2/cudasharedmemory"):
            yield Route("GET", f"{path}/status", Right.INFER, _of_region(self._cuda_status))
            yield Route("POST", f"{path}/unregister", Right.INFER, _json(lambda _: None))
        for method in ("GET", "POST"):
            for path in ("/v2/trace/setting", "/v2/models/{model}/trace/setting"):
                yield Route(method, path, Right.LOAD, _json(functools.partial(self._trace_settings, method)))
            yield Route(method, "/v2/logging", Right.LOAD, _json(functools.partial(self._log_settings, method)))
        yield Route("POST", "/v2/foxfire/check", Right.LOAD, _json(lambda ask: calls.check(ask.body)))

    def _fields(self, ask: Ask) -> dict[str, Any]:
        return parse_object(ask.body, self._door.settings.max_json_bytes)

    def _model_ready(self, ask: Ask) -> Answer:
        return _probe(self._calls.model_ready(ask.visit.model, ask.visit.version), name=ask.visit.model)

    def _config(self, name: str, version: str) -> dict[str, Any]:
        return as_json(self._calls.model_config(name, version))

    def _index(self, ask: Ask) -> list[dict[str, str]]:
        entries = self._calls.index(member(self._fields(ask), "ready", bool))
        return [{key: value for key, value in entry.items() if value} for entry in entries]

    def _load(self, ask: Ask) -> None:
        parameters = member(self._fields(ask), "parameters", dict)
        for key in [key for key in parameters if key.startswith("file:")]:
            try:
                parameters[key] = base64.b64decode("".join(member(parameters, key, str).split()), validate=True)
            except ValueError as error:
                raise FoxfireError(Status.INVALID_VALUE, f"parameter {key!r} is not base64: {error}") from None
        self._calls.load(ask.visit.model, parameters)

    def _unload(self, ask: Ask) -> None:
        self._calls.unload(ask.visit.model, member(self._fields(ask), "parameters", dict))

    def _register(self, ask: Ask) -> None:
        fields = self._fields(ask)
        key = member(fields, "key", str, required=True)
        offset, byte_size = whole_number(fields, "offset"), whole_number(fields, "byte_size")
        self._door.regions.register(ask.path["region"], key, offset, byte_size)

    def _cuda_status(self, name: str) -> list[object]:
        self._calls.check_cuda_region(name)
        return []

    def _trace_settings(self, method: str, ask: Ask) -> dict[str, Any]:
        """In JSON only the level is a list, and null takes a setting back."""
        changes = {}
        for key, value in (self._fields(ask) if method == "POST" else {}).items():
            values = value if isinstance(value, list) else [] if value is None else [value]
            changes[key] = list(map(str, values))
        settings = self._calls.trace_settings(ask.visit.model, changes)
        return {key: values if key == "trace_level" else values[0] for key, values in settings.items()}

    def _log_settings(self, method: str, ask: Ask) -> dict[str, Any]:
        return self._calls.log_settings.exchange(self._fields(ask) if method == "POST" else {})

    def _is_quick(self, visit: Visit) -> bool:
        return self._calls.is_quick(visit.model, visit.version)

    def _infer(self, ask: Ask) -> Answer:
        request, visit = self._read_request(ask), ask.visit
        inference = self._calls.start(request, visit, wait=True)
        text, binaries = rest_codec.write_response(
            request, inference.version, inference.outputs(), visit, self._door.budgets.answer_bytes.limit
        )
        answer = Answer(text)
        if binaries:
            headers = {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(sum(map(len, text)))}
            answer = Answer(text + binaries, headers=headers)
        return _compressed(answer, visit.headers.get("Accept-Encoding", ""))

    def _read_request(self, ask: Ask) -> Request:
        visit, length = ask.visit, ask.visit.headers.get(JSON_LENGTH_HEADER)
        if length is not None and not (length.isdecimal() and len(length) < 20):
            raise FoxfireError(Status.INVALID_SIZE, f"{JSON_LENGTH_HEADER} must be a whole number, got {length!r}")
        if length is not None and int(length) == 0:
            signature = self._calls.repository.find(visit.model, visit.version).signature
            return rest_codec.read_bare_request(visit, ask.body, signature)
        json_length = len(ask.body) if length is None else int(length)
        return rest_codec.read_request(visit, ask.body, json_length, self._door.settings.max_json_bytes)


def _compressed(answer: Answer, accepted: str) -> Answer:
    """Only for a client that names one encoding. Libraries list several by default, and it costs more than it saves."""
    encoding = accepted.strip().lower()
    if encoding not in WINDOW_BITS or sum(map(len, answer.pieces)) < _COMPRESS_FROM_BYTES:
        return answer
    compressor = zlib.compressobj(1, wbits=WINDOW_BITS[encoding])
    pieces = [*map(compressor.compress, answer.pieces), compressor.flush()]
    return Answer(pieces, headers={**answer.headers, "Content-Encoding": encoding})
