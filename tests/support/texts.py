"""Folders of tiny text models, with tokenizers whose ids can be worked out by hand."""

import itertools
import json

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.decoders import CONTEXT, tiny_decoder
from tests.support.encoders import POSITIONS, encoder
from tests.support.graphs import oracle_session, parse_model

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijklmnop"]
CLS, SEP = 2, 3
START, END = 256, 257  # After a token for each byte.
TEMPLATE = """{% for message in messages %}
{{ bos_token + message.role + ':' + message.content + eos_token }}{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"""
SCRIPT = "né€😀 STOP!"  # No byte comes twice.
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"path": "2_Normalize", "type": "sentence_transformers.models.Normalize"},
]


def write(folder, files):
    """Each file is given as bytes, text or what JSON can hold. None leaves it out."""
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            content = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def _tokenizer(special_ids, **parts):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = [{"id": id, "content": text, **flags} for text, id in special_ids.items()]
    absent = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder"))
    return {"version": "1.0", "added_tokens": added, **absent, **parts}


def word_tokenizer():
    """As BERT's. Like some published files, it has been left set to pad and to cut."""
    ids = {word: id for id, word in enumerate(WORDS)}
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    pad = {"pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    return _tokenizer(
        {word: ids[word] for word in WORDS[:4]},
        model={"type": "WordPiece", "vocab": ids, **pieces},
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor={"type": "BertProcessing", "cls": ["[CLS]", CLS], "sep": ["[SEP]", SEP]},
        padding={"strategy": {"Fixed": 16}, "direction": "Right", **pad},
        truncation={"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    )


def byte_tokenizer():
    """A byte's id is its value. As in GPT-2, the bytes that do not print are spelled as the characters from 256."""
    unprinted = [*range(33), *range(127, 161), 173]
    ids = {chr(256 + unprinted.index(byte) if byte in unprinted else byte): byte for byte in range(256)}
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model = {"type": "BPE", "vocab": ids, "merges": []}
    return _tokenizer({"<s>": START, "</s>": END}, model=model, pre_tokenizer=by_bytes, decoder=by_bytes)


def word_ids(text):
    return [CLS, *map(WORDS.index, text.split()), SEP]


def _bert():
    model = encoder(hidden=True)
    names = {"a": "input_ids", "b": "attention_mask", "y": "pooler_output", "hidden": "last_hidden_state"}
    for value in (*model.graph.input, *model.graph.output):
        value.name = names[value.name]
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return model


def embedder_files():
    """It takes the mean, and normalises."""
    return {
        "model.onnx": _bert().SerializeToString(),
        "tokenizer.json": word_tokenizer(),
        "config.json": {"max_position_embeddings": POSITIONS},
        "sentence_bert_config.json": {"max_seq_length": 12},
        "modules.json": MODULES,
        "1_Pooling/config.json": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
    }


def token_vectors(*texts):
    """Of each text alone, by ONNX Runtime."""
    session = oracle_session(_bert())
    feeds = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in (np.array([word_ids(t)]) for t in texts)
    ]
    return [session.run(["last_hidden_state"], feed)[0][0] for feed in feeds]


def unit_means(*texts):
    means = np.stack([each.mean(0) for each in token_vectors(*texts)])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def reranker_files():
    """A pair's logit is the sum of the second text's ids, with its [SEP], less that of the rest, over 10."""
    model = parse_model(
        """g (int64[N,L] input_ids, int64[N,L] attention_mask, int64[N,L] token_type_ids) => (float[N,1] logits) {
            signs = Gather(sign, token_type_ids) kept = Mul(input_ids, attention_mask) real = Cast<to=1>(kept)
            signed = Mul(real, signs) logits = ReduceSum(signed, along)
        }""",
        sign=np.array([-0.1, 0.1], np.float32),
        along=np.array([1]),
    )
    limit = {"model_max_length": 8}
    return {"model.onnx": model.SerializeToString(), "tokenizer.json": word_tokenizer(), "tokenizer_config.json": limit}


def babbler():
    return tiny_decoder(vocabulary=END + 1)


def reciter():
    """After a colon it says SCRIPT and ends, and after a full stop it says full stops for ever."""
    model = babbler()
    weights = {each.name: each for each in model.graph.initializer}
    table = np.random.default_rng(0).normal(0, 1000, weights["wte"].dims).astype(np.float32)
    head = np.zeros(weights["head"].dims, np.float32)
    said = [*b":", *SCRIPT.encode(), END]
    for token, following in [*itertools.pairwise(said), b".."]:
        head[:, following] = table[token] / 1000
    unheard = dict.fromkeys(("wo0", "wo1"), np.zeros(weights["wo0"].dims, np.float32))
    for name, values in {"wte": table, "head": head, **unheard}.items():
        weights[name].CopyFrom(numpy_helper.from_array(values, name))
    return model


def decoder_files(model: onnx.ModelProto):
    """In the layout of Optimum and transformers.js."""
    return {
        "onnx/model.onnx": model.SerializeToString(),
        "tokenizer.json": byte_tokenizer(),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE},
        "config.json": {"max_position_embeddings": CONTEXT, "eos_token_id": END},
    }
