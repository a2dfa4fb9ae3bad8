"""The stock `openai` client against a server."""

import html
import json
import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.support.collector import Collector
from tests.support.decoders import CONTEXT, Oracle
from tests.support.hub import Hub
from tests.support.server import Server, wait_until
from tests.support.texts import (
    END,
    SCRIPT,
    START,
    babbler,
    decoder_files,
    embedder_files,
    reciter,
    reranker_files,
    token_vectors,
    unit_means,
    word_ids,
    write,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on its own completions.

HELLO = [{"role": "user", "content": "hi"}]
UNPOOLED = {"modules.json": None, "1_Pooling/config.json": None}
ENDLESS = {"model": "reciter", "prompt": ".", "max_tokens": CONTEXT - 1, "temperature": 0, "stream": True}
AUTHORIZED = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {"embedder": embedder_files(), "reranker": reranker_files()}
    folders |= dict.fromkeys(("unpooled", "told"), embedder_files() | UNPOOLED)
    folders |= {"babbler": decoder_files(babbler()), "reciter": decoder_files(reciter())}
    folders["plain"] = {"model.onnx": reranker_files()["model.onnx"]}
    for name, files in folders.items():
        write(root / name, files)
    options = ["--pooling", "told=cls", "--pooling", "tolld=cls", "--normalize", "owner/absent=true"]
    with Server(root, "--device", "interpreter", *options, "--load-token", "secret") as server:
        yield server


def connect(server, key="secret"):
    return openai.OpenAI(base_url=f"http://{server.http}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


def assert_vectors(answer, expected):
    assert [each.index for each in answer.data] == list(range(len(expected)))
    np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=2e-5)


def test_an_option_for_no_model_is_named(server):
    assert [each["model"] for each in server.events("--pooling matches no model")] == ["tolld"]
    assert [each["model"] for each in server.events("--normalize matches no model")] == ["owner/absent"]


def test_the_status_page_shows_text_requests_that_work(server):
    page = server.request("GET", "/", headers=AUTHORIZED).body.decode()
    paths = {}
    for command in re.findall("<pre>(curl [^<]*/v1/[^<]*)</pre>", page):
        _, url, *_, body = shlex.split(html.unescape(command))
        path = paths[json.loads(body)["model"]] = url.removeprefix(f"http://{server.http}")
        assert server.request("POST", path, body.encode(), AUTHORIZED).status == 200
    completers = dict.fromkeys(("babbler", "reciter"), "/v1/completions")
    assert paths == completers | dict.fromkeys(("embedder", "told"), "/v1/embeddings") | {"reranker": "/v1/rerank"}


def test_the_models(client):
    tasks = {"babbler": "completions", "embedder": "embeddings", "reciter": "completions", "reranker": "rerank"}
    assert {each.id: each.task for each in client.models.list()} == tasks | {"told": "embeddings", "unpooled": None}
    assert client.models.retrieve("embedder").max_model_len == 12
    with pytest.raises(openai.NotFoundError, match="the text models are: babbler, embedder") as refusal:
        client.embeddings.create(model="owner/other", input="a")
    assert refusal.value.code == "model_not_found"


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 8, "user": "x"}])
def test_embeddings(client, options):
    texts = ["a b c", "d"]
    forms = [(texts, texts), ("d", ["d"]), (word_ids("d"), ["d"]), ([word_ids(each) for each in texts], texts)]
    for given, meant in forms:
        answer = client.embeddings.create(model="embedder", input=given, **options)
        assert_vectors(answer, unit_means(*meant))
        assert answer.usage.total_tokens == sum(len(word_ids(each)) for each in meant)


def test_a_large_request_counts_once(client, server):
    names = ("nv_inference_request_success", "nv_inference_count")
    before = [server.metric(name, model="embedder") for name in names]
    answer = client.embeddings.create(model="embedder", input=["a b", "c"] * 300)
    assert_vectors(answer, np.tile(unit_means("a b", "c"), (300, 1)))
    assert [server.metric(name, model="embedder") for name in names] == [before[0] + 1, before[1] + 600]


def test_pooling_comes_from_the_option_or_nowhere(client):
    assert_vectors(client.embeddings.create(model="told", input="a"), [token_vectors("a")[0][0]])
    with pytest.raises(openai.BadRequestError, match="do not say how to pool"):
        client.embeddings.create(model="unpooled", input="a")


def assert_serves_tensors(server, name):
    given = {"input_ids": word_ids("a"), "attention_mask": [1, 1, 1]}
    inputs = [{"name": key, "datatype": "INT64", "shape": [1, 3], "data": data} for key, data in given.items()]
    outputs = server.request("POST", f"/v2/models/{name}/infer", {"inputs": inputs}).json()["outputs"]
    assert [each["name"] for each in outputs] == ["pooler_output", "last_hidden_state"]
    np.testing.assert_allclose(outputs[1]["data"], token_vectors("a")[0].ravel(), atol=2e-5)


