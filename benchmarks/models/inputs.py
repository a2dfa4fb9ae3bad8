"""Seeded inputs with the statistics of real ones."""

import numpy as np

from foxfire.dtypes import Array

SENTENCES = [
    "My order arrived two days late and the box was badly damaged.",
    "How do I reset the password on an account I no longer have email access to?",
    "The film starts slowly, but its last half hour is wonderful.",
    "Heavy rain closed the coastal road, so the buses were sent inland.",
    "Quarterly revenue rose 12% while operating costs stayed flat.",
    "Simmer the onions in butter until they turn soft and golden.",
    "The patient reported mild dizziness after the second dose.",
    "After the upgrade, the database began rejecting connections at midnight.",
]
SAMPLE_RATE = 16_000


def passage(first: int = 0) -> str:
    return " ".join((SENTENCES * 3)[first:])


def images(batch: int, height: int = 224, width: int = 224) -> dict[str, Array]:
    """Blocks at three scales, in the range of normalised photos. The sides are multiples of 32."""
    rng = np.random.default_rng(batch)
    pixels = np.zeros((batch, 3, height, width))
    for block, weight in ((32, 0.8), (8, 0.4), (1, 0.15)):
        noise = rng.standard_normal((batch, 3, height // block, width // block))
        pixels += weight * noise.repeat(block, 2).repeat(block, 3)
    return {"pixel_values": pixels.clip(-2.1, 2.6).astype(np.float32)}


def sound(seconds: int) -> Array:
    """A voice-like hum: harmonics of a gliding pitch, in syllables, over noise."""
    time = np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    phase = 2 * np.pi * np.cumsum(140 + 30 * np.sin(3 * time)) / SAMPLE_RATE
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12))
    noise = np.random.default_rng(seconds).standard_normal(time.size)
    return (0.2 * voice * np.sin(6 * time) ** 2 + 0.01 * noise).astype(np.float32)
