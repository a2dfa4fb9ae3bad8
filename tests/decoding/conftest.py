import pytest

from foxfire.host.running import scheduler, sharing
from tests.host.conftest import gate, new_host, operator
from tests.support.host import PATIENCE

__all__ = ["gate", "new_host", "operator"]


@pytest.fixture(autouse=True)
def patient_queues(monkeypatch):
    """Who shares a step must not depend on how busy the machine is."""
    monkeypatch.setattr(scheduler, "_REGROUP_NS", PATIENCE * 10**9)
    monkeypatch.setattr(sharing, "_OVERTAKE_AFTER_TURNS", 100 * PATIENCE)
