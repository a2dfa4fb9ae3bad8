"""The words in which a record says what kind of operator it is, and what its inputs are for."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, Flag, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir


class Trait(Flag):
    NONE = 0
    # Each element of the result comes from the elements at its position in the inputs, which may broadcast.
    ELEMENTWISE = auto()
    # It gives the same numbers in another type or coding.
    CONVERSION = auto()
    # It rounds to integer codes, its result or on the way, so a tiny change of an input can make a large one.
    ROUNDING = auto()
    # It combines the elements along some axes into one.
    REDUCTION = auto()
    # It scales its data by statistics of the data, or by stored ones.
    NORMALIZATION = auto()
    # Each element of the result combines those up to its own, along an axis.
    CUMULATIVE = auto()
    # It sums products of its data and its weights.
    PRODUCT = auto()
    # It works on windows of an image: a convolution if it is a product, and otherwise a pool.
    WINDOW = auto()
    # Each element of the result is the greatest of some elements of the data.
    MAXIMUM = auto()
    # Each element of the result is a copy of one of the data's, or a filler.
    MOVEMENT = auto()
    # It gives all the elements of its data, in their order.
    RESHAPE = auto()
    # It reads those entries of its first input that its indices name.
    LOOKUP = auto()
    # It replaces or updates those entries of its first input that its indices name.
    SCATTER = auto()
    # It interpolates its data at other positions.
    RESAMPLING = auto()
    # It makes a regular pattern, whose size its inputs give.
    GENERATOR = auto()
    # No values of the right shapes make it fail, so it may be computed of weights that have not been read yet.
    INFALLIBLE = auto()
    # It reads the shape of its input, and no element.
    MEASUREMENT = auto()
    # It only turns a number into the size of an empty tensor, for later plans to read. It is not reported as emulated.
    SIZING = auto()
    # It limits its data to a range, which a backend does in the same step as the operator before it.
    CLAMP = auto()
    # Runtimes compute it on integers where it stands between DequantizeLinear and QuantizeLinear.
    QUANTIZABLE = auto()
    # Its float inputs are counts or bits, or go into a container, so they may not be given a narrower type.
    KEEPS_PRECISION = auto()
    # It has no schema, and its float inputs and results all have one type.
    ONE_FLOAT_TYPE = auto()
    # It draws random numbers, unless it has a training flag and that is off.
    RANDOM = auto()
    # It only splits, looks up, counts or repackages its data, into new dense values; or hands it to a subgraph.
    CLERICAL = auto()
    # Its meaning lies outside Foxfire, so two calls with the same inputs may differ.
    OPAQUE = auto()


class Role(Enum):
    DATA = auto()
    WEIGHTS = auto()
    BIAS = auto()
    INDICES = auto()
    # Lengths or bounds that the shape of the result follows.
    SIZES = auto()
    # Measured in training, and not trained.
    STATISTIC = auto()
    TRAINING_FLAG = auto()
    # What could as well be an attribute, such as axes or a ratio.
    SETTING = auto()
    # A quantized tensor's code q stands for scale * (q - zero).
    DATA_SCALE = auto()
    DATA_ZERO = auto()
    WEIGHT_SCALE = auto()
    WEIGHT_ZERO = auto()
    RESULT_SCALE = auto()
    RESULT_ZERO = auto()
    # Attention's cache, with tokens along the last axis but one. The outputs after the first extend these, in order.
    PAST = auto()
    # Counting the past: the position of each sequence's last token, and the length of the longest.
    LAST_POSITION = auto()
    TOTAL_LENGTH = auto()


QUANTIZED_DATA = (Role.DATA, Role.DATA_SCALE, Role.DATA_ZERO)
QUANTIZED_WEIGHTS = (Role.WEIGHTS, Role.WEIGHT_SCALE, Role.WEIGHT_ZERO)
QUANTIZED_RESULT = (Role.RESULT_SCALE, Role.RESULT_ZERO)


def role_at(roles: Sequence[Role], index: int) -> Role:
    """An input beyond those that a record lists is data."""
    return roles[index] if index < len(roles) else Role.DATA


def given_inputs(node: ir.Node, roles: Sequence[Role], *wanted: Role) -> list[int]:
    """The indices of the inputs that have one of the `wanted` roles, and that the node does not leave out."""
    return [index for index, value in enumerate(node.inputs) if value is not None and role_at(roles, index) in wanted]