@pytest.mark.parametrize("name", ["embedder", "unpooled"])
def test_open_inference_sees_the_model_as_written(server, name):
    assert_serves_tensors(server, name)


def test_reranking(server):
    request = {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "return_documents": True}
    expected = [{"index": 1, "relevance_score": pytest.approx(0.5), "document": {"text": "c"}}]
    for named in ({"model": "reranker"}, {}):
        assert server.request("POST", "/v1/rerank", request | named).json()["results"] == expected


def test_greedy_text_among_other_callers(client):
    oracle = Oracle(babbler())

    def check(length):
        messages = [{"role": "user", "content": "x" * length}]
        answer = client.chat.completions.create(model="babbler", messages=messages, max_tokens=6, temperature=0)
        prompt = [START, *b"user:", *b"x" * length, END, START, *b"assistant:"]
        expected = bytes(oracle.greedy(prompt, 6)).decode(errors="replace")
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected, "length")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 6)

    with ThreadPoolExecutor(9) as callers:
        list(callers.map(check, range(1, 90, 10)))


def test_a_seed_repeats_a_sample(client):
    def sample(**options):
        return [each.text for each in client.completions.create(model="babbler", prompt="a", n=2, **options).choices]

    first = sample(seed=-1, temperature=2)
    assert first == sample(seed=-1, temperature=2) != sample(seed=7, temperature=2)
    assert first[0] != first[1]
    assert sample(top_p=0) == sample(temperature=0)


def test_a_stream_has_whole_characters_and_ends_with_its_usage(client):
    options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model="reciter", messages=HELLO, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert [each.delta.content for each in choices] == ["", *SCRIPT, None]
    assert [each.finish_reason for each in choices] == [None] * (len(SCRIPT) + 1) + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], len(SCRIPT.encode()) + 1)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "😀 ST"}, "né€", "stop"),
        ({"stop": ["STOPS", "!?"], "max_tokens": 30}, SCRIPT, "stop"),
        ({"max_tokens": 3}, "né", "length"),
    ],
)
def test_how_a_completion_ends(client, options, text, reason):
    request = {"model": "reciter", "prompt": "so:", "temperature": 0, **options}
    (whole,) = client.completions.create(**request).choices
    pieces = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert (whole.text, whole.finish_reason) == (text, reason)
    assert ("".join(each.text for each in pieces), pieces[-1].finish_reason) == (text, reason)


def test_what_asks_for_nothing_is_taken(client):
    options = {"model": "reciter", "temperature": 0, "max_completion_tokens": 3, "max_tokens": None, "stop": None}
    options |= {"n": 1, "frequency_penalty": 0.0, "logprobs": False, "tools": [], "response_format": {"type": "text"}}
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    first = client.chat.completions.create(messages=parts, **options)
    said = first.choices[0].message
    second = client.chat.completions.create(messages=[*HELLO, said, *HELLO, said.model_dump(), *HELLO], **options)
    assert (first.usage.prompt_tokens, second.choices[0].message.content) == (20, "né")


CHAT, COMPLETE, EMBED = "chat/completions", "completions", "embeddings"
GOOD = {
    CHAT: {"model": "reciter", "messages": HELLO},
    COMPLETE: {"model": "reciter", "prompt": ":"},
    EMBED: {"model": "embedder", "input": "a"},
    "rerank": {"model": "reranker", "query": "a", "documents": ["b"]},
}
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSALS = {
    "tools": (CHAT, {"tools": [{"type": "function"}]}, "'tools' is not supported"),
    "tools in a stream": (CHAT, {"tools": [{}], "stream": True}, "'tools' is not supported"),
    "a format": (CHAT, {"response_format": {"type": "json_object"}}, "'response_format' is not supported"),
    "a penalty": (CHAT, {"presence_penalty": 0.5}, "'presence_penalty' is not supported other than as 0"),
    "an unknown field": (CHAT, {"temprature": 0}, "'temprature' is not supported"),
    "a picture": (CHAT, {"messages": PICTURE}, "'image_url' is not supported"),
    "a tool's message": (CHAT, {"messages": [{"role": "tool", "content": ""}]}, "the role 'tool'"),
    "no messages": (CHAT, {"messages": []}, "one or more"),
    "a temperature": (CHAT, {"temperature": "0"}, "'temperature' must be a number"),
    "too many to come": (CHAT, {"max_tokens": CONTEXT}, f"limit of {CONTEXT} tokens"),
    "a huge message": (CHAT, {"messages": [{"role": "user", "content": "a" * 10**6}]}, f"limit of {CONTEXT} tokens"),
    "logprobs of 0": (COMPLETE, {"logprobs": 0}, "'logprobs' is not supported"),
    "a huge prompt": (COMPLETE, {"prompt": [1] * 10**5}, f"limit of {CONTEXT} tokens"),
    "an empty prompt": (COMPLETE, {"prompt": ""}, "prompt"),
    "a negative id": (EMBED, {"input": [-1]}, "token ids from 0 to 19"),
    "half a character": (EMBED, {"input": "\ud83d"}, "surrogate"),
    "no input": (EMBED, {"input": []}, "not empty"),
    "a long text": (EMBED, {"input": "a " * 10**6}, "limit of 12 tokens"),
    "many texts": (EMBED, {"input": ["a"] * 2049}, "the limit is 2048"),
    "dimensions": (EMBED, {"dimensions": 4}, "'dimensions' is not supported"),
    "another task": (EMBED, {"model": "reciter"}, "is for completions and chat"),
    "no tokenizer": (EMBED, {"model": "plain"}, "has no tokenizer.json"),
    "one document": ("rerank", {"documents": "b"}, "'documents' must be an array"),
}


