"""Rewrites a model in one mode of quantization."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx

from foxfire.graph.function import Function
from foxfire.operators.glow.tables import KINDS
from foxfire.quantization.edits.editor import Editor, check_choices
from foxfire.quantization.modes.dynamic import quantize_dynamically
from foxfire.quantization.modes.static import StaticQuantizer, StaticSettings
from foxfire.quantization.modes.tables import fuse_tables
from foxfire.quantization.modes.weight_only import quantize_weights
from foxfire.quantization.sampling.histograms import Histogram

DEFAULT_BLOCK_SIZE = 32
# The first in which DequantizeLinear has a scale for each channel.
_OPSET = 13


@dataclass(frozen=True)
class Modes:
    """A model, with the options that all modes take."""

    original: Function
    tables: str
    fp16_accumulation: bool
    exclude: Collection[str]

    def __post_init__(self) -> None:
        check_choices(tables=(self.tables, KINDS))

    def static(
        self, histograms: Mapping[str, Histogram | None], settings: StaticSettings
    ) -> tuple[onnx.ModelProto, float]:
        """The model, and the error that the histograms suggest it has."""
        editor = Editor(self.original, settings.opset, self.exclude)
        quantizer = StaticQuantizer(editor, histograms, settings)
        quantizer.run()
        return self._finish(editor), quantizer.expected_error()

    def dynamic(self) -> onnx.ModelProto:
        editor = Editor(self.original, _OPSET, self.exclude)
        quantize_dynamically(editor)
        return self._finish(editor)

    def weight_only(self, bits: int = 8, block_size: int | None = None) -> onnx.ModelProto:
        editor = Editor(self.original, _OPSET, self.exclude)
        quantize_weights(editor, bits, block_size)
        return self._finish(editor)

    def _finish(self, editor: Editor) -> onnx.ModelProto:
        fuse_tables(editor, self.tables, self.fp16_accumulation)
        return editor.finish()
