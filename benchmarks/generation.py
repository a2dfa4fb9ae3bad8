"""Tokens a second through /v1/completions, beside onnxruntime-genai in this process, on SmolLM2-135M in 4 bits.

Each round has new prompts. A prompt is timed by a request for one token. New tokens are timed by streaming more for the
same prompt, which the server has cached by then, as the peer has.
"""

import argparse
import itertools
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime_genai as genai
from tokenizers import Tokenizer

from benchmarks.common import Timings, against, hardware, markdown_table, wait_until_idle
from benchmarks.models import DECODERS
from benchmarks.models.inputs import passage
from benchmarks.runners import WrongAnswer
from tests.support.server import Server

NEW_TOKENS = 48
CALLERS = 8
PEER = "onnxruntime-genai"


class Pace(NamedTuple):
    """Seconds for each token."""

    prompt: float
    new: float


class Peer:
    def __init__(self, folder: Path, threads: int) -> None:
        genai.disable_telemetry_events()
        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self._model = genai.Model(config)

    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=len(prompt) + count, min_length=len(prompt) + count, do_sample=False)
        generator = genai.Generator(self._model, parameters)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def pace(self, prompt: list[int]) -> Pace:
        start = time.perf_counter()
        first, *_, last = (time.perf_counter() for _ in self.tokens(prompt, NEW_TOKENS + 1))
        return Pace((first - start) / len(prompt), (last - first) / NEW_TOKENS)


class Foxfire:
    def __init__(self, server: Server, name: str) -> None:
        self._server, self._name = server, name

    def events(self, prompt: list[int], count: int) -> list[dict[str, Any]]:
        """The last has the usage."""
        request = {"model": self._name, "prompt": prompt, "max_tokens": count, "temperature": 0, "stream": True}
        reply = self._server.request("POST", "/v1/completions", request | {"stream_options": {"include_usage": True}})
        if reply.status != 200:
            raise WrongAnswer(reply.body.decode())
        return [json.loads(line[6:]) for line in reply.body.splitlines() if line.startswith(b"data: {")]

    def pace(self, prompts: Sequence[list[int]]) -> Pace:
        """With a caller for each prompt."""
        with ThreadPoolExecutor(len(prompts)) as callers:

            def timed(count: int) -> tuple[float, list[dict[str, Any]]]:
                start = time.perf_counter()
                usages = list(callers.map(lambda prompt: self.events(prompt, count)[-1]["usage"], prompts))
                return time.perf_counter() - start, usages

            seconds, usages = timed(1)
            computed = sum(each["prompt_tokens"] - each["prompt_tokens_details"]["cached_tokens"] for each in usages)
            new_seconds, usages = timed(NEW_TOKENS)
        return Pace(seconds / computed, new_seconds / sum(each["completion_tokens"] for each in usages))


class Prompts:
    """Stretches of prose, each of which starts with a token of its own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._prose = tokenizer.encode(passage()).ids
        self._first_tokens = itertools.count(1000)

    def new(self, length: int) -> list[int]:
        first = next(self._first_tokens)
        return [first, *np.resize(np.roll(self._prose, 7 * first), length - 1).tolist()]


def check_text(ours: Foxfire, peer: Peer, tokenizer: Tokenizer) -> None:
    """Both round their activations, so the prompt is one that leaves no doubt."""
    prompt = tokenizer.encode("1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,").ids
    text = "".join(choice["text"] for event in ours.events(prompt, 12) for choice in event["choices"])
    if text != (expected := tokenizer.decode(list(peer.tokens(prompt, 12)))):
        raise WrongAnswer(f"Foxfire wrote {text!r}, and {PEER} {expected!r}")


def measure(threads: int, contexts: Sequence[int], rounds: int) -> list[list[object]]:
    folder = DECODERS["smollm2-int4"].path.parent
    tokenizer, peer = Tokenizer.from_file(str(folder / "tokenizer.json")), Peer(folder, threads)
    prompts = Prompts(tokenizer)
    cases: dict[tuple[str, int, float], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with Server(folder, "--threads", threads) as server:
        ours = Foxfire(server, folder.name)
        check_text(ours, peer, tokenizer)
        for context, _ in itertools.product(contexts, range(rounds)):
            prompt = prompts.new(context)
            theirs = peer.pace(prompt)
            wait_until_idle()
            alone = ours.pace([prompt])
            found = {("new tokens", 1.1): (alone.new, theirs.new), ("the prompt", 1.5): (alone.prompt, theirs.prompt)}
            if context == min(contexts):
                together = ours.pace([prompts.new(context) for _ in range(CALLERS)])
                found[f"new tokens, {CALLERS} callers", 2.5] = together.new, theirs.new
            for (case, target), paces in found.items():
                for runner, pace in zip(("foxfire", PEER), paces, strict=True):
                    cases[case, context, target][runner].append(pace)
    rows: list[list[object]] = []
    for (case, context, target), paces in sorted(cases.items()):
        timings = Timings(paces)
        rates, ratio = [f"{1 / timings.seconds(runner):.0f}" for runner in paces], timings.ratio(PEER, "foxfire")
        rows.append([case, context, threads, *rates, f"{ratio:.2f}", against(ratio, at_least=target)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 1024])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rows = [row for threads in arguments.threads for row in measure(threads, arguments.contexts, arguments.rounds)]
    print(hardware(), end="\n\n")
    print(markdown_table(["case", "context", "threads", "tokens/s", f"{PEER}'s", "ratio", "target"], rows))


if __name__ == "__main__":
    main()
