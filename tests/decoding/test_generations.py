"""Generations beside each other: shared steps and prefixes, memory, limits and failures."""

import dataclasses
import functools
import random
import threading

import pytest

from foxfire import FoxfireError, Status, Trace
from foxfire.graph.loader import load
from foxfire.host.running import sharing
from foxfire.operators import record
from foxfire.text.decoding import Decoder, Sampling
from tests.support.decoders import CONTEXT, VOCABULARY, Oracle, prompt_of, tiny_decoder
from tests.support.graphs import refused
from tests.support.host import PATIENCE, endless_loop, wait_for

MODELS = {"packed": tiny_decoder("group query"), "carried": tiny_decoder(alibi=True)}
TOKEN_BYTES = {"packed": 586, "carried": 3 * 512}  # 512, and what each kind leaves for its steps.
either_cache = pytest.mark.parametrize("kind", MODELS)


@functools.cache
def oracle(kind="packed"):
    return Oracle(MODELS[kind])


def decoder_on(host, kind="packed", **options):
    return Decoder(host, load(MODELS[kind]), name="tiny", **options)


def tight_decoder(new_host, kind, tokens, **options):
    """On a device that can cache just so many tokens."""
    host = new_host()
    decoder, (device,) = decoder_on(host, kind, **options), host.devices
    device.memory_bytes = device.resident.total + tokens * TOKEN_BYTES[kind]
    return host, decoder


def hold(gate, host):
    gate.occupy(gate.add_to(host))


def runs_of(host):
    runs = []
    host.add_observer(lambda run: runs.append(run) if run.network.name == "tiny" else None)
    return runs


@pytest.mark.slow
@either_cache
def test_a_long_prompt_gives_way_to_other_models_and_to_a_short_one(new_host, monkeypatch, kind):
    monkeypatch.setattr(sharing, "TURN_NS", 100_000)
    monkeypatch.setattr(sharing, "_OVERTAKE_AFTER_TURNS", 1)
    host = new_host("cpu")
    decoder, runs, random_tokens = decoder_on(host, kind), runs_of(host), random.Random(0)
    host.add(load(endless_loop()), name="other").submit({"x": [1]})

    def is_overtaken():
        prompts = [random_tokens.choices(range(VOCABULARY), k=length) for length in (CONTEXT - 4, 2)]
        runs.clear()
        long = decoder.start(prompts[0], max_tokens=3)
        wait_for(lambda: runs or decoder.network.lane.jobs)
        short = decoder.start(prompts[1], max_tokens=3)
        assert [list(long), list(short)] == [oracle(kind).greedy(prompt, 3) for prompt in prompts]
        return any(a.started_ns < b.started_ns < b.ended_ns < a.ended_ns for a in runs for b in runs)

    wait_for(is_overtaken)


def test_generations_of_any_lengths_share_each_step(new_host, gate):
    host = new_host()
    decoder, runs = decoder_on(host), runs_of(host)
    hold(gate, host)
    jobs = [(prompt_of(3 + 7 * index), 4 + index) for index in range(8)]
    generations = [decoder.start(prompt, max_tokens=count) for prompt, count in jobs]
    gate.open()
    assert [list(each) for each in generations] == [oracle().greedy(*job) for job in jobs]
    assert len(runs) == sum(count for _, count in jobs)
    assert max(run.merged for run in runs) == 8


def test_a_long_prompt_goes_in_chunks_beside_others_tokens(new_host, gate):
    host = new_host()
    decoder, runs = decoder_on(host), runs_of(host)
    hold(gate, host)
    long, short = decoder.start(prompt_of(390), max_tokens=1), decoder.start([1], max_tokens=3)
    gate.open()
    assert (list(long), list(short)) == (oracle().greedy(prompt_of(390), 1), oracle().greedy([1], 3))
    assert [(run.rows, run.merged) for run in runs if run.rows > 1] == [(240, 2), (150, 2)]
    assert {output.shape for run in runs for output in run.outputs.values()} == {(1, 1, VOCABULARY)}


