"""Models named on the command line as hf://OWNER/REPO[@REVISION][/FILE]."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from foxfire.errors import FoxfireError, Status
from foxfire_server.repository.layout import Root

_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/(?P<name>[^/@]+))(?:@(?P<revision>[^/]+))?(?:/(?P<file>.*))?")
_USUAL_FILES = ("model.onnx", "onnx/model.onnx")


def download(address: str) -> Root:
    """Fetch a model and its external data into the Hugging Face cache. It is served under the repository's name."""
    match = _ADDRESS.fullmatch(address)
    if match is None:
        raise FoxfireError(Status.INVALID_NAME, f"expected hf://OWNER/REPO[@REVISION][/FILE], got {address!r}")
    try:
        import huggingface_hub as hub
    except ImportError:
        message = "hf:// needs the package huggingface_hub: install it with pip"
        raise FoxfireError(Status.BACKEND_UNAVAILABLE, message) from None
    repo, revision = match["repo"], match["revision"]
    try:
        files = _list_files(repo, revision)
        model = _choose(files, match["file"])
        # Exporters name external data after the model: model.onnx_data, model.onnx_data_1, model.onnx.data.
        paths = [hub.hf_hub_download(repo, file, revision=revision) for file in files if file.startswith(model)]
    except FoxfireError as error:
        raise error.within(address) from None
    except Exception as error:  # The hub's errors have no common base, and those of its HTTP library pass through.
        raise FoxfireError(Status.INVALID_MODEL, f"{address}: {' '.join(str(error).split())}") from error
    stem = PurePosixPath(model).stem
    return Root(Path(paths[0]), match["name"] if stem == "model" else f"{match['name']}-{stem}")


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


def _choose(files: Sequence[str], wanted: str | None) -> str:
    models = [file for file in files if file.endswith(".onnx")]
    for name in [wanted] if wanted else [*_USUAL_FILES, *(models if len(models) == 1 else ())]:
        if name in files:
            return name
    if not models:
        raise FoxfireError(Status.INVALID_MODEL, "the repository holds no .onnx file")
    problem = f"there is no file {wanted!r}" if wanted else "add the file to the address"
    raise FoxfireError(Status.INVALID_NAME, f"{problem}; the repository holds {', '.join(models[:20])}")
