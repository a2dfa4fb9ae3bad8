"""`quantize`: from its options to a mode."""

from collections.abc import Collection

import onnx

from foxfire.errors import FoxfireError, Status
from foxfire.graph.loader import Source, load
from foxfire.quantization.choosing import choose
from foxfire.quantization.edits.blocks import BLOCK_SIZES
from foxfire.quantization.edits.editor import check_choices
from foxfire.quantization.modes.applying import DEFAULT_BLOCK_SIZE, Modes
from foxfire.quantization.modes.static import StaticSettings
from foxfire.quantization.profiling import Profile, histograms_for

_PRECISIONS = {"static": ("int8", "int16"), "dynamic": ("int8",), "weight-only": ("int8", "int4")}


def quantize(
    model: Source,
    profile: Profile | None = None,
    *,
    mode: str = "auto",
    precision: str = "int8",
    block_size: int | None = None,
    schema: str = "asymmetric",
    calibration: str = "min-max",
    calibrate_weights: bool = False,
    granularity: str = "channel",
    bias: str = "int32",
    tables: str = "ui8fused",
    fp16_accumulation: bool = False,
    exclude: Collection[str] = (),
) -> onnx.ModelProto:
    """The model in integers, with the same inputs and outputs. `exclude` names nodes and operators to leave alone.

    A mode that is named, or that alone has one of the options given, is made whatever its error. Otherwise `choose`
    picks one.
    """
    check_choices(
        mode=(mode, ("auto", *_PRECISIONS)),
        precision=(precision, ("int8", "int4", "int16")),
        block_size=(block_size, (None, *BLOCK_SIZES)),
    )
    settings = StaticSettings(
        "int16" if precision == "int16" else "int8", schema, calibration, calibrate_weights, granularity, bias
    )
    if mode == "auto":
        mode = implied_mode(precision, block_size, settings != StaticSettings())
    if mode == "auto":
        return choose(model, profile=profile, tables=tables, fp16_accumulation=fp16_accumulation, exclude=exclude).model
    check_choices(**{f"the precision of {mode} quantization": (precision, _PRECISIONS[mode])})
    if mode != "static" and settings != StaticSettings():
        message = f"schema, calibration, granularity and bias are for static quantization, not for {mode}"
        raise FoxfireError(Status.INVALID_PROPERTY, message)
    if mode != "weight-only" and block_size:
        raise FoxfireError(Status.INVALID_PROPERTY, f"block_size is for weight-only quantization, not for {mode}")
    modes = Modes(load(model), tables, fp16_accumulation, exclude)
    if mode == "static":
        return modes.static(histograms_for(profile, modes.original), settings)[0]
    if mode == "dynamic":
        return modes.dynamic()
    if precision == "int4":
        return modes.weight_only(4, block_size or DEFAULT_BLOCK_SIZE)
    return modes.weight_only(8, block_size)


def implied_mode(precision: str, block_size: int | None, has_static_options: bool) -> str:
    """The only mode that has these options, or else "auto"."""
    if precision == "int4" or block_size:
        return "weight-only"
    return "static" if has_static_options or precision == "int16" else "auto"
