"""The backends, by name. Private."""

from collections.abc import Mapping

from foxfire.backends.protocol import Backend
from foxfire.errors import FoxfireError, Status
from foxfire.forking import import_module

PRECISIONS = ("exact", "fast")
# Each backend, with the options of its own that a device specification may give it.
BACKENDS: dict[str, tuple[str, ...]] = {
    "cpu": ("precision",),
    "cuda": ("gpu", "precision", "simulate"),
    "interpreter": (),
    "onnxruntime": ("provider",),
}


def backend_options(name: str) -> tuple[str, ...]:
    if name not in BACKENDS:
        known = ", ".join(BACKENDS)
        raise FoxfireError(Status.BACKEND_UNAVAILABLE, f"there is no backend {name!r}; the backends are {known}")
    return BACKENDS[name]


def create_backend(name: str, threads: int, options: Mapping[str, str] | None = None) -> Backend:
    """Each backend's package is imported only when it is used, and offers `create(threads, options)`."""
    backend_options(name)
    return import_module(f"foxfire.backends.{name}").create(threads, options or {})
