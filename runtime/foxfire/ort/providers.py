"""The execution providers, of which there is one."""

import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

CPU = "CPUExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, dict[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[dict[Any, Any]] | None


def get_available_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def check_providers(providers: Providers, options: ProviderOptions) -> None:
    """As in ONNX Runtime, a provider that is not there is passed over with a warning."""
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a list, such as [{CPU!r}], got {providers!r}")
    if options is not None and len(options) != len(providers):
        raise ValueError(f"there are {len(providers)} providers, but {len(options)} provider_options")
    for provider in providers:
        match provider:
            case str(name) | (str(name), dict()):
                if name != CPU:
                    warnings.warn(f"provider {name!r} is not available; using {CPU}", stacklevel=3)
            case _:
                raise ValueError(f"a provider is a name or a (name, dict) pair, got {provider!r}")
