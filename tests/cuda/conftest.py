"""These tests run on the device that FOXFIRE_TEST_CUDA names, such as cuda:gpu=1, and else in simulation."""

import sys

import pytest

from tests.cpu.conftest import rng

__all__ = ["rng"]

pytest.register_assert_rewrite("tests.cuda.support")

# The extra cuda is for Linux.
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    from tests.cuda.support import DEVICE

    return DEVICE
