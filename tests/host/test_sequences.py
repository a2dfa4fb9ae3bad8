"""Carried state, on a device with its own memory and on both that use the host's."""

import multiprocessing
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from foxfire import FoxfireError, Status
from foxfire.graph.loader import load
from foxfire.host.manager import Batching
from foxfire.host.running import scheduler, turns
from foxfire.host.running.batching import SteppedSequences
from foxfire.state import Carried
from tests.support.host import PATIENCE, model_of, wait_for

DIGITS = np.arange(10, dtype=np.float32)
# Each step writes a digit behind the number so far, so the order of steps shows. A digit above 9 fails the run.
NUMBER = model_of(
    """g (int64[N,1] digit, float[N,1] before) => (float[N,1] y, float[N,1] after) <float ten = {10}> {
        [look] found = Gather(digits, digit)
        [shift] shifted = Mul(before, ten)
        [add] after = Add(shifted, found)
        [show] y = Neg(after)
    }""",
    digits=DIGITS,
)
SO_FAR = Carried("before", "after")
# As a decoder's cache does, it grows along an inner axis and is read whole.
CACHE = model_of(
    """g (int64[N,2,T] digit, float[N,2,P] past) => (float[N,2,1] y, float[N,2,Q] present) <int64[1] last = {-1}> {
        new = Gather(digits, digit)
        joined = Concat<axis = -1>(past, new)
        present = Identity(joined)
        y = ReduceSum(joined, last)
    }""",
    digits=DIGITS,
)
PAST = Carried("past", "present")
# The state is staged by the first partition, and then the second waits at the gate.
GATED = model_of(
    """g (float[N,1] x, float[N,P] past, float[N,1] before) => (float[N,1] y, float[N,Q] present, float[N,1] after) {
        [entry] new = Abs(x)
        [grow] present = Concat<axis = 1>(past, new)
        [add] after = Add(before, x)
        [wait] y = test.Gate(after)
    }"""
)
CUT_BEFORE_THE_GATE = {"partitions": [{"device": "a", "nodes": ["entry", "add"]}, {"device": "a"}]}


@pytest.fixture(params=["card", "cpu", "interpreter"])
def kind(request):
    return request.param


@pytest.fixture
def add(new_host, kind):
    """Loads a model on a new host of one device, and gives both the network and the device."""

    def on_one_device(model, *pairs, device="", **options):
        host = new_host(f"{kind}:name=a,threads=1,{device}")
        return host.add(load(model), name="m", carried=pairs, **options), host.devices[0]

    return on_one_device


def digit(value):
    return {"digit": [[value]]}


def tokens(*values):
    return {"digit": [[values, values]]}


def state(sequence):
    return {name: value.tolist() for name, value in sequence.read().items()}


def statuses(runs):
    assert all(run.wait(PATIENCE) for run in runs)
    return [run.error and run.error.status for run in runs]


def refusal(call, *arguments, **options):
    with pytest.raises(FoxfireError) as caught:
        call(*arguments, **options)
    return caught.value


def test_each_sequence_carries_its_own_state_and_callers_see_none(add):
    network, _ = add(NUMBER, SO_FAR)
    assert [[spec.name for spec in specs] for specs in (network.inputs, network.outputs)] == [["digit"], ["y"]]
    first, second = network.open_sequence(), network.open_sequence({"before": [[7]]})
    steps = [(first, 1), (second, 2), (first, 3), (second, 4)]
    assert [network.run(digit(value), sequence=each) for each, value in steps] == [
        {"y": -1},
        {"y": -72},
        {"y": -13},
        {"y": -724},
    ]
    assert (state(first), state(second)) == ({"before": [[13]]}, {"before": [[724]]})


def test_arrays_that_a_caller_gave_or_got_are_not_the_state(add):
    network, _ = add(NUMBER, Carried("before", "after", visible=True))
    sequence = network.open_sequence({"before": (given := np.float32([[1]]))})
    given[...] = sequence.read()["before"][...] = 5
    network.run(digit(2), ["after"], sequence=sequence)["after"][...] = 5
    assert network.run(digit(3), sequence=sequence) == {"y": -123, "after": 123}


def test_runs_of_a_sequence_keep_their_order_whatever_their_priority(add):
    network, _ = add(NUMBER, SO_FAR, device="runs=3")
    sequence = network.open_sequence()
    runs = [network.submit(digit(value), sequence=sequence, priority=-value) for value in range(1, 8)]
    assert [-run.result()["y"].item() for run in runs] == [1, 12, 123, 1234, 12345, 123456, 1234567]


