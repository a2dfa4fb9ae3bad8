"""Chat templates, and tokens that become text."""

import json

import pytest
from click.testing import CliRunner

from foxfire import FoxfireError
from foxfire.text import TextModel
from foxfire.text.files import TextFiles
from foxfire.text.pieces import Detokenizer, StopStrings
from foxfire.text.templates import ChatTemplate
from foxfire.text.tokenizer import Tokenizer
from foxfire_server.cli import main
from tests.support.texts import SCRIPT, byte_tokenizer, decoder_files, reciter, write

MESSAGES = [{"role": "developer", "content": "<é>"}, {"role": "user", "content": "{{ 1 }}"}]
TEMPLATES = {
    "blocks leave no blanks": ("  {% for m in messages %}\n{{ m.role }};\n  {% endfor %}\n", "system;\nuser;\n"),
    "content stays text": ("{{ messages[1]['content'] }}", "{{ 1 }}"),
    "JSON is not escaped or sorted": ("{{ messages[0] | tojson }}", '{"role": "system", "content": "<é>"}'),
    "a model that knows the role": ("{{ messages[0].role == 'developer' }}", "True"),
    "break": ("{% for m in messages %}x{% break %}{% endfor %}", "x"),
    "the tag for training": ("{% generation %}x{% endgeneration %}", "x"),
    "variables": ("{{ eos_token }} {{ add_generation_prompt }} {{ tools is none }} {{ think }}", "</s> True True 0"),
}


def render(folder, source):
    write(folder, {"chat_template.jinja": source, "tokenizer_config.json": {"eos_token": "</s>"}})
    return ChatTemplate(TextFiles([folder], folder)).render(MESSAGES, {"think": 0}, 1000)


@pytest.mark.parametrize(("source", "expected"), TEMPLATES.values(), ids=TEMPLATES)
def test_a_template(tmp_path, source, expected):
    assert render(tmp_path, source) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "refused the messages: roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("\n{% if %}", "chat_template.jinja: line 2"),
    ],
)
def test_a_template_that_fails(tmp_path, source, message):
    with pytest.raises(FoxfireError, match=message):
        render(tmp_path, source)


def test_sentencepiece_keeps_its_spaces_and_characters(tmp_path):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256, "▁b": 257}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    file = byte_tokenizer() | {"added_tokens": [], "pre_tokenizer": None}
    file["model"] = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    file["decoder"] = {"type": "Sequence", "decoders": steps}
    decode = Tokenizer(TextFiles([write(tmp_path, {"tokenizer.json": file})], tmp_path)).decode
    tokens = [256, *"中文😀".encode(), 257, 256]
    for prompt, first in (([], "a"), ([257], " a"), ([*"文中".encode()], " a")):
        pieces = filter(None, map(Detokenizer(decode, prompt).add, tokens))
        assert list(pieces) == [first, "中", "文", "😀", " b", " a"]


STOPS = {
    "across pieces": ("END", ["aE", "N", "Db"], ["a", "", ""], True),
    "a false start is given back": ("END", ["aEN", "x"], ["a", "ENx"], False),
    "a start inside a false one": ("aab", ["a", "a", "a", "b"], ["", "", "a", ""], True),
    "the earliest of several": (["c", "b"], ["abc"], ["a"], True),
    "an empty one": ([""], ["a"], ["a"], False),
}


@pytest.mark.parametrize(("stop", "pieces", "expected", "found"), STOPS.values(), ids=STOPS)
def test_stop_strings(stop, pieces, expected, found):
    stops = StopStrings(stop)
    assert ([stops.add(piece) for piece in pieces], stops.found) == (expected, found)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("reciter"), decoder_files(reciter()))


def test_in_process(folder):
    with TextModel(folder, devices=["interpreter"]) as model:
        answer = model.chat("hi")
        assert (list(answer), answer.text, answer.finish_reason) == (list(SCRIPT), SCRIPT, "stop")
        cut = model.complete("so:", stop="STOP", max_tokens=13)
        assert (cut.text, cut.finish_reason) == ("né€😀 ST", "length")
        endless = model.complete(".")
        assert next(iter(endless)) == "."
        endless.generation.wait()
        assert endless.generation.error.status.name == "CANCELLED"


def test_the_command(folder):
    result = CliRunner().invoke(main, ["chat", str(folder), "--device", "interpreter", "--json", "--stop", " "], "hi\n")
    expected = {"text": "né€😀", "finish_reason": "stop", "prompt_tokens": 20, "completion_tokens": 11}
    assert json.loads(result.stdout) == expected
