"""Reads the element types of a node's outputs from its operator's schema."""

import functools

import onnx.defs
import onnx_ir as ir

from foxfire.operators.kit.shapes import ShapeSite

_BY_NAME = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
_BY_CODE = {dtype.value: dtype for dtype in ir.DataType if dtype}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


@functools.lru_cache(maxsize=4096)
def _origins(domain: str, op_type: str, opset: int) -> list[tuple[list[int], list[ir.DataType]]]:
    """For each formal output: the inputs that share its type, and the tensor types that it may have."""
    if not 0 < opset < 1 << 31 or not onnx.defs.has(op_type, opset, domain):
        return []
    schema = onnx.defs.get_schema(op_type, opset, domain)
    origins = []
    for output in schema.outputs:
        twins = [index for index, each in enumerate(schema.inputs) if each.type_str == output.type_str]
        allowed = [_BY_NAME[name] for name in output.types if name in _BY_NAME]
        origins.append((twins, allowed) if output.is_homogeneous else ([], []))
    return origins


def element_type(site: ShapeSite, index: int) -> ir.DataType | None:
    origins = _origins(site.node.domain, site.node.op_type, site.opset)
    if not origins:
        return None
    twins, allowed = origins[min(index, len(origins) - 1)]
    for twin in twins:
        if (dtype := site.info(twin).dtype) is not None:
            return dtype
    if len(allowed) <= 1:
        return allowed[0] if allowed else None
    codes = (site.attribute(name) for name in _TYPE_ATTRIBUTES)
    return next((_BY_CODE[code] for code in codes if isinstance(code, int) and code in _BY_CODE), None)
