"""Python's settings for a process that serves."""

import gc
import sys

# A request takes Python's lock many times, and beside a run that computes in Python it waits this long each time.
_SWITCH_SECONDS = 0.001


def tune_python() -> None:
    """Call it when the server's modules have been imported."""
    gc.freeze()  # A full collection would otherwise walk every imported object, and stall all requests meanwhile.
    sys.setswitchinterval(_SWITCH_SECONDS)
