"""Makes a model smaller: in integers of 4, 8 or 16 bits, or in 16-bit floats.

Only the names exported here are public. docs/quantization.md describes them.
"""

from foxfire.quantization.choosing import Choice, Trial, choose
from foxfire.quantization.integers import quantize
from foxfire.quantization.measuring import Difference, Differences, measure
from foxfire.quantization.modes.floats import convert
from foxfire.quantization.profiling import Profile, profile

__all__ = [
    "Choice",
    "Difference",
    "Differences",
    "Profile",
    "Trial",
    "choose",
    "convert",
    "measure",
    "profile",
    "quantize",
]
