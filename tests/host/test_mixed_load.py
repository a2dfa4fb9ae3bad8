import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from foxfire import FoxfireError, Status, Trace
from foxfire.graph.loader import load
from foxfire.host.manager import Batching
from tests.support.host import PATIENCE, model_of, rows, wait_for

TABLE = rows(50, 4)
DIAMOND = model_of(
    """g (int64[N] ids) => (float[N,4] low, float[N,4] doubled) {
        found = Gather(table, ids)
        low = Neg(found)
        high = Identity(found)
        doubled = Sub(high, low)
    }""",
    table=TABLE,
)
ANSWERS = {"low": -TABLE, "doubled": 2 * TABLE}


def send(network, seed, endings):
    """One request, which may be bad, urgent, late or abandoned. Returns how it ended."""
    chance = random.Random(seed)
    ids = np.int64([chance.randrange(len(TABLE) + 1) for _ in range(chance.randint(1, 3))])
    names = chance.choice([["low"], ["doubled"], ["doubled", "low"]])
    timeout, trace = chance.choice([None, None, None, 0, 0.002]), chance.choice([None, Trace()])
    run = network.prepare({"ids": ids}, names, priority=chance.randrange(3), timeout=timeout, trace=trace)
    run.add_done_callback(lambda run: endings.append(run.id))
    cancels = chance.random() < 0.15
    try:
        if cancels:
            network.start(run).wait(chance.random() / 1000)
            run.cancel()
        outputs = run.result() if cancels else network.execute(run)
    except FoxfireError as error:
        excuses = {
            Status.INVALID_VALUE: len(TABLE) in ids,
            Status.DEADLINE_EXCEEDED: timeout is not None,
            Status.CANCELLED: cancels,
            Status.NO_DEVICE_RESOURCES: True,
        }
        assert excuses[error.status], error
        return error.status
    np.testing.assert_equal(outputs, {name: ANSWERS[name][ids] for name in names})
    return Status.SUCCESS


def test_every_request_of_a_mixed_load_ends_once_with_its_own_answer_or_its_own_fault(backend, new_host):
    host = new_host(*(f"{backend}:threads=1,ops={ops}" for ops in ("Gather+Sub", "Neg", "Gather+Sub")), max_queue=6)
    batchings = [None, Batching(4), Batching(4, max_delay=0.001)]
    networks = [host.add(load(DIAMOND), name="m", plan="replicated", batching=each) for each in batchings]
    loaded, endings, count = [device.used_bytes for device in host.devices], [], 600
    with ThreadPoolExecutor(16) as pool:
        results = Counter(
            pool.map(lambda seed: send(networks[seed % 3], seed, endings), range(count), timeout=PATIENCE)
        )
    assert min(results[each] for each in (Status.SUCCESS, Status.INVALID_VALUE, Status.DEADLINE_EXCEEDED)) > 0
    wait_for(lambda: len(endings) >= count)
    assert len(set(endings)) == len(endings) == count
    wait_for(lambda: [device.free_slots for device in host.devices] == [1, 1, 1])
    assert ([device.used_bytes for device in host.devices], host.queue_depth) == (loaded, 0)