@pytest.mark.parametrize("common", [0, 1, 63, 64, 65, 128, 149, 150])
def test_a_repeated_prefix_is_not_computed_again(new_host, common):
    host = new_host()
    decoder, first = decoder_on(host), prompt_of(150)
    list(decoder.start(first, max_tokens=1))
    runs, second = runs_of(host), first[:common] + [(token + 1) % VOCABULARY for token in first[common:]]
    generation = decoder.start(second, max_tokens=4)
    assert list(generation) == oracle().greedy(second, 4)
    assert generation.cached_tokens == min(common, 149) == 150 - runs[0].rows


def test_prompts_that_arrive_together_compute_their_prefix_once(new_host, gate):
    host = new_host()
    decoder, prompts = decoder_on(host), [[*prompt_of(330), token, 1] for token in range(3)]
    hold(gate, host)
    generations = [decoder.start(prompt, max_tokens=3) for prompt in prompts]
    gate.open()
    assert [list(each) for each in generations] == [oracle().greedy(prompt, 3) for prompt in prompts]
    assert [each.cached_tokens for each in generations] == [0, 330, 330]


def test_the_next_turn_finds_the_last_answer_cached(new_host):
    decoder, prompt = decoder_on(new_host()), prompt_of(60)
    prompt += [*decoder.start(prompt, max_tokens=10), 5, 6]
    generation = decoder.start(prompt, max_tokens=3)
    assert (list(generation), generation.cached_tokens) == (oracle().greedy(prompt, 3), 69)


def test_kept_prefixes_give_way_to_other_needs(new_host):
    host, decoder = tight_decoder(new_host, "packed", 640)
    (device,) = host.devices
    list(decoder.start(prompt_of(150), max_tokens=1))
    assert device.state_bytes == 0 < device.idle_bytes
    device.memory_bytes = device.resident.lasting + 100_000
    device.hold_state(device, 100_000, leave_working=False)
    assert device.idle_bytes == 0


@either_cache
def test_it_ends_at_an_end_token_or_its_length(new_host, kind):
    decoder, text = decoder_on(new_host(), kind), oracle(kind).greedy([7], 12)
    end = text.index(text[-1])
    stopped, full = decoder.start([7], max_tokens=50, end_ids=text[-1:]), decoder.start(prompt_of(CONTEXT - 2))
    assert (list(stopped), stopped.finish_reason, stopped.generated) == (text[:end], "stop", end + 1)
    assert (len(list(full)), full.finish_reason) == (2, "length")


def test_a_listener_sees_each_token_and_may_stop(new_host):
    seen, ended = [], threading.Event()

    def listen(generation):
        seen.append((len(generation.tokens), generation.finish_reason))
        if len(generation.tokens) == 2:
            generation.stop()
        if generation.done:
            ended.set()

    decoder_on(new_host()).start([7], listener=listen)
    assert ended.wait(PATIENCE)
    assert seen == [(1, None), (2, None), (2, "stop")]


def test_a_seed_gives_the_same_text_alone_or_among_others(new_host):
    decoder = decoder_on(new_host())

    def start(seed):
        return decoder.start(prompt_of(9), max_tokens=20, sampling=Sampling(1.0, 0.9, seed))

    alone, *_ = together = [list(start(-3)), *map(list, [start(seed) for seed in (1, -3, 2)])]
    assert [text == alone for text in together] == [True, False, True, False]


BAD_REQUESTS = {
    "no tokens": ([], {}),
    f"from 0 to {VOCABULARY - 1}, got {VOCABULARY}": ([1, VOCABULARY], {}),
    "got -1": ([-1], {}),
    "got 1.5": ([1.5], {}),
    "max_tokens": ([1], {"max_tokens": 0}),
    f"context limit of {CONTEXT}": ([1] * 10, {"max_tokens": CONTEXT - 9}),
    "timeout": ([1], {"timeout": "soon"}),
    "priority": ([1], {"priority": 0.5}),
}


