"""Foxfire as a user installs it: outside the checkout, with none of the tools that test it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """An empty environment, and a git repository of what a commit of the checkout would hold."""
    home = tmp_path_factory.mktemp("user")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (home / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, home / "source" / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        run(*git, *arguments, cwd=home / "source")
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=home)
    return home


def wheel(home):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./source", cwd=home)
    return next(home.glob("foxfire-*.whl"))


def git_url(home):
    return f"git+{(home / 'source').as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs(home, source):
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python", "-q"]
    run(*pip, "install", "--no-compile", source(home), cwd=home)
    try:
        assert "onnxruntime" not in run(*pip[:-1], "list", cwd=home)
        assert json.loads(run("venv/bin/foxfire", "demo", "--json", cwd=home))["accuracy"] > 0.95
    finally:
        run(*pip, "uninstall", "--yes", "foxfire", cwd=home)
