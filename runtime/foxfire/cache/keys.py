"""Digests of all that decides what an entry holds."""

import dataclasses
import hashlib
import importlib.util
import json
import os
import sys
import threading
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import numpy as np

from foxfire import system
from foxfire.limits import LIMITS

# The (domain, name) of each that is registered. One may take the place of a function that a model defines.
CUSTOM_OPERATORS: set[tuple[str, str]] = set()

_CHUNK_BYTES = 1 << 20
_CHUNKS_FOR_A_THREAD = 8
_MAX_THREADS = 16
_LIBRARIES = ("llvmlite", "ml_dtypes", "numpy", "onnx", "onnx_ir", "scipy")
# They can only refuse a run, or the storing of an entry.
_LIMITS_OF_NO_EFFECT = ("max_cache_bytes", "max_run_seconds", "max_cached_plans")


def digest_in_chunks(size: int, read: Callable[[int, int], Any], digest: Callable[[Any], bytes]) -> bytes:
    """Of `size` bytes that `read(offset, length)` gives, on as many cores as there are."""
    offsets = range(0, size, _CHUNK_BYTES)
    pending, results, errors = list(offsets), dict[int, bytes](), list[Exception]()

    def work() -> None:
        try:
            while True:
                offset = pending.pop()
                results[offset] = digest(read(offset, min(_CHUNK_BYTES, size - offset)))
        except IndexError:
            pass
        except Exception as error:
            errors.append(error)

    helpers = []
    try:
        for _ in range(min(system.default_threads(), len(offsets) // _CHUNKS_FOR_A_THREAD, _MAX_THREADS) - 1):
            helper = threading.Thread(target=work, name="foxfire-digest", daemon=True)
            try:
                helper.start()
            except RuntimeError:  # The system has no thread to give.
                break
            helpers.append(helper)
        work()
    finally:
        pending.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
    return sha256(b"".join([size.to_bytes(8), *map(results.__getitem__, offsets)]))


def sha256(data: Any) -> bytes:
    return hashlib.sha256(data).digest()


def key_of(*parts: object) -> str | None:
    """It covers Foxfire's code, libraries, limits and custom operators too. None if a part is of an unknown type."""
    limits = {name: value for name, value in vars(LIMITS).items() if name not in _LIMITS_OF_NO_EFFECT}
    try:
        return sha256(json.dumps([_INSTALLATION, limits, CUSTOM_OPERATORS, parts], default=_as_json).encode()).hex()
    except (TypeError, ValueError, RecursionError):
        return None


def _as_json(value: Any) -> Any:
    if isinstance(value, FunctionType) and "<" not in value.__qualname__:
        return [value.__module__, value.__qualname__, _code_of(value.__module__.partition(".")[0])]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [type(value).__qualname__, *(getattr(value, field.name) for field in dataclasses.fields(value))]
    if isinstance(value, np.ndarray | np.generic):
        return [str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if isinstance(value, bytes):
        return {"sha256": sha256(value).hex()}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, frozenset | set):
        return sorted(value)
    raise TypeError(type(value))


_code: dict[str, str] = {}


def _code_of(package: str) -> str:
    if package not in _code:
        _code[package] = _read_code(package)
    return _code[package]


def _read_code(package: str) -> str:
    """Of a package's sources and data. One that has none to read, as in an archive, is told apart from all others."""
    top, digest, count = os.path.dirname(sys.modules[package].__file__ or ""), hashlib.sha256(), 0
    try:
        for folder, folders, names in os.walk(top):
            folders[:] = sorted(name for name in folders if name != "__pycache__")
            for name in sorted(name for name in names if not name.startswith(".")):
                with open(f"{folder}/{name}", "rb", buffering=0) as file:
                    source = file.read()
                digest.update(os.fsencode(f"{folder[len(top) :]}/{name} {len(source)} ") + source)
                count += 1
    except OSError:
        count = 0
    return digest.hexdigest() if count else os.urandom(32).hex()


def _read_versions() -> list[str]:
    """From the names of the folders that installers leave: importing a library to ask it would take too long."""
    versions, listed = [sys.version], dict[str, list[str]]()
    for module in _LIBRARIES:
        try:
            origin = getattr(importlib.util.find_spec(module), "origin", None) or ""
            site = os.path.dirname(os.path.dirname(origin))
            if site not in listed:
                listed[site] = os.listdir(site)
            named = sorted(name for name in listed[site] if name.lower().startswith(f"{module}-"))
            versions += named or [f"{origin} {os.stat(origin).st_ctime_ns}"]
        except (OSError, ValueError, ImportError):
            versions.append(f"no {module}")
    return versions


_VERSIONS = _read_versions()
_INSTALLATION = _code_of("foxfire"), _VERSIONS
_checked_module_count = 0


def is_installation_unchanged() -> bool:
    """After an upgrade, a process that has been running computes with some of the old code and some of the new.

    The new gets in only by an import, so without one the last check still holds.
    """
    global _checked_module_count
    if (count := len(sys.modules)) != _checked_module_count:
        if _read_versions() != _VERSIONS or any(_read_code(name) != code for name, code in [*_code.items()]):
            return False
        _checked_module_count = count
    return True
