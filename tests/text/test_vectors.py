"""Embeddings and scores in process and from the command line, and the files that say how to compute them."""

import json
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.special import expit

from foxfire import FoxfireError
from foxfire.text import TextModel
from foxfire_server.cli import main
from tests.support.texts import MODULES, embedder_files, reranker_files, token_vectors, unit_means, word_ids, write

TEXTS = ["a b c d e f g h i j", "k", "", "l m n"]
POOLING = "1_Pooling/config.json"
POOLINGS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / np.sqrt(len(x)),
    "weightedmean": lambda x: np.average(x, 0, np.arange(len(x)) + 1),
    "lasttoken": lambda x: x[-1],
}


def embedder(folder, changes=(), device="interpreter", **options):
    return TextModel(write(folder, embedder_files() | dict(changes)), devices=[device], **options)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-5)


def test_every_pooling_ignores_the_padding(tmp_path, backend):
    changes = {POOLING: {"pooling_mode": list(POOLINGS)}, "modules.json": MODULES[:2]}
    with embedder(tmp_path, changes, backend) as model:
        expected = [np.concatenate([pool(each) for pool in POOLINGS.values()]) for each in token_vectors(*TEXTS)]
        assert_close(model.embed(TEXTS), expected)


def test_the_files_decide_and_options_overrule_them(tmp_path):
    with embedder(tmp_path) as model:
        assert (model.task, model.limit) == ("embeddings", 12)
        assert_close(model.embed(TEXTS * 20), unit_means(*TEXTS * 20))
        assert_close(model.embed("k"), unit_means("k")[0])
        assert_close(model.embed([word_ids("k")]), unit_means("k"))
    with embedder(tmp_path, pooling="cls", normalize=False) as model:
        assert_close(model.embed("k"), token_vectors("k")[0][0])


def test_a_long_text_is_cut_only_on_request(tmp_path):
    with embedder(tmp_path) as model:
        for text in (TEXTS[0] + " k", TEXTS[0] + " k" * 10**7):
            with pytest.raises(FoxfireError, match="input 1 is longer than the model's limit of 12 tokens"):
                model.embed(["a", text])
            assert_close(model.embed([text], truncate=True), unit_means(TEXTS[0]))
        assert_close(model.embed(["a" + " " * 5000 + "b"]), unit_means("a b"))
        with pytest.raises(FoxfireError, match="characters, and the model's limit is 12 tokens"):
            model.embed(["a" + " " * 10**6 + "b"])


def test_a_prompt_that_the_pooling_leaves_out(tmp_path):
    changes = {POOLING: {"pooling_mode": "mean", "include_prompt": False}}
    changes["config_sentence_transformers.json"] = {"prompts": {"query": "o p "}}
    with embedder(tmp_path, changes, normalize=False) as model:
        assert_close(model.embed("a b", prompt_name="query"), token_vectors("o p a b")[0][3:].mean(0))
        assert_close(model.embed("a b"), token_vectors("a b")[0].mean(0))
        with pytest.raises(FoxfireError, match="'passage' is unknown; the model has 'query'"):
            model.embed("a", prompt_name="passage")


def test_a_dense_module(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(3, 8)).astype("<f4")
    header = json.dumps({"linear.weight": {"dtype": "F32", "shape": [3, 8], "data_offsets": [0, 96]}}).encode()
    changes = {
        "modules.json": [*MODULES[:2], {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}],
        "2_Dense/config.json": {"bias": False, "activation_function": "torch.nn.modules.activation.Tanh"},
        "2_Dense/model.safetensors": len(header).to_bytes(8, "little") + header + matrix.tobytes(),
    }
    with embedder(tmp_path, changes) as model:
        assert_close(model.embed("a b"), np.tanh(matrix @ token_vectors("a b")[0].mean(0)))


BAD_FILES = {
    "no pooling": ({POOLING: None, "modules.json": None}, "do not say how to pool"),
    "pooling is lost": ({POOLING: None}, "1_Pooling/config.json, which is missing"),
    "no mode is on": ({POOLING: {"pooling_mode_mean_tokens": False}}, "must be among"),
    "a misspelt mode": ({POOLING: {"pooling_mode_mean": True}}, "'pooling_mode_mean' is none of"),
    "a switch in quotes": ({POOLING: {"pooling_mode_cls_token": "false"}}, "must be true or false"),
    "an unknown module": ({"modules.json": [*MODULES, {"type": "a.Router", "path": "3"}]}, "'Router' is not supported"),
    "a path that leaves": ({"modules.json": [{"type": "Pooling", "path": "../x"}]}, "inside the model's folder"),
    "broken JSON": ({"config.json": '{"a": '}, "config.json: "),
    "a broken tokenizer": ({"tokenizer.json": "{}"}, "tokenizer.json: "),
    "no tokenizer": ({"tokenizer.json": None}, "has no tokenizer.json"),
}


@pytest.mark.parametrize(("changes", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_nothing_is_guessed(tmp_path, changes, message):
    with pytest.raises(FoxfireError, match=message):
        embedder(tmp_path, changes)


def test_the_tokenizer_of_another_model_is_not_taken(tmp_path):
    write(tmp_path, embedder_files())
    with pytest.raises(FoxfireError, match=r"has no tokenizer\.json"):
        embedder(tmp_path / "other", {"tokenizer.json": None})


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(FoxfireError, match="install Foxfire with its extra 'text'"):
        embedder(tmp_path)


def test_scores(tmp_path):
    with TextModel(write(tmp_path, reranker_files()), devices=["interpreter"]) as model:
        # [CLS] a [SEP] is 9; b is 5, c 6, p 19, and the last [SEP] 3.
        ranked = model.rerank("a", ["b", "p c", "c", "b"])
        assert [each.index for each in ranked] == [1, 2, 0, 3]
        assert_close([each.relevance_score for each in ranked], expit([1.9, 0, -0.1, -0.1]))
        assert model.rerank("a", []) == []
        with pytest.raises(FoxfireError, match="the query with document 0 is longer than the model's limit of 8"):
            model.rerank("a", ["b b b b p"])
        assert_close(model.rerank("a", ["b b b b p"], truncate=True), [(0, expit(1.4))])
        with pytest.raises(FoxfireError, match="is for reranking, not for embeddings"):
            model.embed("a")
    write(tmp_path, {"config.json": {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}})
    with TextModel(tmp_path, devices=["interpreter"]) as model:
        assert_close(model.rerank("a", ["b", "p c"], top_n=1), [(1, 1.9)])


def test_the_commands(tmp_path):
    def run(*arguments, stdin=None):
        result = CliRunner().invoke(main, [*map(str, arguments), "--device", "interpreter"], stdin)
        assert result.exit_code == 0, result.output
        return result.stdout

    vectors, scores = write(tmp_path / "e", embedder_files()), write(tmp_path / "r", reranker_files())
    printed = run("embed", vectors, "--json", stdin=b"\xef\xbb\xbfa b\r\n\r\nc\r\n")
    assert_close(json.loads(printed)["embeddings"], unit_means("a b", "c"))
    assert "1.0000" in run("embed", vectors, "a b", "c")
    assert run("rerank", scores, "a", "b", "c", "--top-n", 1).split()[-3:] == ["0.5000", "1", "c"]
