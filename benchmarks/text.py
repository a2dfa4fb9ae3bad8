"""Reranking and embeddings on texts of mixed lengths, beside ONNX Runtime's padded batches."""

import argparse
import base64
import http.client
import json
import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer

from benchmarks import runners
from benchmarks.common import Timings, against, hardware, interleave, markdown_table
from benchmarks.models import ENCODERS
from benchmarks.models.inputs import SENTENCES, passage
from foxfire.dtypes import Array
from tests.support.server import Server

BATCH = 32
CALLERS = 16
ROUNDS = 5
PEER = "onnxruntime"


def tokenizer_of(model: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(model.with_name("tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def padded(rows: Sequence[Encoding]) -> runners.Feed:
    longest = max(len(row.ids) for row in rows)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([np.pad(getattr(row, field), (0, longest - len(row.ids))) for row in rows], np.int64)
        for name, field in fields.items()
    }


def padding_of(feeds: Sequence[runners.Feed]) -> float:
    masks = [feed["attention_mask"] for feed in feeds]
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.size for mask in masks)


def row(case: str, threads: int, feeds: Sequence[runners.Feed], timings: Timings, target: float) -> list[object]:
    texts, ratio = sum(len(feed["input_ids"]) for feed in feeds), timings.ratio(PEER, "foxfire")
    rates = [f"{texts / timings.seconds(runner):.0f}" for runner in ("foxfire", PEER)]
    return [case, threads, f"{padding_of(feeds):.0%}", *rates, f"{ratio:.2f}", against(ratio, at_least=target)]


def reranking(threads: int, rounds: int) -> list[object]:
    """A query with 32 passages, cut to lengths from 21 to 128 tokens."""
    model = ENCODERS["minilm-reranker"].path
    tokenizer, pairs = tokenizer_of(model), []
    lengths = np.random.default_rng(0).permutation(21 + 107 * np.linspace(0, 1, BATCH) ** 2.2)
    for index, length in enumerate(lengths):
        tokenizer.enable_truncation(round(length), strategy="only_second")
        pairs.append(tokenizer.encode("Why were the buses sent inland?", passage(index % len(SENTENCES))))
    feed = padded(pairs)
    ours, peer = (partial(make(model, threads), feed) for make in (runners.foxfire, runners.onnxruntime))
    runners.check_answer("reranking", ours()[0], peer()[0])
    return row("Session.run, a reranker", threads, [feed], interleave({"foxfire": ours, PEER: peer}, rounds=rounds), 3)


def mixed_texts(count: int) -> list[str]:
    """Their numbers of words are log-normal, as those of real queries and passages are."""
    rng, words = np.random.default_rng(0), passage().split()
    lengths = rng.lognormal(np.log(30), 0.55, count).clip(3, 120).astype(int)
    return [
        " ".join(words[start : start + length])
        for start, length in zip(rng.integers(0, 99, count), lengths, strict=True)
    ]


def embed_in_batches(run: runners.Runner, feeds: Sequence[runners.Feed]) -> Array:
    sums = np.concatenate([np.einsum("bsh,bs->bh", run(feed)[0], feed["attention_mask"].astype("f")) for feed in feeds])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def embed_through(connections: "queue.SimpleQueue[http.client.HTTPConnection]", name: str, text: str) -> Array:
    """As the openai client asks."""
    connection = connections.get()
    try:
        body = json.dumps({"model": name, "input": text, "encoding_format": "base64"}).encode()
        connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
        answer = json.loads(connection.getresponse().read())
    finally:
        connections.put(connection)
    if "data" not in answer:
        raise runners.WrongAnswer(f"the server refused a text: {answer}")
    return np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), np.float32)


def embeddings(threads: int, rounds: int) -> list[object]:
    """Each caller sends one text at a time. The peer runs in process, and its texts are tokenised beforehand."""
    model, texts = ENCODERS["minilm-embedder"].path, mixed_texts(4 * BATCH)
    rows = tokenizer_of(model).encode_batch(texts)
    feeds = [padded(rows[start : start + BATCH]) for start in range(0, len(rows), BATCH)]
    peer = partial(embed_in_batches, runners.onnxruntime(model, threads), feeds)
    with Server(model.parent, "--threads", threads) as server, ThreadPoolExecutor(CALLERS) as callers:
        connections: queue.SimpleQueue[http.client.HTTPConnection] = queue.SimpleQueue()
        for _ in range(CALLERS):
            connections.put(http.client.HTTPConnection(server.http, timeout=60))

        def ours() -> Array:
            return np.stack(list(callers.map(partial(embed_through, connections, model.parent.name), texts)))

        runners.check_answer("embeddings", ours(), peer())
        timings = interleave({"foxfire": ours, PEER: peer}, rounds=rounds)
        while not connections.empty():
            connections.get().close()
    return row(f"/v1/embeddings, {CALLERS} callers", threads, feeds, timings, 2.5)


CASES = {"reranking": reranking, "embeddings": embeddings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    rows = [CASES[case](threads, arguments.rounds) for case in arguments.cases for threads in arguments.threads]
    print(hardware(), end="\n\n")
    print(markdown_table(["case", "threads", "padding", "texts/s", f"{PEER}'s", "ratio", "target"], rows))


if __name__ == "__main__":
    main()
