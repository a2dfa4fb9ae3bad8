"""The ways in which generated code refuses its input."""

from enum import Enum

# The first words of a run's buffer addresses are kept for the numbers that a fault's message shows.
DETAIL_WORDS = 2


class Fault(Enum):
    """A code, a message, and parts of the names of the operators that can cause it."""

    INDEX = 1, "index {0} is out of range for a dimension of size {1}", ("Gather", "Sparse", "Embedding")
    DIVISOR = 2, "integer division by zero", ("Div", "Mod")
    LENGTHS = 3, "a length or offset of {0} does not fit {1} indices", ("Sparse", "Embedding")

    def __init__(self, code: int, message: str, operators: tuple[str, ...]) -> None:
        self.code, self.message, self.operators = code, message, operators
