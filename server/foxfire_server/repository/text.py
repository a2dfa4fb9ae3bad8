"""What a served model can do with text. Whatever it lacks for that, it still serves tensors."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from foxfire.cache.sources import ModelSource
from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import HostManager, Network
from foxfire.text.decoding import Decoder
from foxfire.text.files import TextFiles
from foxfire.text.generating import TextGenerator
from foxfire.text.tasks import TextTask, check_pooling, encoder_task, generates
from foxfire_server.door.logs import log
from foxfire_server.repository import layout
from foxfire_server.settings import ServerSettings

_SWITCH = {"true": True, "false": False}


@dataclass(eq=False)
class ServedText:
    """`task` is an error if the model has a tokenizer but cannot be used with it.

    The text routes list it as `id`, and also know it by its `aliases`.
    """

    id: str
    aliases: tuple[str, ...]
    task: TextTask | FoxfireError
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def decoder(self) -> Decoder | None:
        return self.task.decoder if isinstance(self.task, TextGenerator) else None


class TextLoader:
    """Compiles the model in `file`, with all that it needs for text if it has a tokenizer."""

    def __init__(
        self, host: HostManager, name: str, file: Path, root: layout.Root | None, settings: ServerSettings
    ) -> None:
        self._host, self._name, self._settings = host, name, settings
        self._files = TextFiles.beside(file, root.original if root else None)
        folder = self._files.home.name if self._files else ""
        self._aliases = (root.repo,) if root and root.repo else (folder,)
        is_generic = name in layout.GENERIC_NAMES and not (root and root.name)
        self._id = folder if is_generic and folder else name

    def load(
        self, model: ModelSource, add: Callable[[ModelSource], Network], max_rows: int
    ) -> tuple[Network, ServedText | None]:
        """The network, from `add`, is the one that serves the model's tensors. An encoder's also serves its texts."""
        if (files := self._files) is None:
            return add(model), None
        if generates(model):
            network = add(model)
            try:
                generator = TextGenerator(self._host, model, files, self._name, network.lane.max_queue)
            except FoxfireError as error:
                return network, self._without_text(error)
            except BaseException:
                network.release()
                raise
            return network, ServedText(self._id, self._aliases, generator)
        names = (self._name, self._id, *self._aliases)
        pooling, normalize = _value_for(names, self._settings.pooling), _value_for(names, self._settings.normalize)
        try:
            task = encoder_task(model, files, pooling, _SWITCH.get(normalize or ""))
            network = add(task.encoder.model or model)
        except FoxfireError as error:
            return add(model), self._without_text(error)
        task.encoder.attach(network, max_rows)
        return network, ServedText(self._id, self._aliases, task)

    def _without_text(self, error: FoxfireError) -> ServedText:
        log("text routes are off", logging.WARNING, model=self._name, reason=error.message)
        # A new error, without the frames, which hold the graph.
        return ServedText(self._id, self._aliases, FoxfireError(error.status, error.message))


def check_options(settings: ServerSettings) -> None:
    for option in settings.pooling:
        check_pooling(_split(option)[1])
    for option in settings.normalize:
        if _split(option)[1] not in _SWITCH:
            raise FoxfireError(Status.INVALID_PROPERTY, f"--normalize takes [MODEL=]true or false, got {option!r}")


def warn_of_unused_options(settings: ServerSettings, names: Collection[str]) -> None:
    """`names` are all that the models are known by. It is no error, since a model may still come."""
    for flag, options in (("--pooling", settings.pooling), ("--normalize", settings.normalize)):
        for model, _ in map(_split, options):
            if model and model not in names:
                log(f"{flag} matches no model", logging.WARNING, model=model, models=" ".join(sorted(names)[:20]))


def _split(option: str) -> tuple[str, str]:
    model, _, value = option.rpartition("=")
    return model.strip(), value.strip().lower()


def _value_for(names: Sequence[str], options: Sequence[str]) -> str | None:
    """Of options that are each [MODEL=]VALUE. One that names the model wins."""
    values = dict(map(_split, options))
    return next((values[name] for name in (*names, "") if name in values), None)
