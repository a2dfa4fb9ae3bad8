"""Stores the tables of ai.foxfire's lookups as fused rows."""

import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import place
from foxfire.operators.glow.embeddings import FUSED_LOOKUPS
from foxfire.operators.glow.tables import KINDS, convert_fused_table, fuse_table
from foxfire.quantization.edits.editor import Editor


def fuse_tables(editor: Editor, kind: str, fp16_accumulation: bool) -> None:
    """Give every lookup in a constant matrix, float32 or already fused, a table of this kind. Results stay float32."""
    is_half = KINDS[kind].real.itemsize == 2
    if fp16_accumulation and not is_half:
        raise FoxfireError(Status.INVALID_PROPERTY, f"sums in float16 need a table kind that ends in fp16, got {kind}")
    tables: dict[ir.Value, ir.Value] = {}
    for node in editor.nodes():
        table, result = node.inputs[0] if node.inputs else None, node.outputs[0]
        if node.domain != "ai.foxfire" or table is None or table.const_value is None or not editor.is_float32(result):
            continue
        if node.op_type not in (*FUSED_LOOKUPS, *FUSED_LOOKUPS.values()) or len(table.const_value.shape) != 2:
            continue
        if table not in tables:
            rows, before = table.const_value.numpy(), node.attributes.get_string("kind", "ui8fused")
            try:
                rows = (
                    fuse_table(rows, kind)
                    if node.op_type in FUSED_LOOKUPS
                    else convert_fused_table(rows, kind=before, to=kind)
                )
            except FoxfireError as error:
                raise error.within(place(node)) from None
            tables[table] = editor.constant(f"{table.name}/{kind}", rows)
        node.op_type = FUSED_LOOKUPS.get(node.op_type, node.op_type)
        node.replace_input_with(0, tables[table])
        node.attributes.add(ir.AttrString("kind", kind))
        # A lookup's result has the type of its weights or, without any, that of the table's scales.
        weights = node.inputs[1] if len(node.inputs) == 4 else None
        if fp16_accumulation:
            node.attributes.add(ir.AttrInt64("use_fp16_accumulation", 1))
            if weights is not None:
                node.replace_input_with(
                    1, editor.add(node, f"{weights.name}/float16", "Cast", weights, to=ir.DataType.FLOAT16)
                )
        if fp16_accumulation or (is_half and weights is None):
            editor.append(result, "Cast", to=ir.DataType.FLOAT)
