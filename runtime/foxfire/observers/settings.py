"""The settings of tracing and capture. Each is an option of `foxfire serve` and of `foxfire.onnxifi.set_option`."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire.tracing import TraceLevel, trace_level


def option(default: object, help: str, **bounds: int) -> Any:
    """A field that the command line turns into an option."""
    return field(default=default, metadata={"help": help, **bounds})


@dataclass(frozen=True)
class ObserverSettings:
    trace_dir: Path | None = option(None, "Write traces of runs to this folder, as files that Perfetto opens.")
    otel_endpoint: str = option("", "Send traces to this OTLP/HTTP collector, such as http://localhost:4318.")
    trace_every: int = option(1, "Trace one run in so many for the exporters; 0 only those that callers ask for.")
    export_level: int = option(
        TraceLevel.STANDARD.value, "Sum of: 1 request, 2 runtime, 4 copy, 8 operator, 16 debug.", min=1, max=31
    )
    trace_file_bytes: int = option(16 << 20, "Start a new trace file after this size.", min=1)
    trace_files: int = option(8, "Keep so many of this process's trace files.", min=1)
    capture_dir: Path | None = option(None, "Save models, and the inputs and outputs of runs, in this folder.")
    max_capture_runs: int = option(1000, "Runs saved for each model; 0 saves only the models.")
    max_capture_bytes: int = option(16 << 30, "Stop capturing after writing this much.")

    def __post_init__(self) -> None:
        trace_level(self.export_level)
        for each in fields(self):
            if "min" in each.metadata and getattr(self, each.name) < each.metadata["min"]:
                raise FoxfireError(Status.INVALID_PROPERTY, f"{each.name} must be at least {each.metadata['min']}")
