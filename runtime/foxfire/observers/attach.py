"""Connects the observers that the settings ask for to a host."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from foxfire.errors import FoxfireError, Status
from foxfire.forking import importing
from foxfire.host.manager import HostManager
from foxfire.observers.capture import Capture
from foxfire.observers.chrome import ChromeFiles
from foxfire.observers.export import Exporter, Exports
from foxfire.observers.sampling import TraceSampler
from foxfire.observers.settings import ObserverSettings
from foxfire.tracing import TraceLevel


@contextmanager
def attach(host: HostManager, settings: ObserverSettings, sampler: TraceSampler | None = None) -> Iterator[None]:
    """Enter it before any model is loaded. On leaving it, all that is pending has been written.

    A `sampler` takes the place of `trace_every`.
    """
    with ExitStack() as stack:
        exporters: list[Exporter] = []
        if settings.trace_dir is not None:
            folder = _writable("trace_dir", settings.trace_dir)
            exporters.append(ChromeFiles(folder, settings.trace_file_bytes, settings.trace_files))
        if settings.otel_endpoint:
            exporters.append(_open_telemetry(settings.otel_endpoint))
        if exporters:
            exports = Exports(
                exporters, sampler or TraceSampler(settings.trace_every), TraceLevel(settings.export_level)
            )
            stack.enter_context(closing(exports))
            host.tracer = exports.sample
            stack.callback(setattr, host, "tracer", None)
            host.add_observer(exports.observe)
            stack.callback(host.remove_observer, exports.observe)
        if settings.capture_dir is not None:
            folder = _writable("capture_dir", settings.capture_dir)
            capture = Capture(folder, settings.max_capture_runs, settings.max_capture_bytes)
            host.load_observers.append(capture.save_model)
            stack.callback(host.load_observers.remove, capture.save_model)
            host.add_observer(capture.save_run)
            stack.callback(host.remove_observer, capture.save_run)
        yield


def _writable(name: str, folder: Path) -> Path:
    folder = folder.expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"{name}: cannot write to the folder {str(folder)!r}: {error.strerror}"
        raise FoxfireError(Status.INVALID_PROPERTY, message) from None
    return folder


def _open_telemetry(endpoint: str) -> Exporter:
    try:
        with importing():
            from foxfire.observers.otel import OpenTelemetry
    except ModuleNotFoundError as error:
        message = f"otel_endpoint needs the extra 'otel': pip install '.[otel]' in Foxfire's folder ({error})"
        raise FoxfireError(Status.UNSUPPORTED_PROPERTY, message) from None
    return OpenTelemetry(endpoint)
