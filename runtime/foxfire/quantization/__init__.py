"""Makes a model smaller: in 8-bit or 16-bit integers from a profile of sample data, or in 16-bit floats.

Only the names exported here are public. docs/quantization.md describes them.
"""

from foxfire.quantization.floats import convert
from foxfire.quantization.integers import quantize
from foxfire.quantization.measuring import Difference, Differences, measure
from foxfire.quantization.profiling import Profile, profile

__all__ = ["Difference", "Differences", "Profile", "convert", "measure", "profile", "quantize"]
