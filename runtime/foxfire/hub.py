"""Models on the Hugging Face Hub, named as hf://OWNER/REPO[@REVISION][/FILE]."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from foxfire.errors import FoxfireError, Status
from foxfire.forking import import_module, importing

# The Hub's own grammar: only two kinds of revision hold a slash, and any other spells it %2F.
_ADDRESS = re.compile(
    r"hf://(?:models/)?(?P<repo>[^/@]+/(?P<name>[^/@]+))"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?(?:/(?P<file>.*))?"
)
USUAL_FILES = ("model.onnx", "onnx/model.onnx")
_CARD = "README.md"


def is_address(path: str) -> bool:
    return path.startswith("hf://")


class Snapshot:
    """A repository at one commit, whose `files` are fetched into the Hugging Face cache as they are asked for."""

    folder: Path  # Known from the first fetch.

    def __init__(self, repo: str, revision: str | None = None) -> None:
        self.repo, self._revision = repo, revision
        with _hub() as hub:
            self.files = _list_files(hub, repo, revision)

    def fetch(self, file: str) -> Path:
        with _hub() as hub:
            path = Path(hub.hf_hub_download(self.repo, file, revision=self._revision))
        # A snapshot's folder is named after its commit. The branch may move on while the rest is fetched.
        self.folder = path.parents[len(PurePosixPath(file).parts) - 1]
        self._revision = self.folder.name
        return path

    def card(self) -> dict[str, Any]:
        """The fields at the head of the model card."""
        if _CARD not in self.files:
            return {}
        path = self.fetch(_CARD)
        with _hub() as hub:
            return hub.metadata_load(path) or {}


class Download(NamedTuple):
    """The model `file` of a repository is at `path`. Its `name` is the repository's."""

    name: str
    path: Path
    file: PurePosixPath
    snapshot: Snapshot


def download(address: str) -> Download:
    """Fetch a model and its external data."""
    match = _ADDRESS.fullmatch(address)
    if match is None:
        raise FoxfireError(Status.INVALID_NAME, f"expected hf://OWNER/REPO[@REVISION][/FILE], got {address!r}")
    try:
        snapshot = Snapshot(match["repo"], match["revision"] and unquote(match["revision"]))
        model = PurePosixPath(_choose(snapshot.files, (match["file"] or "").strip("/")))
        path = snapshot.fetch(str(model))
        with importing():
            from foxfire.graph.files import data_locations
        for location in data_locations(path):
            snapshot.fetch(str(model.parent / location))
    except FoxfireError as error:
        raise error.within(address) from None
    return Download(match["name"] if model.stem == "model" else f"{match['name']}-{model.stem}", path, model, snapshot)


@contextmanager
def _hub() -> Iterator[Any]:
    try:
        hub = import_module("huggingface_hub")
    except ImportError:
        message = "hf:// needs the package huggingface_hub: install it with pip"
        raise FoxfireError(Status.BACKEND_UNAVAILABLE, message) from None
    try:
        yield hub
    except Exception as error:  # The hub's errors have no common base, and those of its HTTP library pass through.
        raise FoxfireError(Status.INVALID_MODEL, " ".join(str(error).split())) from error


def _list_files(hub: Any, repo: str, revision: str | None) -> list[str]:
    """Sorted, from the hub or, if that cannot be reached, from an earlier download."""
    try:
        return sorted(each.rfilename for each in hub.model_info(repo, revision=revision).siblings or ())
    except Exception as error:
        try:
            # Asking for no file keeps a partial download from counting as an incomplete one.
            folder = Path(hub.snapshot_download(repo, revision=revision, local_files_only=True, ignore_patterns="*"))
        except OSError:
            raise error from None
        return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def _choose(files: Sequence[str], wanted: str) -> str:
    """`wanted` is a file, or the folder to look in."""
    if wanted in files:
        return wanted
    folder = f"{wanted}/" if wanted else ""
    models = [file for file in files if file.lower().endswith(".onnx")]
    inside = [file for file in models if file.startswith(folder)]
    for name in [*(folder + usual for usual in USUAL_FILES), *(inside if len(inside) == 1 else ())]:
        if name in inside:
            return name
    if not models:
        raise FoxfireError(Status.INVALID_MODEL, "the repository holds no .onnx file")
    problem = "add the file to the address" if inside else f"there is no file {wanted!r}"
    raise FoxfireError(Status.INVALID_NAME, f"{problem}; the repository holds {', '.join((inside or models)[:20])}")
