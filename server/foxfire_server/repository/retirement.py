"""Releases the models that have been replaced or unloaded, once nothing needs them."""

import threading
from collections.abc import Iterable

from foxfire_server.repository.served import ServedModel

_SWEEP_SECONDS = 0.5


class Retirement:
    """A model is needed while an ensemble holds it and, if it was only replaced, while it has open sequences."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[ServedModel, bool] = {}  # Whether its sequences may finish.
        self._timer: threading.Timer | None = None

    def add(self, models: Iterable[ServedModel], *, finish_sequences: bool) -> None:
        added = dict.fromkeys(models, finish_sequences)
        with self._lock:
            if not finish_sequences:
                names = {model.name for model in added}
                added |= {model: False for model in self._waiting if model.name in names}
            self._waiting |= added
        self.sweep()

    def sweep(self) -> None:
        """Releasing an ensemble lets go of its members, so it goes on until none is left to release."""
        while model := self._take_unneeded():
            model.executor.release()

    def take_all(self) -> list[ServedModel]:
        with self._lock:
            models, self._waiting = list(self._waiting), {}
        return models

    def _take_unneeded(self) -> ServedModel | None:
        with self._lock:
            unheld = [model for model in self._waiting if not model.holders]
            for model in unheld:
                if not (self._waiting[model] and model.executor.has_sequences()):
                    del self._waiting[model]
                    return model
            if unheld and self._timer is None:  # Nobody tells when a sequence expires.
                self._timer = threading.Timer(_SWEEP_SECONDS, self._sweep_again)
                self._timer.daemon = True
                self._timer.start()
        return None

    def _sweep_again(self) -> None:
        self._timer = None
        self.sweep()