def test_bad_requests_are_refused(new_host):
    decoder = decoder_on(new_host())
    for words, (prompt, options) in BAD_REQUESTS.items():
        with refused(Status.INVALID_VALUE, words):
            decoder.start(prompt, **options)
    assert decoder.running == 0


@either_cache
def test_past_the_memory_a_request_waits_or_is_refused(new_host, gate, kind):
    host, decoder = tight_decoder(new_host, kind, 128, max_queue=2)
    with refused(Status.NO_DEVICE_MEMORY, "can cache"):
        decoder.start([1], max_tokens=CONTEXT - 1)
    hold(gate, host)
    order = []
    generations = [decoder.start(prompt_of(62), max_tokens=5, priority=priority) for priority in (5, 5, 0)]
    for index, generation in enumerate(generations):
        generation.add_done_callback(lambda _, index=index: order.append(index))
    assert (decoder.running, decoder.waiting) == (1, 2)
    with refused(Status.NO_DEVICE_RESOURCES, "max_queue is 2"):
        decoder.start(prompt_of(62), max_tokens=5, priority=5)
    gate.open()
    assert [list(each) for each in generations] == [oracle(kind).greedy(prompt_of(62), 5)] * 3
    wait_for(lambda: len(order) == 3)
    assert (order, host.devices[0].state_bytes) == ([0, 2, 1], 0)


@pytest.mark.slow
def test_generations_that_outgrow_the_memory_take_turns_and_lose_nothing(new_host, gate):
    host, decoder = tight_decoder(new_host, "packed", 9 * 64)
    hold(gate, host)
    generations = [decoder.start(prompt_of(2, seed)) for seed in range(2)]
    assert decoder.running == 2
    gate.open()
    wait_for(lambda: decoder.waiting or generations[0].done)
    assert decoder.waiting == 1
    for seed, generation in enumerate(generations):
        text = list(generation)
        assert len(text) == CONTEXT - 2
        assert text[-3:] == oracle().greedy(prompt_of(2, seed) + text[:-3], 3)


@either_cache
def test_cancelling_or_leaving_frees_the_cache(new_host, kind):
    host = new_host()
    decoder = decoder_on(host, kind)
    cancelled, left = decoder.start([1]), decoder.start([2])
    cancelled.cancel()
    assert next(iter(left)) == oracle(kind).greedy([2], 1)[0]
    for generation in (cancelled, left):
        assert generation.wait(PATIENCE)
        assert generation.error.status == Status.CANCELLED
    assert (host.devices[0].state_bytes, decoder.running) == (0, 0)


def test_a_timeout_holds_in_the_queue_and_in_the_line(new_host, gate):
    host, decoder = tight_decoder(new_host, "packed", 256)
    hold(gate, host)
    first = decoder.start([1], max_tokens=200, timeout=PATIENCE)
    for generation in (decoder.start([1], max_tokens=count, timeout=0.02) for count in (200, 1)):
        with refused(Status.DEADLINE_EXCEEDED, "0.02 s"):
            list(generation)
    assert not first.done


def test_a_full_queue_refuses_only_new_generations(new_host, gate):
    host = new_host(max_queue=1)
    decoder = decoder_on(host)
    hold(gate, host)
    first = decoder.start([1], max_tokens=30)
    with refused(Status.NO_DEVICE_RESOURCES, "max_queue is 1"):
        decoder.start([2], max_tokens=30)
    decoder.network.lane.max_queue = 0
    gate.open()
    assert (len(list(first)), decoder.running) == (30, 0)


@pytest.fixture
def before_attention(monkeypatch):
    """Has a function called with each packed attention's inputs."""

    def patch(function):
        original = record.find_operator(record.PRIVATE, "PackedAttention")

        @functools.wraps(original.kernels[1])
        def kernel(*inputs, **attributes):
            function(*inputs)
            return original.kernels[1](*inputs, **attributes)

        changed = dataclasses.replace(original, kernels={1: kernel})
        monkeypatch.setitem(record._OPERATORS, (record.PRIVATE, "PackedAttention"), changed)

    return patch


