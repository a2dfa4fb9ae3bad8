"""The packages of the extra `text`, which are imported only when a model needs them."""

from types import ModuleType

from foxfire.errors import FoxfireError, Status
from foxfire.forking import import_module


def need(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        message = f"text needs the package {module.partition('.')[0]}: install Foxfire with its extra 'text'"
        raise FoxfireError(Status.BACKEND_UNAVAILABLE, message) from None