def test_state_never_leaves_its_card(new_host):
    host = new_host("card")
    network, memory = host.add(load(CACHE), name="m", carried=[PAST]), host.devices[0].memory
    sequence = network.open_sequence()
    for _ in range(20):
        network.run(tokens(1), sequence=sequence)
    assert (memory.uploaded, memory.downloaded) == ([16] * 20, [8] * 20)


@pytest.mark.parametrize("visible", [False, True])
def test_a_growing_state_gives_what_concatenating_would(add, visible):
    network, _ = add(CACHE, Carried("past", "present", visible=visible))
    sequence, seen = network.open_sequence(), []
    for values in [(1, 2, 3), (4,), (5,), (6,), (7, 8, 9, 1, 2), (3,)]:
        seen += values
        outputs = network.run(tokens(*values), sequence=sequence)
        expected = {"y": [[[sum(seen)]] * 2]} | ({"present": [[seen] * 2]} if visible else {})
        assert {name: value.tolist() for name, value in outputs.items()} == expected
    assert state(sequence) == {"past": [[seen] * 2]}


@pytest.mark.parametrize(("room", "most_copied", "most_blocks"), [(0, 4 * 200 * 8, 14), (200, 200 * 8, 1)])
def test_a_growing_state_is_appended_to_in_place(new_host, room, most_copied, most_blocks):
    host = new_host("card")
    network, memory = host.add(load(CACHE), name="m", carried=[PAST]), host.devices[0].memory
    sequence = network.open_sequence(room=room)
    for _ in range(200):
        total = network.run(tokens(1), sequence=sequence)["y"]
    assert total.tolist() == [[[200], [200]]]
    assert sum(memory.copied) <= most_copied and len(memory.allocated) <= most_blocks
    assert host.devices[0].state_bytes == memory.allocated[-1] <= 300 * 8


def test_an_output_may_hold_only_what_is_appended(add):
    model = model_of("g (float[T,W] x, float[P,V] log) => (float[T,W] entry) { entry = Neg(x) }")
    network, _ = add(model, Carried("log", "entry", np.zeros((0, 2), np.float32), appends_along=0))
    sequence = network.open_sequence()
    assert [network.run({"x": x}, sequence=sequence) for x in ([[1, 2]], [[3, 4], [5, 6]])] == [{}, {}]
    error = refusal(network.run, {"x": [[7]]}, sequence=sequence)
    assert "'log': float32[1,1] cannot be appended to float32[3,2] along axis 0" in error.message
    assert state(sequence) == {"log": [[-1, -2], [-3, -4], [-5, -6]]}


def test_an_output_that_does_not_fit_its_input_fails_the_run(add):
    model = model_of("g (float[T] x, float[2] last) => (float[T] y, float[T] next) { y = Neg(x) next = Abs(x) }")
    network, _ = add(model, Carried("last", "next"))
    sequence = network.open_sequence()
    assert "expected float32[2], got float32[3]" in refusal(network.run, {"x": [1, 2, 3]}, sequence=sequence).message
    assert state(sequence) == {"last": [0, 0]}


@pytest.mark.parametrize("room", [0, 8], ids=["in a new block", "in place"])
@pytest.mark.parametrize("ending", [Status.CANCELLED, Status.DEADLINE_EXCEEDED, Status.INVALID_VALUE])
def test_a_run_that_ends_badly_after_writing_its_state_changes_nothing(add, gate, operator, ending, room):
    def fail_or_wait(x):
        if ending == Status.INVALID_VALUE and x.item() == 51:
            raise FoxfireError(ending, "no")
        return gate.kernel(x)

    operator("Gate", fail_or_wait)
    network, device = add(GATED, PAST, SO_FAR, plan=CUT_BEFORE_THE_GATE)
    assert len(network.report.partitions) == 2
    sequence = network.open_sequence({"past": [[1]], "before": [[1]]}, room=room)
    used = device.used_bytes
    bad = network.submit({"x": [[50]]}, sequence=sequence, timeout=0.05 if ending == Status.DEADLINE_EXCEEDED else None)
    if ending == Status.CANCELLED:
        wait_for(lambda: gate.seen)
        assert sequence._staged.keys() == {"past", "before"}
        bad.cancel()
    wait_for(lambda: bad.error)
    gate.open()
    assert statuses([bad]) == [ending]
    assert (state(sequence), device.used_bytes) == ({"past": [[1]], "before": [[1]]}, used)
    network.run({"x": [[2]]}, sequence=sequence)
    assert state(sequence) == {"past": [[1, 2]], "before": [[3]]}


