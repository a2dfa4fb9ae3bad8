"""One instance of a Python step: a process that has imported the model and initialized it."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from foxfire.errors import FoxfireError, Status
from foxfire.tracing import Trace
from foxfire_proto.open_inference import messages
from foxfire_server.repository import config as configs
from foxfire_server.repository.executors.python import wire
from foxfire_server.repository.executors.python.process import ModelProcess
from foxfire_server.repository.recipes import Recipe


class Instance:
    """A process that has ended is replaced before the next request. `trace` is that of the request in hand."""

    def __init__(self, recipe: Recipe, index: int, models: wire.OtherModels) -> None:
        self.trace: Trace | None = None
        self._recipe, self._index, self._models = recipe, index, models
        self.process = self._spawn()

    def completed_recipe(self) -> Recipe:
        """With what the model's `auto_complete_config` adds to the configuration."""
        recipe = self._recipe
        self.process.call("load")
        if (text := self.process.call("auto_complete_config", self._config_text())) is None:
            return recipe
        try:
            config = json_format.Parse(text, messages.ModelConfig(), ignore_unknown_fields=True)
        except json_format.ParseError as error:
            message = f"auto_complete_config: {' '.join(str(error).split())}"
            raise FoxfireError(Status.INVALID_PROPERTY, message) from None
        configs.check(config, recipe.kind)
        return replace(recipe, config=config)

    def initialize(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.process.call("load")
        arguments = {
            "model_config": self._config_text(),
            "model_name": recipe.name,
            "model_version": str(recipe.version),
            "model_repository": str((recipe.folder or self._file.parent).absolute()),
            "model_instance_kind": "CPU",
            "model_instance_name": f"{recipe.name}_0_{self._index}",
            "model_instance_device_id": "0",
        }
        self.process.call("initialize", arguments)

    def revive(self) -> None:
        if not self.process.is_alive:
            self.process = self._spawn()
            try:
                self.initialize(self._recipe)
            except FoxfireError:
                self.process.kill()
                raise

    @property
    def _file(self) -> Path:
        assert isinstance(self._recipe.source, Path)  # Never an upload.
        return self._recipe.source

    def _spawn(self) -> ModelProcess:
        return ModelProcess(self._recipe.name, self._file, self._answer)

    def _answer(self, question: str, asked: dict[str, Any], reply: Callable[[Any], None]) -> None:
        wire.answer(self._models, self.trace, question, asked, reply)

    def _config_text(self) -> str:
        name, fields = self._recipe.name, configs.as_json(self._recipe.config)
        groups = fields["instance_group"] or [{"name": f"{name}_0", "count": 1, "kind": "KIND_CPU"}]
        return json.dumps({"max_batch_size": 0, **fields, "name": name, "backend": "python", "instance_group": groups})
