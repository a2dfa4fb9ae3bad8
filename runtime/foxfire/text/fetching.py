"""Downloads a text model's other files from the Hugging Face Hub.

A repository that only holds a conversion to ONNX often lacks some, such as those that say how to pool. They are
taken from the original that it names.
"""

import logging
import re
from pathlib import Path, PurePosixPath

from foxfire.errors import FoxfireError
from foxfire.hub import Download, Snapshot
from foxfire.text.files import CONFIG, FOLDERS_SEARCHED, MODULES, NAMES, TOKENIZER, TextFiles

_log = logging.getLogger("foxfire.text")
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OWN_WEIGHTS = (".safetensors", "pytorch_model.bin")


def fetch_text_files(download: Download) -> Path | None:
    """The folder with the original's files, if there is one. A failure is only logged: tensors can still be served."""
    snapshot = download.snapshot
    folders = list(download.file.parents)[:FOLDERS_SEARCHED]
    if not any(str(folder / TOKENIZER) in snapshot.files for folder in folders):
        return None
    try:
        files = _fetch(snapshot, folders)
        # One with weights of its own names the model that it was trained from, whose pooling may differ.
        if files.find(MODULES) or any(name.endswith(_OWN_WEIGHTS) for name in snapshot.files):
            return None
        for repo in _originals(snapshot, files):
            try:
                original = Snapshot(repo)
            except FoxfireError as error:
                _log.warning("cannot list the original model %s: %s", repo, error)
                continue
            if CONFIG in original.files:
                return _fetch(original, [PurePosixPath()], with_tokenizer=False).home
    except FoxfireError as error:
        _log.warning("cannot fetch the text files of %s: %s", snapshot.repo, error)
    return None


def _fetch(snapshot: Snapshot, folders: list[PurePosixPath], with_tokenizer: bool = True) -> TextFiles:
    def fetch(names: list[str]) -> None:
        for path in (str(folder / name) for name in names for folder in folders):
            if path in snapshot.files:
                snapshot.fetch(path)

    fetch([name for name in NAMES if name != TOKENIZER])
    files = TextFiles([snapshot.folder / folder for folder in folders], snapshot.folder)
    fetch(files.module_files())
    if with_tokenizer:  # Last, so that a model is not taken for a text model while it lacks some of the rest.
        fetch([TOKENIZER])
    return files


def _originals(snapshot: Snapshot, files: TextFiles) -> list[str]:
    """What config.json says was exported, and then what the model card says was converted."""
    named = [files.settings(CONFIG).get("_name_or_path")]
    card = snapshot.card()
    bases = card.get("base_model")
    bases = bases if isinstance(bases, list) else [bases]
    if len(bases) == 1 and card.get("base_model_relation") in (None, "quantized"):
        named += bases
    valid = [name for name in named if isinstance(name, str) and _REPOSITORY.fullmatch(name)]
    return [name for name in dict.fromkeys(valid) if name != snapshot.repo]