def test_sequences_are_stepped_together_while_their_states_have_one_shape(add):
    network, _ = add(CACHE, PAST, batching=Batching(max_batch_size=2, max_delay=3600))
    first, second, longer = (network.open_sequence(each) for each in ({}, {}, {"past": [[[9], [9]]]}))
    steps = [(longer, 5), (first, 1), (second, 2), (first, 3), (second, 4)]
    runs = [network.submit(tokens(value), sequence=each) for each, value in steps]
    assert statuses(runs[:4]) == [None] * 4, "after one step, the first has the shape of the longer one"
    assert [(run.merged, run.outputs["y"].flat[0]) for run in runs[:4]] == [(2, 14), (2, 1), (2, 2), (2, 4)]
    assert [state(each)["past"][0][0] for each in (first, second, longer)] == [[1, 3], [2], [9, 5]]


def test_steps_that_callbacks_submit_form_one_batch(new_host, gate, monkeypatch):
    monkeypatch.setattr(scheduler, "_REGROUP_NS", PATIENCE * 10**9)
    host, done = new_host(), []
    network = host.add(load(NUMBER), name="m", carried=[SO_FAR], batching=Batching())

    def go_on(run):
        done.append(run)
        if run.outputs["y"] > -1000:
            network.submit(digit(1), sequence=run.sequence).add_done_callback(go_on)

    gate.occupy(gate.add_to(host))
    for _ in range(3):
        network.submit(digit(1), sequence=network.open_sequence()).add_done_callback(go_on)
    gate.open()
    wait_for(lambda: len(done) == 12)
    assert [run.merged for run in done] == [3] * 12


def test_a_callback_may_wait_for_the_next_step(new_host, gate):
    host, seen = new_host(), []
    network = host.add(load(NUMBER), name="m", carried=[SO_FAR], batching=Batching())
    gate.occupy(gate.add_to(host))
    first = network.submit(digit(1), sequence=network.open_sequence())
    first.add_done_callback(lambda run: seen.append(network.run(digit(2), sequence=run.sequence)["y"]))
    gate.open()
    wait_for(lambda: seen == [-12])


def test_a_failed_batch_is_tried_again_without_counting_a_step_twice(add):
    late_failure = model_of(
        """g (int64[N,1] digit, float[N,P] past, float[N,1] before)
        => (float[N,1] y, float[N,Q] present, float[N,1] after) {
            [cast] x = Cast<to = 1>(digit)
            [grow] present = Concat<axis = 1>(past, x)
            [add] after = Add(before, x)
            [round] index = Cast<to = 7>(after)
            [look] y = Gather(digits, index)
        }""",
        digits=DIGITS,
    )
    plan = {"partitions": [{"device": "a", "nodes": ["cast", "add"]}, {"device": "a"}]}
    network, _ = add(late_failure, PAST, SO_FAR, plan=plan, batching=Batching(max_batch_size=3, max_delay=3600))
    sequences = [network.open_sequence(room=4) for _ in range(3)]
    runs = [network.submit(digit(value), sequence=each) for each, value in zip(sequences, (1, 99, 3), strict=True)]
    assert statuses(runs) == [None, Status.INVALID_VALUE, None]
    assert [list(state(each).values()) for each in sequences] == [[[[1]], [[1]]], [[[]], [[0]]], [[[3]], [[3]]]]


def test_the_next_run_waits_for_the_batch_that_a_cancelled_one_has_left(new_host, gate, kind):
    host = new_host(f"{kind}:threads=1,runs=2")
    function = load(GATED)
    # Nothing proves that the gate keeps rows apart, so the batcher is given.
    batcher = SteppedSequences(Batching(2, 3600), function.inputs, {}, ["past", "before"])
    network = host.add(function, name="m", carried=[PAST, SO_FAR], batching=batcher)
    first, second = network.open_sequence(room=4), network.open_sequence(room=4)
    leaving, staying = (network.submit({"x": [[value]]}, sequence=each) for each, value in ((first, 5), (second, 6)))
    wait_for(lambda: gate.seen)
    leaving.cancel()
    following = network.submit({"x": [[1], [2]]}, sequence=first)
    assert (leaving.done, following.started_ns, network.queue_depth) == (True, 0, 1)
    gate.open()
    assert statuses([staying, following]) == [None, Status.MISMATCHING_SHAPE]
    assert [state(each)["past"] for each in (first, second)] == [[[]], [[6]]]


