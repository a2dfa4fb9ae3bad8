"""Runs a program in Triton's interpreter, on host memory, and refuses what would be an illegal access on a card."""

import ast
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from foxfire.backends.cuda.machine.calls import HINTED_MULTIPLE
from foxfire.backends.cuda.machine.programs import TRITON_LOCK, Parameter, Program, define
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status

# The start and end of the allocation that has an address, or an empty span.
SpanOf = Callable[[int], tuple[int, int]]

_BUILDER = interpreter.interpreter_builder
# The interpreter patches the modules that it finds among a function's globals.
_LANGUAGE = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})


def interpret(program: Program, grid: Sequence[int], words: Sequence[int], span_of: SpanOf) -> None:
    """`words` are the values of its parameters."""
    with TRITON_LOCK, np.errstate(all="ignore"):
        kernel = _as_python(define(program.name, program.source))
        patches = interpreter._patch_lang(_LANGUAGE)
        try:
            _let_kernels_call_each_other(patches)
            _spread_truths_as_truths(patches)
            _check_accesses(patches, program.name, span_of)
            arguments = {each.name: _value(each, word) for each, word in zip(program.parameters, words, strict=True)}
            _BUILDER.set_grid_dim(*grid)
            for place in itertools.product(*map(range, grid)):
                _BUILDER.set_grid_idx(*place)
                kernel(**arguments, **dict(program.tile.constants))
        finally:
            patches.restore()


def _value(parameter: Parameter, word: int) -> Any:
    assert not parameter.is_hinted or word % HINTED_MULTIPLE == 0, f"{parameter.name} was promised to be aligned"
    kind = tl.str_to_ty(parameter.type, None)
    dtype = np.uint64 if parameter.is_pointer else np.int32 if parameter.type == "i32" else np.int64
    return tl.tensor(interpreter.TensorHandle(np.array([word], dtype), kind), kind)


def _as_python(function: Any) -> Callable[..., Any]:
    """A JITFunction as the interpreter runs it. Triton does this itself only for a whole process."""
    if "foxfire_python" not in vars(function):
        tree = ast.fix_missing_locations(interpreter.ASTTransformer().visit(ast.parse(function.src)))
        ast.increment_lineno(tree, function.def_file_line_number - 1)
        namespace = {**vars(interpreter), **function.__globals__}
        defined: dict[str, Any] = {}
        exec(compile(tree, function.file_name, "exec"), namespace, defined)
        function.foxfire_python = defined[function.__name__]
    return function.foxfire_python


def _let_kernels_call_each_other(patches: Any) -> None:
    def call(function: Any, /, *arguments: Any, **options: Any) -> Any:
        return _as_python(function)(*arguments, **options)

    patches.set_attr(JITFunction, "__call__", call)
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):
            patches.set_attr(tl.tensor, name, functools.partialmethod(_as_python(member)))


def _spread_truths_as_truths(patches: Any) -> None:
    """The interpreter labels a comparison with its operands' type, which a scalar would take on as it is broadcast."""
    splat = type(_BUILDER).create_splat

    def spread(builder: Any, block: Any, scalar: Any) -> Any:
        is_truth = scalar.data.dtype == np.bool_
        return splat(builder, block, interpreter.TensorHandle(scalar.data, tl.int1) if is_truth else scalar)

    patches.set_attr(type(_BUILDER), "create_splat", spread)


def _check_accesses(patches: Any, name: str, span_of: SpanOf) -> None:
    def check(pointers: Any, mask: Array | bool) -> None:
        addresses = pointers.data[np.broadcast_to(np.asarray(mask, bool), pointers.data.shape)]
        if not addresses.size:
            return
        size = math.ceil(pointers.get_element_ty().primitive_bitwidth / 8)
        lowest, highest = int(addresses.min()), int(addresses.max())
        # One access may take each element from either of two buffers.
        while highest + size > (end := span_of(lowest)[1]) >= lowest + size:
            addresses = addresses[addresses > end - size]
            lowest = int(addresses.min())
        if highest + size > end or lowest % size:
            raise FoxfireError(Status.FATAL_ERROR, f"the kernel {name} used an illegal address")

    def checked(method: str, pointers_at: int, mask_at: int | None) -> None:
        unchecked = getattr(type(_BUILDER), method)

        def access(builder: Any, *arguments: Any) -> Any:
            check(arguments[pointers_at], True if mask_at is None else arguments[mask_at].data)
            return unchecked(builder, *arguments)

        patches.set_attr(type(_BUILDER), method, access)

    checked("create_masked_load", 0, 1)
    checked("create_masked_store", 0, 2)
    checked("create_atomic_rmw", 1, 3)
    checked("create_atomic_cas", 0, None)
