"""Damaged models against a real server. FOXFIRE_FUZZ_ROUNDS multiplies their number."""

import os
from random import Random

import pytest

from foxfire import FoxfireError, Status
from tests.hostile.seeds import SEEDS
from tests.support.mutation import feed_for, mutated

pytestmark = pytest.mark.slow

MUTANTS = 25 * int(os.environ.get("FOXFIRE_FUZZ_ROUNDS", "1"))
# The client reports a server that has died as unavailable.
NEVER = (Status.INTERNAL_ERROR, Status.FATAL_ERROR, Status.BACKEND_UNAVAILABLE)


def attempt(client, model, random):
    """The status and message of a load and a run."""
    try:
        with client.init_graph(model) as graph:
            if (feed := feed_for(graph.inputs, random)) is not None:
                graph.run(feed)
    except FoxfireError as error:
        return error.status, str(error)
    return Status.SUCCESS, ""


@pytest.mark.parametrize("name", SEEDS)
def test_a_damaged_model_runs_or_is_refused(client, name):
    assert client.check(SEEDS[name]).ok
    statuses = set()
    for index in range(MUTANTS):
        random = Random(f"{name} {index}")
        model = mutated(SEEDS[name], random)
        assert client.check(model).status not in NEVER, f"mutant {index}"
        status, message = attempt(client, model, random)
        assert status not in NEVER, f"mutant {index}: {message}"
        assert "\n" not in message
        statuses.add(status)
    assert {Status.SUCCESS} < statuses, "the mutants should reach both the kernels and the checks before them"