@pytest.mark.parametrize(("route", "changes", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal(server, route, changes, message):
    reply = server.request("POST", f"/v1/{route}", GOOD[route] | changes)
    error = reply.json()["error"]
    assert (reply.status, error["type"]) == (400, "invalid_request_error")
    assert set(error) == {"message", "type", "param", "code"}
    assert message in error["message"]


def test_a_client_that_leaves_ends_its_generations(client, server):
    def tokens():
        return server.metric("nv_inference_exec_count", model="reciter")

    before = tokens()
    with client.completions.create(**ENDLESS, n=32) as stream:
        next(stream)
    wait_until(lambda: server.metric("nv_inference_request_failure", model="reciter", reason="CANCELED"))
    # An unload waits for every generation, and the counters go on after a reload.
    assert server.request("POST", "/v2/repository/models/reciter/load", {}, AUTHORIZED).status == 200
    assert 0 < tokens() - before < CONTEXT - 1


def test_unloading_lets_a_generation_finish(client, server):
    with client.completions.create(**ENDLESS | {"max_tokens": 100}) as stream:
        first = next(stream)
        assert server.request("POST", "/v2/repository/models/reciter/unload", {}, AUTHORIZED).status == 200
        assert "".join(chunk.choices[0].text for chunk in (first, *stream)) == "." * 100
    with pytest.raises(openai.APIStatusError, match="unloaded"):
        client.completions.create(**ENDLESS)
    assert server.request("POST", "/v2/repository/models/reciter/load", {}, AUTHORIZED).status == 200


def test_a_converted_model_from_the_hub_pools_as_its_original(tmp_path):
    def repository(name, files):
        folder = write(tmp_path / name, files)
        return {"main": {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}}

    files = embedder_files()
    converted = {"onnx/model.onnx": files.pop("model.onnx"), "tokenizer.json": files.pop("tokenizer.json")}
    converted["config.json"] = {"_name_or_path": "owner/original"}
    with Hub(repository("converted", converted), original=repository("original", files)) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "cache"}
        arguments = ("hf://owner/tiny", "--device", "interpreter", "--infer-token", "secret")
        with Server(*arguments, env=env) as server, connect(server) as client, connect(server, "wrong") as stranger:
            assert client.models.retrieve("owner/tiny").id == "tiny"
            assert_vectors(client.embeddings.create(model="owner/tiny", input="a b"), unit_means("a b"))
            with pytest.raises(openai.AuthenticationError) as refusal:
                stranger.embeddings.create(model="tiny", input="a")
            assert refusal.value.type == "authentication_error"


@pytest.mark.slow
def test_without_the_extra_tensors_are_still_served(tmp_path):
    write(tmp_path / "hidden", {"tokenizers.py": "raise ImportError"})
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "hidden"), *sys.path])}
    with Server(write(tmp_path / "embedder", embedder_files()), "--device", "interpreter", env=env) as server:
        assert_serves_tensors(server, "model")
        assert "extra 'text'" in server.request("POST", "/v1/embeddings", GOOD[EMBED]).json()["error"]["message"]


@pytest.mark.slow
def test_every_step_joins_the_trace_of_its_caller(tmp_path):
    trace_id = "0af7651916cd43dd8448eb211c80319c"
    folder = write(tmp_path / "reciter", decoder_files(reciter()))
    with Collector() as collector:
        with Server(folder, "--device", "interpreter", "--otel-endpoint", collector.url) as server:
            headers = {"traceparent": f"00-{trace_id}-b7ad6b7169203331-01"}
            assert server.request("POST", "/v1/completions", ENDLESS | {"max_tokens": 5}, headers).status == 200
        joined = [span for span in collector.spans if span.trace_id.hex() == trace_id]
    assert sum(span.parent_span_id.hex() == "b7ad6b7169203331" for span in joined) == 5
