"""Operators that a user writes in Python."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import onnx

from foxfire.cache.keys import CUSTOM_OPERATORS
from foxfire.dtypes import type_code
from foxfire.errors import FoxfireError, Status
from foxfire.operators.record import Kernel, find_operator, operator
from foxfire.operators.traits import Trait
from foxfire.values import read_only

F = TypeVar("F", bound=Callable[..., Any])


def register_operator(op_type: str, *, domain: str, since: int = 1) -> Callable[[F], F]:
    """Make the decorated function the meaning of an operator from opset `since`, for models loaded afterwards.

    It takes the inputs by position, as arrays that it must not change, and the attributes by keyword. It returns an
    array, or a tuple of them. It may be called from several threads at once, and is never called at load.
    """
    if domain == "ai.onnx" or domain in onnx.defs.C.schema_version_map() or not (domain and op_type):
        raise FoxfireError(Status.INVALID_NAME, f"an operator needs a name and a domain of your own, got {domain!r}")
    if find_operator(domain, op_type).kernels and (domain, op_type) not in CUSTOM_OPERATORS:
        raise FoxfireError(Status.INVALID_NAME, f"operator {op_type!r} of domain {domain!r} is built in")
    if since < 1:
        raise FoxfireError(Status.INVALID_VALUE, f"opsets start at 1, got since={since}")

    def register(function: F) -> F:
        @functools.wraps(function)
        def call(*inputs: Any, **attributes: Any) -> Any:
            try:
                result = function(*map(read_only, inputs), **attributes)
            except FoxfireError:
                raise
            except Exception as error:
                message = f"{type(error).__name__}: {' '.join(str(error).split())}"
                raise FoxfireError(Status.INVALID_VALUE, message) from error
            return tuple(map(_checked, result if isinstance(result, tuple) else (result,)))

        CUSTOM_OPERATORS.add((domain, op_type))
        kernels: dict[int, Kernel] = {**find_operator(domain, op_type).kernels, since: call}
        operator(op_type, domain, kernels=kernels, traits=Trait.OPAQUE)
        return function

    return register


def _checked(result: Any) -> Any:
    """The function may keep its result and write to it again, so the run gets a copy."""
    if isinstance(result, list):
        return [_checked(each) for each in result]
    if not isinstance(result, np.ndarray | np.generic):
        raise FoxfireError(Status.MISMATCHING_DATATYPE, f"expected an array as a result, got {type(result).__name__}")
    is_text = type_code(result.dtype) == onnx.TensorProto.STRING
    return np.array(result, object if is_text else result.dtype.newbyteorder("="))
