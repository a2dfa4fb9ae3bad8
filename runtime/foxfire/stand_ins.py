"""Lets a module of ours answer to a package's name, while the real package stays within Foxfire's own reach."""

import sys
from collections.abc import Mapping
from types import ModuleType

from foxfire.forking import fork_safe_lock, import_module

_lock = fork_safe_lock()
# For each package that has a stand-in, those of its real modules that have been loaded.
_set_aside: dict[str, dict[str, ModuleType]] = {}


def stand_in(package: str, modules: Mapping[str, ModuleType]) -> bool:
    """Make imports of `package` give `modules`. Returns whether that displaces the real one."""
    with _lock:
        if package in _set_aside:
            return False
        _set_aside[package] = _exchange(package, modules)
        return bool(_set_aside[package])


def import_real(package: str) -> ModuleType:
    with _lock:
        if package not in _set_aside:
            return import_module(package)
        if package in _set_aside[package]:
            return _set_aside[package][package]
        # Its modules import each other by their full names, so it needs its name back while it loads.
        stand_ins = _exchange(package, _set_aside[package])
        try:
            return import_module(package)
        finally:
            _set_aside[package] = _exchange(package, stand_ins)


def _exchange(package: str, modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
    taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}
    sys.modules.update(modules)
    return {name: module for name, module in taken.items() if module is not None}  # None blocks an import.
