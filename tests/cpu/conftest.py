import zlib

import numpy as np
import pytest

from tests.support.cpu import TARGETS, guard_memory

_WIDEST, *_NARROWER = TARGETS


@pytest.fixture(params=[_WIDEST, *(pytest.param(name, marks=pytest.mark.slow) for name in _NARROWER)])
def target(request, monkeypatch):
    guard_memory(monkeypatch)
    return TARGETS[request.param]


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so each width and case meets other numbers."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
