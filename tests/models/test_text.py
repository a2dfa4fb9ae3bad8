"""The text routes answer as PyTorch and `transformers` do."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.models import DECODERS, ENCODERS
from benchmarks.models.inputs import SENTENCES, passage
from tests.support.server import Server

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]

TEXTS = [*SENTENCES, "", " Crème brûlée, 東京 😀\n", passage() * 2]


@pytest.fixture(scope="module")
def client():
    import openai

    models = (*ENCODERS.values(), DECODERS["smollm2-float32"])
    with (
        Server(*(each.path.parent for each in models)) as server,
        openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="unused", max_retries=0) as client,
    ):
        yield client


def by_pytorch(repo, kind, limit, *texts):
    """The first output, and the mask."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    feed = tokenizer(*texts, padding=True, truncation=True, max_length=limit, return_tensors="pt")
    with torch.no_grad():
        return getattr(transformers, kind).from_pretrained(repo)(**feed)[0].numpy(), feed["attention_mask"].numpy()


def test_embeddings(client):
    hidden, mask = by_pytorch("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", 256, TEXTS)
    sums = (hidden * mask[..., None]).sum(1)
    answer = client.embeddings.create(model="minilm-embedder", input=TEXTS, extra_body={"truncate": True})
    expected = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    np.testing.assert_allclose([each.embedding for each in answer.data], expected, rtol=0, atol=1e-3)
    assert answer.usage.total_tokens == mask.sum()


def test_scores(client):
    query, repo = "Why was the road shut?", "cross-encoder/ms-marco-MiniLM-L6-v2"
    logits, _ = by_pytorch(repo, "AutoModelForSequenceClassification", 512, [query] * len(TEXTS), TEXTS)
    request = {"model": "minilm-reranker", "query": query, "documents": TEXTS, "truncate": True}
    results = client.post("/rerank", cast_to=object, body=request)["results"]
    order = [each["index"] for each in results]
    assert order == np.argsort(-logits[:, 0]).tolist()
    np.testing.assert_allclose([each["relevance_score"] for each in results], logits[order, 0], rtol=0, atol=1e-3)


def test_chat_alone_and_among_eight_others(client):
    import transformers

    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo, padding_side="left")
    turns = [("system", "Be brief."), ("user", "Hi 😀"), ("assistant", "Hello."), ("user", "What is 2 + 2?")]
    chats = [[{"role": role, "content": content} for role, content in turns]]
    chats += [[{"role": "user", "content": each}] for each in SENTENCES]
    feed = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype="float32")
    answers = model.generate(**feed, max_new_tokens=12, do_sample=False)[:, feed["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    expected = list(zip(texts, feed["attention_mask"].sum(1).tolist(), strict=True))

    def ask(messages):
        answer = client.chat.completions.create(
            model="smollm2-float32", messages=messages, max_tokens=12, temperature=0
        )
        return answer.choices[0].message.content, answer.usage.prompt_tokens

    assert ask(chats[0]) == expected[0]
    with ThreadPoolExecutor(len(chats)) as callers:
        assert list(callers.map(ask, chats)) == expected
