"""Models named on the command line as hf://OWNER/REPO[@REVISION][/FILE]."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from foxfire.errors import FoxfireError, Status
from foxfire.graph.files import data_locations
from foxfire_server.repository.layout import Root, split_name

# The Hub's own grammar: only two kinds of revision hold a slash, and any other spells it %2F.
_ADDRESS = re.compile(
    r"hf://(?:models/)?(?P<repo>[^/@]+/(?P<name>[^/@]+))"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?(?:/(?P<file>.*))?"
)
_USUAL_FILES = ("model.onnx", "onnx/model.onnx")


def is_address(path: str) -> bool:
    return path.startswith("hf://")


def root_of(text: str) -> Root:
    """Where a [NAME=]PATH from the command line leads, after a download if it needs one."""
    name, path = split_name(text)
    root = download(path) if is_address(path) else Root(Path(path))
    return root if name is None else replace(root, name=name)


def download(address: str) -> Root:
    """Fetch a model and its external data into the Hugging Face cache. It is served under the repository's name."""
    match = _ADDRESS.fullmatch(address)
    if match is None:
        raise FoxfireError(Status.INVALID_NAME, f"expected hf://OWNER/REPO[@REVISION][/FILE], got {address!r}")
    try:
        import huggingface_hub  # noqa: F401
    except ImportError:
        message = "hf:// needs the package huggingface_hub: install it with pip"
        raise FoxfireError(Status.BACKEND_UNAVAILABLE, message) from None
    repo, revision = match["repo"], match["revision"] and unquote(match["revision"])
    try:
        model = PurePosixPath(_choose(_list_files(repo, revision), (match["file"] or "").strip("/")))
        path = _fetch(repo, revision, model)
    except FoxfireError as error:
        raise error.within(address) from None
    except Exception as error:  # The hub's errors have no common base, and those of its HTTP library pass through.
        raise FoxfireError(Status.INVALID_MODEL, f"{address}: {' '.join(str(error).split())}") from error
    return Root(path, match["name"] if model.stem == "model" else f"{match['name']}-{model.stem}")


def _fetch(repo: str, revision: str | None, model: PurePosixPath) -> Path:
    import huggingface_hub as hub

    path = Path(hub.hf_hub_download(repo, str(model), revision=revision))
    # A snapshot's folder is named after its commit. The branch may move on while the data is fetched.
    commit = path.parents[len(model.parts) - 1].name
    for location in data_locations(path):
        hub.hf_hub_download(repo, str(model.parent / location), revision=commit)
    return path


def _list_files(repo: str, revision: str | None) -> list[str]:
    """Sorted, from the hub or, if that cannot be reached, from an earlier download."""
    import huggingface_hub as hub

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
    for name in [*(folder + usual for usual in _USUAL_FILES), *(inside if len(inside) == 1 else ())]:
        if name in inside:
            return name
    if not models:
        raise FoxfireError(Status.INVALID_MODEL, "the repository holds no .onnx file")
    problem = "add the file to the address" if inside else f"there is no file {wanted!r}"
    raise FoxfireError(Status.INVALID_NAME, f"{problem}; the repository holds {', '.join((inside or models)[:20])}")