def test_state_counts_against_its_device(add):
    network, device = add(CACHE, PAST, device="memory=64KiB")
    loaded = device.used_bytes
    large = network.open_sequence(room=5000)
    assert (device.used_bytes, device.state_bytes) == (loaded + 40_000, 40_000)
    assert refusal(network.open_sequence, room=5000).status == Status.NO_DEVICE_MEMORY
    assert network.run(tokens(1), sequence=large)["y"].flat[0] == 1
    block = weakref.ref(large.values()["past"])
    network.close_sequence(large)
    assert (device.used_bytes, block()) == (loaded, None)
    network.open_sequence(room=5000)
    network.release()
    assert device.used_bytes == 0
    assert refusal(network.open_sequence).status == Status.INVALID_GRAPH


def test_a_load_is_planned_around_the_state_on_a_device(new_host):
    host = new_host("card:memory=64KiB")
    heavy = model_of("g (float[8000] x) => (float[8000] y) { y = Neg(x) }")
    network = host.add(load(CACHE), name="m", carried=[PAST])
    sequence = network.open_sequence(room=5000)
    assert host.check(load(heavy)).status == Status.NO_DEVICE_MEMORY
    network.close_sequence(sequence)
    assert host.check(load(heavy)).ok


def test_a_state_that_outgrows_its_device_fails_that_run_only(new_host):
    host = new_host("interpreter:memory=4KiB")
    model = model_of("g (float[T] x, float[P] past) => (float[Q] present) { present = Concat<axis = 0>(past, x) }")
    network = host.add(load(model), name="m", carried=[PAST])
    sequence = network.open_sequence({"past": np.ones(400, np.float32)})
    assert refusal(network.run, {"x": np.ones(300, np.float32)}, sequence=sequence).status == Status.NO_DEVICE_MEMORY
    network.run({"x": np.ones(100, np.float32)}, sequence=sequence)
    assert sequence.read()["past"].shape == (500,)
    assert host.devices[0].state_bytes == 2000, "there was no room to spare"


def test_an_idle_sequence_expires_and_a_busy_one_does_not(add, gate):
    network, device = add(GATED, PAST, SO_FAR)
    busy = network.open_sequence(idle_seconds=0.2)
    run = network.submit({"x": [[1]]}, sequence=busy)
    idle = network.open_sequence(idle_seconds=0.2)
    wait_for(lambda: idle.end_cause)
    error = refusal(network.run, {"x": [[1]]}, sequence=idle)
    assert (error.status, error.message) == (Status.INVALID_STATE, "the sequence has expired: it was idle for 0.2 s")
    assert busy.end_cause is None
    gate.open()
    assert statuses([run]) == [None]
    wait_for(lambda: device.state_bytes == 0)


def test_a_closed_sequence_finishes_the_runs_that_it_admitted(add, gate):
    network, device = add(GATED, PAST, SO_FAR, max_queue=2)
    sequence = network.open_sequence()
    runs = [network.submit({"x": [[value]]}, sequence=sequence) for value in (1, 20, 300)]
    assert refusal(network.submit, {"x": [[5]]}, sequence=sequence).status == Status.NO_DEVICE_RESOURCES
    runs[1].cancel()
    runs.append(network.submit({"x": [[7]]}, sequence=sequence, timeout=0.01))
    assert statuses(runs[3:]) == [Status.DEADLINE_EXCEEDED]
    network.close_sequence(sequence)
    assert "closed" in refusal(network.submit, {"x": [[5]]}, sequence=sequence).message
    gate.open()
    assert (runs[2].result()["y"], device.state_bytes) == (301, 0)
    assert "closed" in refusal(sequence.read).message


def test_sequences_are_spread_over_replicas_and_stay_on_theirs(new_host, gate):
    host = new_host("card", "card")
    network = host.add(load(GATED), name="m", carried=[PAST, SO_FAR], plan="replicated")
    first, second, third = (network.open_sequence() for _ in range(3))
    assert [device.state_bytes for device in host.devices] == [8, 4]
    runs = [network.submit({"x": [[value]]}, sequence=each) for each, value in ((first, 1), (third, 3), (second, 2))]
    wait_for(lambda: len(gate.seen) == 2)
    assert sorted(gate.seen) == [1, 2], "the third waits for its own replica, and holds up nobody"
    gate.open()
    assert statuses(runs) == [None] * 3
    assert [device.memory.downloaded for device in host.devices] == [[4, 4], [4]]


