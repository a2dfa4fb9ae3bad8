"""A small trained classifier of handwritten digits, with its data. README.md here gives the credit."""

from pathlib import Path
from typing import Literal

import numpy as np

from foxfire.dtypes import Array

MODEL = Path(__file__).with_name("digits.onnx")
DATA = Path(__file__).with_name("digits.npz")


def load_digits(part: Literal["train", "held_out"]) -> tuple[Array, Array]:
    """Images as float32[N,1,8,8] between 0 and 1, and the digit that each shows."""
    with np.load(DATA) as data:
        return data[f"{part}_images"].astype(np.float32) / 16, data[f"{part}_labels"].astype(np.int64)
