"""Saves models and their runs, laid out as ONNX's own test cases are, for `foxfire run` to replay."""

import itertools
import json
import re
import secrets
import shutil
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from foxfire.cache.sources import ModelSource
from foxfire.dtypes import Value, ValueSpec, ValueType, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.forking import importing
from foxfire.graph.function import Function
from foxfire.host.manager import Network, Run
from foxfire.host.running.run import RunTarget
from foxfire.observers.export import Complaint

VERSION = 1
MANIFEST = "capture.json"


class Capture:
    """Each network has a folder of its own. A failure to save is logged, and never fails the load or the run."""

    def __init__(self, folder: Path, max_runs: int, max_bytes: int) -> None:
        self._folder = folder
        self._max_runs = max_runs
        self._max_bytes = max_bytes
        self._written = 0
        self._saved: weakref.WeakKeyDictionary[RunTarget, tuple[Path, Iterator[int]]] = weakref.WeakKeyDictionary()
        self._complain = Complaint("a capture is incomplete")

    def save_model(self, network: Network, model: ModelSource) -> None:
        if network.lane.in_place:  # Its runs cannot be replayed, and their inputs hold other callers' state.
            return
        label = re.sub(r"[^A-Za-z0-9_]+", "-", network.name).strip("-")[:64] or "model"
        folder = self._folder / f"{label}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"
        if self._publish(folder, partial(_write_model, network.name, model.value)):
            self._saved[network] = folder, itertools.count()

    def save_run(self, run: Run) -> None:
        """Runs that never started are left out: under overload they would crowd out the rest.

        So are those of a sequence, which cannot be replayed without its state.
        """
        if run.started_ns and run.sequence is None and run.network in self._saved:
            folder, numbers = self._saved[run.network]
            if (number := next(numbers)) < self._max_runs:
                self._publish(folder / f"test_data_set_{number}", partial(_write_run, run))

    def _publish(self, folder: Path, write: Callable[[Path], None]) -> bool:
        """The folder appears whole or not at all. It holds users' data, so only its owner may read it."""
        if self._written >= self._max_bytes:
            self._complain(f"the limit max_capture_bytes is {self._max_bytes}")
            return False
        draft = folder.with_name(f".{folder.name}")
        try:
            draft.mkdir(0o700)
            write(draft)
            self._written += sum(file.stat().st_size for file in draft.iterdir())
            draft.rename(folder)
        except Exception as error:
            shutil.rmtree(draft, ignore_errors=True)
            self._complain(error)
            return False
        return True


def check_version(folder: Path) -> None:
    """Refuse a capture in a format that this release does not know. A folder without a manifest is a test case."""
    path = folder / MANIFEST
    if not path.exists():
        return
    try:
        version = json.loads(path.read_bytes())["version"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise FoxfireError(Status.INVALID_VALUE, f"{str(path)!r} is damaged: expected JSON with a version") from None
    if version != VERSION:
        message = f"{str(folder)!r} is a capture of version {version!r:.40}; this release reads version {VERSION}"
        raise FoxfireError(Status.UNSUPPORTED_VERSION, message)


def _write_model(name: str, function: Function, folder: Path) -> None:
    with importing():
        from foxfire.graph.writer import save

    save(function, folder / "model.onnx")
    (folder / MANIFEST).write_text(json.dumps({"version": VERSION, "model": name}) + "\n", encoding="utf-8")


def _write_run(run: Run, folder: Path) -> None:
    _write_values(folder, "input", run.network.inputs, run.inputs)
    if run.error is None:
        _write_values(folder, "output", run.network.outputs, run.outputs or {})
    else:
        text = f"{run.error.status.name}: {run.error.message}\n"
        (folder / "error.txt").write_text(text, encoding="utf-8", errors="backslashreplace")


def _write_values(folder: Path, role: str, specs: Sequence[ValueSpec], values: Mapping[str, Value]) -> None:
    for index, spec in enumerate(specs):
        if spec.name in values:
            proto = _to_proto(values[spec.name], spec.declared)
            proto.name = spec.name
            (folder / f"{role}_{index}.pb").write_bytes(proto.SerializeToString())


def _to_proto(value: Any, declared: ValueType) -> Any:
    """onnx.numpy_helper guesses types from the values, which fails for empty ones and for Python's numbers."""
    element = declared.element or ValueType()
    if declared.kind == "optional":
        held = {} if value is None else {f"{element.kind}_value": _to_proto(value, element)}
        return onnx.OptionalProto(elem_type=getattr(onnx.OptionalProto, element.kind.upper()) if held else 0, **held)
    if isinstance(value, list):
        items: dict[str, Any] = {f"{element.kind}_values": [_to_proto(item, element) for item in value]}
        return onnx.SequenceProto(elem_type=getattr(onnx.SequenceProto, element.kind.upper()), **items)
    if isinstance(value, dict):
        proto = onnx.MapProto(key_type=declared.code, values=_to_proto(list(value.values()), declared))
        if declared.code == onnx.TensorProto.STRING:
            proto.string_keys.extend(key.encode() for key in value)
        else:
            proto.keys.extend(value)
        return proto
    return numpy_helper.from_array(np.asarray(value, numpy_type(declared.code) if declared.code else None))
