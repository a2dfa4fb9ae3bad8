"""A kernel with one tile and typed parameters, which is all that Triton needs to compile or interpret it."""

import ast
import functools
import hashlib
import linecache
from typing import Any, NamedTuple

from foxfire.backends.cuda.machine.calls import (
    HINTED_MULTIPLE,
    PRELUDE,
    Argument,
    Call,
    Flag,
    Integer,
    Kernel,
    Pointer,
    Tile,
    known_divisor,
)
from foxfire.forking import fork_safe_lock, import_module

# Triton's interpreter replaces parts of the language while it runs, for the whole process. So nothing else may use it.
TRITON_LOCK = fork_safe_lock()

_CACHED_SOURCES = 1024
_TYPES = {
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    "bool": "u8",
}


class Parameter(NamedTuple):
    """`type` is as Triton writes it. One that `is_hinted` is always a multiple of HINTED_MULTIPLE."""

    name: str
    type: str
    is_hinted: bool

    @property
    def is_pointer(self) -> bool:
        return self.type.startswith("*")


class Program(NamedTuple):
    """`parameters` are those that a launch gives, in order."""

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    tile: Tile

    def digest(self) -> str:
        return hashlib.sha256((PRELUDE + repr(self)).encode()).hexdigest()


def programs_of(call: Call) -> list[Program]:
    """One for each tile."""
    kernel = call.kernel
    parameters = tuple(_parameter(name, call.arguments[name]) for name in parameter_names(kernel))
    return [Program(kernel.name, kernel.source, parameters, tile) for tile in kernel.tiles]


@functools.lru_cache(_CACHED_SOURCES)
def parameter_names(kernel: Kernel) -> tuple[str, ...]:
    """In order, without those that tiles give."""
    functions = {each.name: each for each in ast.parse(kernel.source).body if isinstance(each, ast.FunctionDef)}
    constants = dict(kernel.tiles[0].constants)
    return tuple(each.arg for each in functions[kernel.name].args.args if each.arg not in constants)


def _parameter(name: str, argument: Argument) -> Parameter:
    if isinstance(argument, Flag):
        return Parameter(name, "*i64", False)
    if isinstance(argument, Integer):
        return Parameter(name, _TYPES[argument.dtype], known_divisor(argument.value) == HINTED_MULTIPLE)
    offset = argument.offset if isinstance(argument, Pointer) else 0
    return Parameter(name, f"*{_TYPES[argument.dtype]}", known_divisor(offset) == HINTED_MULTIPLE)


@functools.lru_cache(_CACHED_SOURCES)
def define(name: str, source: str) -> Any:
    """The JITFunction that `source` calls `name`. The caller holds TRITON_LOCK."""
    triton = import_module("triton")
    text = f"{PRELUDE}\n\n{source}\n"
    file_name = f"<kernel {name}>"
    namespace = {"__name__": "kernels", "triton": triton, "tl": triton.language}
    # Triton reads a function's text through `inspect`, once, as the function is defined.
    linecache.cache[file_name] = len(text), None, text.splitlines(keepends=True), file_name
    try:
        exec(compile(text, file_name, "exec"), namespace)
    finally:
        linecache.cache.pop(file_name, None)
    return namespace[name]
