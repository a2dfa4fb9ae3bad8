"""The README and the manual say what is true."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from foxfire_server.cli import main
from foxfire_server.demo import MODEL
from tests.support.server import Server

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    return [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]


def test_the_readme_from_top_to_bottom(foxfire):
    with ExitStack() as stack:
        for program, *arguments in commands(README):
            match program, *arguments[:1]:
                case "make", _:  # CI runs these targets themselves.
                    subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
                case "pip", "install":  # tests/deploy installs it.
                    assert arguments == ["install", "."]
                case "cp", source:
                    shutil.copy(ROOT / source, arguments[1])
                case "foxfire", "serve":
                    server = stack.enter_context(Server(*arguments[1:]))
                case "foxfire", _:
                    foxfire(*arguments)
                case "curl", url:
                    assert server.request("GET", url.removeprefix("http://127.0.0.1:8000")).status == 200
                case _:
                    pytest.fail(f"nothing runs the README's {program}")
        for code in blocks(README, "python"):
            script = code.replace("127.0.0.1:8001", server.grpc)
            printed = subprocess.run(
                [sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True
            ).stdout
            assert printed.splitlines() == re.findall(r"^print.*# (.*)", code, re.MULTILINE)


@pytest.mark.parametrize("command", commands(ROOT / "docs/cli.md"), ids=" ".join)
def test_the_examples_of_the_commands(foxfire, command):
    shutil.copy(MODEL, ".")
    assert foxfire(*command[1:]).stdout


@pytest.mark.parametrize("name", ["python", "extending", "quantization", "recommendation", "training"])
def test_the_code_of_a_page(name, tmp_path):
    code = "\n".join(blocks(ROOT / f"docs/{name}.md", "python"))
    assert "assert " in code
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_every_option_is_in_the_manual():
    known = set(re.findall(r"--[\w-]+", " ".join(page.read_text(encoding="utf-8") for page in PAGES)))
    options = {each.opts[0] for name in main.list_commands(None) for each in main.get_command(None, name).params}
    assert {option for option in options if option.startswith("--")} - known == set()


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in README.read_text(encoding="utf-8")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