def test_a_failed_step_ends_only_the_generation_at_fault(new_host, gate, before_attention):
    def fail(q, k, v, offsets, cache, pages, past, *_):
        if 33 in past:
            raise FoxfireError(Status.INVALID_VALUE, "a bad token")

    before_attention(fail)
    host = new_host()
    decoder = decoder_on(host)
    hold(gate, host)
    bad, good = decoder.start(prompt_of(30), max_tokens=9), decoder.start([7], max_tokens=9)
    gate.open()
    with refused(Status.INVALID_VALUE, "a bad token"):
        list(bad)
    assert (bad.tokens, list(good)) == (oracle().greedy(prompt_of(30), 4), oracle().greedy([7], 9))


def test_a_cancelled_generation_keeps_its_pages_while_its_batch_writes_them(new_host, gate, before_attention):
    computing, may_go_on = threading.Event(), threading.Event()
    before_attention(lambda *_: (computing.set(), may_go_on.wait(PATIENCE)))
    host = new_host()
    decoder = decoder_on(host)
    hold(gate, host)
    cancelled, other = decoder.start([1], max_tokens=3), decoder.start([7], max_tokens=3)
    gate.open()
    assert computing.wait(PATIENCE)
    cancelled.cancel()
    assert decoder.running == 2
    may_go_on.set()
    assert list(other) == oracle().greedy([7], 3)
    assert (cancelled.tokens, cancelled.error.status) == ([], Status.CANCELLED)


def test_each_token_is_a_run_in_the_trace(new_host):
    trace = Trace()
    list(decoder_on(new_host()).start([1, 2], max_tokens=3, trace=trace))
    assert [span.name for span in trace.spans].count("run") == 3


@either_cache
def test_releasing_waits_for_what_was_admitted(new_host, kind):
    host = new_host()
    decoder, released = decoder_on(host, kind), threading.Event()
    generation = decoder.start([1], max_tokens=20)
    decoder.release_then(released.set)
    with refused(Status.INVALID_GRAPH, "released"):
        decoder.start([1], max_tokens=1)
    assert released.wait(PATIENCE)
    assert (len(generation.tokens), host.devices[0].used_bytes, host.devices[0].idle_bytes) == (20, 0, 0)


@pytest.mark.parametrize("how", ["the host closes", "all are cancelled"])
def test_a_long_line_ends_at_once(new_host, gate, how):
    host, decoder = tight_decoder(new_host, "packed", 64)
    hold(gate, host)
    generations = [decoder.start([1], max_tokens=60) for _ in range(250)]
    if how == "the host closes":
        decoder.network.lane.closed = True
        decoder.network.cancel_runs()
    else:
        decoder.cancel_all()
    assert all(each.error for each in generations)
    assert (decoder.running, decoder.waiting, host.devices[0].state_bytes) == (0, 0, 0)


def test_a_mixed_load_on_little_memory(new_host):
    host, decoder = tight_decoder(new_host, "packed", 400)
    choose, base, jobs = random.Random(0), prompt_of(200), []
    for index in range(60):
        prompt = base[: choose.randrange(200)] + prompt_of(choose.randrange(1, 70), index % 3)
        jobs.append((prompt, decoder.start(prompt, max_tokens=3)))
        if choose.random() < 0.3:
            choose.choice(jobs)[1].cancel()
        if choose.random() < 0.3:
            choose.choice(jobs)[1].wait(PATIENCE)
    for prompt, generation in jobs:
        assert generation.wait(PATIENCE)
        assert generation.tokens == oracle().greedy(prompt, len(generation.tokens))
        assert generation.finish_reason or generation.error.status == Status.CANCELLED
    assert (host.devices[0].state_bytes, decoder.running, decoder.waiting) == (0, 0, 0)
