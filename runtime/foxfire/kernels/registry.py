"""Finds the kernel for a domain, operator and opset.

A kernel takes inputs by position (None where one is left out) and attributes by keyword: numbers, str, lists of
them, arrays for tensors, and for a subgraph a callable from its inputs to the list of its outputs. A kernel with
the keyword `output_count` is told how many outputs its node has. It returns one value or a tuple of them, and
never writes to its inputs.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import foxfire.kernels

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Kernel:
    """A `factory` takes the attributes alone, once, and returns the function of the inputs.

    A kernel that is not `deterministic` is never folded or merged with a twin.
    """

    domain: str
    op_type: str
    since: int
    function: Callable[..., Any]
    factory: bool
    deterministic: bool


_KERNELS: dict[tuple[str, str], dict[int, Kernel]] = {}


def kernel(
    op_type: str, *, since: int = 1, domain: str = "", factory: bool = False, deterministic: bool = True
) -> Callable[[F], F]:
    """Register a function as the meaning of an operator from opset `since` until its next registration."""

    def register(function: F) -> F:
        entry = Kernel(domain, op_type, since, function, factory, deterministic)
        _KERNELS.setdefault((domain, op_type), {})[since] = entry
        return function

    return register


@functools.cache
def _import_families() -> None:
    for module in pkgutil.walk_packages(foxfire.kernels.__path__, "foxfire.kernels."):
        importlib.import_module(module.name)


def find_kernel(domain: str, op_type: str, opset: int) -> Kernel | None:
    """The newest registration that is not above `opset`."""
    _import_families()
    versions = _KERNELS.get((domain, op_type), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def all_kernels() -> list[Kernel]:
    _import_families()
    return [entry for versions in _KERNELS.values() for entry in versions.values()]