def test_state_that_another_device_computes_returns_to_the_one_that_reads_it(new_host):
    host = new_host("card:ops=Mul", "interpreter")
    network = host.add(load(NUMBER), name="m", carried=[SO_FAR])
    sequence = network.open_sequence()
    assert [network.run(digit(value), sequence=sequence)["y"] for value in (1, 2, 3)] == [-1, -12, -123]
    assert [device.state_bytes for device in host.devices] == [4, 0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_goes_on_from_the_last_run_that_succeeded(new_host, gate):
    network = new_host("interpreter:name=a").add(
        load(GATED), name="m", carried=[PAST, SO_FAR], plan=CUT_BEFORE_THE_GATE
    )
    sequence = network.open_sequence({"before": [[1]]})
    network.submit({"x": [[50]]}, sequence=sequence)
    wait_for(lambda: gate.seen)

    def child():
        gate.open()
        assert network.run({"x": [[2]]}, sequence=sequence)["y"] == 3

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(PATIENCE)
    process.kill()
    assert process.exitcode == 0


BAD_PAIRS = {
    "unknown input": ([Carried("nope", "present")], "no input 'nope'; its inputs are 'digit', 'past'"),
    "unknown output": ([Carried("past", "nope")], "no output 'nope'"),
    "twice": ([PAST, PAST], "in two pairs"),
    "another type": ([Carried("digit", "y")], "of another type"),
    "a size to guess": ([Carried("past", "y")], "axis 2 is not declared, so it needs an initial value"),
    "a fixed axis": ([Carried("past", "y", appends_along=1)], "cannot grow along axis 1"),
    "a bad start": ([Carried("past", "present", np.zeros(3, np.float32))], "expected float32[N,2,P], got float32[3]"),
}


@pytest.mark.parametrize(("pairs", "words"), BAD_PAIRS.values(), ids=BAD_PAIRS)
def test_a_bad_pair_is_named(new_host, pairs, words):
    host = new_host()
    assert words in refusal(host.add, load(CACHE), name="m", carried=pairs).message
    assert words in host.check(load(CACHE), carried=pairs).message


def test_a_sequence_that_is_misused_is_refused(new_host, monkeypatch):
    host = new_host()
    network, other, plain = (host.add(load(NUMBER), name="m", carried=each) for each in ([SO_FAR], [SO_FAR], []))
    sequence = network.open_sequence()
    monkeypatch.setattr(turns, "MAX_SEQUENCES", 1)
    errors = {
        "needs a sequence": refusal(network.run, digit(1)),
        "is not one of": refusal(other.run, digit(1), sequence=sequence),
        "no input 'before'": refusal(network.run, digit(1) | {"before": [[1]]}, sequence=sequence),
        "it carries none": refusal(plain.open_sequence, {"digit": [[1]]}),
        "it carries 'before'": refusal(other.open_sequence, {"digit": [[1]]}),
        "got float32[1]": refusal(other.open_sequence, {"before": [1]}),
        "idle_seconds must be": refusal(other.open_sequence, idle_seconds=0),
        "room must be": refusal(other.open_sequence, room=-1),
        "too many sequences": refusal(network.open_sequence),
    }
    for words, error in errors.items():
        assert words in error.message
    assert host.devices[0].state_bytes == 4


def test_under_mixed_load_a_state_holds_exactly_the_steps_that_succeeded(new_host):
    host = new_host("card:runs=2,ops=Gather", "interpreter:runs=2")
    network = host.add(load(CACHE), name="m", carried=[PAST], batching=Batching(max_batch_size=4))
    loaded = [device.used_bytes for device in host.devices]

    def converse(seed):
        chance, sequence, steps = random.Random(seed), network.open_sequence(), []
        for _ in range(40):
            value = chance.choice([*range(10), 99])
            steps.append((value, network.submit(tokens(value), sequence=sequence, priority=chance.randrange(2))))
            steps[-1][1].wait(chance.random() / 2000)
            if chance.random() < 0.3:
                chance.choice(steps[-3:])[1].cancel()
        statuses([run for _, run in steps])
        kept = [(value, run.outputs["y"].flat[0]) for value, run in steps if run.error is None]
        assert state(sequence)["past"][0][0] == [value for value, _ in kept]
        assert [total for _, total in kept] == np.cumsum([value for value, _ in kept]).tolist()
        network.close_sequence(sequence)
        return len(kept)

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(converse, range(6))) > 100
    wait_for(lambda: [device.used_bytes for device in host.devices] == loaded)
