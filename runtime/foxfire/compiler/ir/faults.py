"""The ways in which a step refuses its input."""

from enum import Enum


class Fault(Enum):
    """A code, a message, and parts of the names of the operators that can cause it."""

    INDEX = (
        1,
        "index {0} is out of range for a dimension of size {1}",
        ("Gather", "Scatter", "Sparse", "Embedding", "Extractor"),
    )
    DIVISOR = 2, "integer division by zero", ("Div", "Mod")
    LENGTHS = 3, "a length or offset of {0} does not fit {1} indices", ("Sparse", "Embedding")
    SEQUENCE = 4, "sequence length {0} is out of range for {1} steps", ("RNN", "GRU", "LSTM")
    TOKENS = 5, "a length of {0} is out of range for {1} tokens", ("Attention", "Cache")
    OFFSETS = 6, "offsets must rise from 0 to {1}, but one is {0}", ("Attention",)
    CATEGORY = 20, "{0} is not a known category", ("OneHot",)

    def __init__(self, code: int, message: str, operators: tuple[str, ...]) -> None:
        self.code, self.message, self.operators = code, message, operators
