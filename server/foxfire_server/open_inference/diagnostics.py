"""Triton's trace and log settings, which a client reads and changes while the server runs."""

import logging
import threading
from collections.abc import Mapping
from typing import Any, TypeAlias

from foxfire.errors import FoxfireError, Status
from foxfire.observers.sampling import TraceSampler, TraceSampling
from foxfire_server.door.logs import VERBOSITY, log

TraceValues: TypeAlias = dict[str, list[str]]

_LEAST = {"trace_rate": 0, "trace_count": -1, "log_frequency": 0}
_LEVELS = ("OFF", "TIMESTAMPS", "TENSORS")
_LOG_FORMATS = ("default", "ISO8601")
_SWITCHES = {"log_info": "info", "log_warning": "warning", "log_error": "error"}


def _invalid(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_VALUE, message)


def _names_a_file(key: str, option: str) -> FoxfireError:
    return FoxfireError(Status.UNSUPPORTED_PROPERTY, f"a request may not name a file, as {key} does; use {option}")


class TraceSettings:
    """A model follows the server's settings but for those that were given for it, and counts its own traces then.

    Where the server `exports` no traces, the settings are kept and have no effect.
    """

    def __init__(self, sampler: TraceSampler, exports: bool) -> None:
        self._sampler, self._exports = sampler, exports
        self._lock = threading.Lock()
        self._at_start: TraceValues = {
            "trace_level": ["TIMESTAMPS" if exports else "OFF"],
            "trace_rate": [str(sampler.default.every)],
            "trace_count": ["-1"],
            "log_frequency": ["0"],
            "trace_file": [""],
            "trace_mode": ["triton"],
        }
        self._given: dict[str, TraceValues] = {"": {}}  # By model. The server's have no name.

    def exchange(self, model: str, changes: Mapping[str, list[str]]) -> TraceValues:
        """Make all of the changes or none, and give the settings. An empty list takes a setting back."""
        for key, values in changes.items():
            _check_trace_setting(key, values)
        with self._lock:
            if changes:
                merged = self._given.get(model, {}) | dict(changes)
                self._given[model] = {key: values for key, values in merged.items() if values}
                self._apply(model, restarts_count="trace_count" in changes)
            remaining = self._sampler.by_model.get(model, self._sampler.default).remaining
            settings = self._settings_of(model) | {"trace_count": [str(-1 if remaining is None else remaining)]}
        if changes and not self._exports and settings["trace_level"] != ["OFF"]:
            log("traces go nowhere", logging.WARNING, remedy="--trace-dir or --otel-endpoint")
        return settings

    def _settings_of(self, model: str) -> TraceValues:
        return self._at_start | self._given[""] | self._given.get(model, {})

    def _apply(self, changed: str, restarts_count: bool) -> None:
        sampler = self._sampler

        def sampling(model: str) -> TraceSampling:
            settings, before = self._settings_of(model), sampler.by_model.get(model, sampler.default)
            count = int(settings["trace_count"][0])
            owns_count = model == changed or (not changed and "trace_count" not in self._given[model])
            remaining = (None if count < 0 else count) if restarts_count and owns_count else before.remaining
            return TraceSampling(int(settings["trace_rate"][0]), settings["trace_level"] != ["OFF"], remaining)

        by_model = {model: sampling(model) for model, given in self._given.items() if model and given}
        sampler.default, sampler.by_model = sampling(""), by_model


def _check_trace_setting(key: str, values: list[str]) -> None:
    if key == "trace_level":
        if not set(values) <= set(_LEVELS) or ("OFF" in values and len(values) > 1):
            raise _invalid(f"trace_level is OFF, or TIMESTAMPS, TENSORS or both; got {values!r:.100}")
    elif key in _LEAST:
        digits = [value.removeprefix("-") for value in values]
        are_numbers = all(each.isascii() and each.isdecimal() and len(each) < 11 for each in digits)
        if len(values) > 1 or not are_numbers or any(int(value) < _LEAST[key] for value in values):
            raise _invalid(f"{key} is one whole number from {_LEAST[key]}, got {values!r:.100}")
    elif key == "trace_file":
        if any(values):
            raise _names_a_file(key, "--trace-dir")
    elif key != "trace_mode" or values not in ([], ["triton"]):
        raise _invalid(f"{key!r:.100} cannot be set; trace_level, {', '.join(_LEAST)} can")


class LogSettings:
    """Both of Triton's formats give the server's own, whose times are in ISO 8601."""

    def __init__(self) -> None:
        self._format = _LOG_FORMATS[0]

    def exchange(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Make all of the changes or none, and give the settings."""
        for key, value in changes.items():
            _check_log_setting(key, value)
        if changes:
            log("log settings changed", **changes)
            switches = {name: changes[key] for key, name in _SWITCHES.items() if key in changes}
            VERBOSITY.change(verbose=changes.get("log_verbose_level"), **switches)
            self._format = changes.get("log_format", self._format)
        shown = {key: getattr(VERBOSITY, name) for key, name in _SWITCHES.items()}
        return {"log_file": "", **shown, "log_verbose_level": VERBOSITY.verbose, "log_format": self._format}


def _check_log_setting(key: str, value: object) -> None:
    if key == "log_file":
        if value != "":
            raise _names_a_file(key, "--log-file")
    elif key in _SWITCHES:
        if not isinstance(value, bool):
            raise _invalid(f"{key} is true or false, got {value!r:.100}")
    elif key == "log_verbose_level":
        if type(value) is not int or not 0 <= value < 1 << 32:
            raise _invalid(f"{key} is a whole number from 0, got {value!r:.100}")
    elif key == "log_format":
        if value not in _LOG_FORMATS:
            raise _invalid(f"{key} is {' or '.join(_LOG_FORMATS)}, got {value!r:.100}")
    else:
        raise _invalid(f"there is no log setting {key!r:.100}")
