"""What a worker is started with, and its share of the cores and the memory."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from foxfire import system
from foxfire.host.devices.spec import parse_devices
from foxfire.limits import Limits
from foxfire.observers.settings import ObserverSettings
from foxfire_server.onnxifi.settings import OnnxifiSettings
from foxfire_server.settings import ServerSettings

_DIVIDED_OPTIONS = re.compile(r"\s*(threads|cores)\s*=")


class Plan(NamedTuple):
    """`settings` are the whole server's, with the ports that it has been given."""

    paths: Sequence[str]
    settings: ServerSettings
    handles: OnnxifiSettings
    observers: ObserverSettings
    limits: Limits
    log_settings: dict[str, Any]


def share_of(settings: ServerSettings, index: int) -> ServerSettings:
    """One worker's. All get as many threads as each other, so that the same compiled code serves them all."""
    count, threads = settings.workers, settings.threads or system.default_threads()
    devices = []
    for text, spec in zip(settings.device, parse_devices(settings.device, threads), strict=True):
        options = [each for each in text.partition(":")[2].split(",") if each and not _DIVIDED_OPTIONS.match(each)]
        options.append(f"threads={max(spec.threads // count, 1)}")
        if spec.cores:
            cores, each = sorted(spec.cores), max(len(spec.cores) // count, 1)
            first = index * each % len(cores)
            options.append(f"cores={'+'.join(map(str, cores[first : first + each]))}")
        devices.append(f"{spec.backend}:{','.join(options)}")
    request_bytes = max(settings.max_request_bytes, settings.max_message_bytes)
    return dataclasses.replace(
        settings,
        threads=max(threads // count, 1),
        device=tuple(devices),
        max_request_bytes=max(request_bytes // count, 1),
        max_answer_bytes=max((settings.max_answer_bytes or request_bytes) // count, 1),
        grpc_option=(*settings.grpc_option, "grpc.so_reuseport=1"),
    )


def observers_of(observers: ObserverSettings, count: int) -> ObserverSettings:
    """With one worker's share of what may be written to disk."""
    return dataclasses.replace(
        observers,
        trace_files=max(observers.trace_files // count, 1),
        max_capture_runs=-(-observers.max_capture_runs // count),
        max_capture_bytes=observers.max_capture_bytes // count,
    )
