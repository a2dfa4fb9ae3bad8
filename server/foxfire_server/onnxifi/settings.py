"""The limits of the ONNXIFI service. Each field is an option of `foxfire serve` and a FOXFIRE_* variable."""

from dataclasses import dataclass

from foxfire.observers.settings import option


@dataclass(frozen=True)
class OnnxifiSettings:
    max_graphs: int = option(256, "ONNXIFI graphs that clients have loaded and not released.")
    max_events: int = option(16384, "ONNXIFI events that clients have not released.")
    max_held_bytes: int = option(2 << 30, "Bound inputs and unread outputs of ONNXIFI clients, in all.")
    handle_seconds: float = option(300.0, "An ONNXIFI handle expires after so long without use.", min=1)
    max_waits: int = option(64, "WaitEvent calls that block at once.", min=1)
    max_wait_seconds: float = option(60.0, "The longest that one WaitEvent blocks, or that an upload stalls.", min=1)
    max_uploads: int = option(16, "Models being received, checked or compiled for ONNXIFI clients at once.", min=1)
