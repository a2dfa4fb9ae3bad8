"""ONNXIFI's options, and the host that they configure."""

import atexit
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire.forking import fork_safe_lock
from foxfire.host.manager import HostManager
from foxfire.observers.attach import attach
from foxfire.observers.settings import ObserverSettings
from foxfire.tracing import TraceLevel, trace_level


class Options:
    """Those of a server. Its command line has fixed its host, and a client must not name its files."""

    def __init__(self, host: HostManager | None) -> None:
        self._host = host
        self._values = {"trace_level": str(TraceLevel.STANDARD.value)}

    @property
    def host(self) -> HostManager:
        assert self._host is not None
        return self._host

    @property
    def trace_level(self) -> TraceLevel:
        return TraceLevel(int(self._values["trace_level"]))

    def get(self, name: str) -> str:
        if name not in self._values:
            message = f"there is no option {name!r:.80}; the options are {', '.join(self._values)}"
            raise FoxfireError(Status.INVALID_NAME, message)
        return self._values[name]

    def set(self, name: str, value: str) -> None:
        self.get(name)
        try:
            self._apply(name, value.strip())
        except FoxfireError as error:
            status = error.status if error.status == Status.INVALID_STATE else Status.UNSUPPORTED_ATTRIBUTE
            raise FoxfireError(status, f"option {name}: {error}") from None
        self._values[name] = value.strip()

    def _apply(self, name: str, value: str) -> None:
        trace_level(_number(value))


class ProcessOptions(Options):
    """In process, the host is made on first use, and anew when an option that it reads is set."""

    def __init__(self) -> None:
        super().__init__(None)
        self._values |= {"devices": "cpu", "threads": "0"}
        self._values |= {
            each.name: "" if each.default is None else str(each.default) for each in fields(ObserverSettings)
        }
        self._observers = ExitStack()
        atexit.register(lambda: self._observers.close())  # Writes the traces that are pending.
        self._lock = fork_safe_lock()

    @property
    def host(self) -> HostManager:
        with self._lock:
            return self._host or self._replace_host(self._values)

    def _apply(self, name: str, value: str) -> None:
        if name == "trace_level":
            super()._apply(name, value)
            return
        with self._lock:
            if self._host is not None and self._host.networks:
                raise FoxfireError(Status.INVALID_STATE, "it cannot change while graphs are loaded")
            self._replace_host(self._values | {name: value})

    def _replace_host(self, values: dict[str, str]) -> HostManager:
        settings = {each.name: _setting(values[each.name], each.default) for each in fields(ObserverSettings)}
        host = HostManager(values["devices"].split(), threads=_number(values["threads"]) or None)
        observers = ExitStack()
        observers.enter_context(attach(host, ObserverSettings(**settings)))
        self._observers.close()
        if self._host is not None:
            self._host.close()
        self._host, self._observers = host, observers
        return host


def _setting(text: str, default: object) -> Any:
    if default is None:
        return Path(text) if text else None
    return _number(text) if isinstance(default, int) else text


def _number(text: str) -> int:
    if not (text.isdecimal() and len(text) < 20):
        raise FoxfireError(Status.INVALID_VALUE, f"expected a whole number, got {text!r:.80}")
    return int(text)
