"""Paths on the command line that name a model on the Hugging Face Hub."""

from dataclasses import replace
from pathlib import Path

from foxfire import hub
from foxfire.text.fetching import fetch_text_files
from foxfire_server.repository.layout import Root, split_name


def root_of(text: str) -> Root:
    """Where a [NAME=]PATH from the command line leads, after a download if it needs one."""
    name, path = split_name(text)
    root = download(path) if hub.is_address(path) else Root(Path(path))
    return root if name is None else replace(root, name=name)


def download(address: str) -> Root:
    """Fetch a model and the files that go with it. It is served under the repository's name."""
    found = hub.download(address)
    return Root(found.path, found.name, found.snapshot.repo, fetch_text_files(found))
