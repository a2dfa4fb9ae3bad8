"""Device specifications, written BACKEND[:key=value,...]."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from foxfire import system
from foxfire.backends import PRECISIONS, backend_options
from foxfire.errors import FoxfireError, Status

MAX_THREADS = 1024
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


@dataclass(frozen=True)
class DeviceSpec:
    """`runs` is how many runs compute at once. Without `fallback` the device takes only its native nodes.

    Without `memory`, it may use all that its backend says it has.
    """

    backend: str
    name: str = ""
    threads: int = 0
    cores: frozenset[int] | None = None
    memory: int = 0
    ops: frozenset[str] | None = None
    fallback: bool = True
    runs: int = 1
    options: Mapping[str, str] = field(default_factory=dict)


def parse_devices(texts: Sequence[str], threads: int | None = None) -> list[DeviceSpec]:
    """Complete specifications. Devices of one backend that state no threads share what the others leave."""
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise FoxfireError(Status.INVALID_PROPERTY, f"threads must be from 1 to {MAX_THREADS}, got {threads!r}")
    given: list[DeviceSpec] = []
    for text in reversed([texts] if isinstance(texts, str) else [*texts]):
        given.insert(0, _parse(text, later=given))
    if not given:
        raise FoxfireError(Status.INVALID_PROPERTY, "at least one device is needed")
    budget = threads or system.default_threads()
    specs: list[DeviceSpec] = []
    for spec in given:
        stated = [other.threads for other in given if other.backend == spec.backend]
        share = spec.threads or max(1, (budget - sum(stated)) // stated.count(0))
        name = spec.name or f"{spec.backend}{sum(other.backend == spec.backend for other in specs)}"
        specs.append(replace(spec, name=name, threads=share))
    name, count = Counter(spec.name for spec in specs).most_common(1)[0]
    if count > 1:
        raise FoxfireError(Status.INVALID_PROPERTY, f"{count} devices are named {name!r}")
    return specs


def with_precision(texts: Sequence[str], precision: str) -> Sequence[str]:
    """The specifications, with this precision for each device that has the option and does not state it."""
    if precision not in PRECISIONS:
        raise FoxfireError(Status.INVALID_PROPERTY, f"precision must be {' or '.join(PRECISIONS)}, got {precision!r}")
    if precision == "exact":
        return texts
    specs = [(text, _parse(text)) for text in ([texts] if isinstance(texts, str) else texts)]
    able = {text: spec for text, spec in specs if "precision" in backend_options(spec.backend)}
    if not able:
        raise FoxfireError(
            Status.INVALID_PROPERTY, f"precision {precision!r} needs a cpu or cuda device, and there is none"
        )
    unstated = {text for text, spec in able.items() if "precision" not in spec.options}
    return [
        f"{text}{',' if ':' in text else ':'}precision={precision}" if text in unstated else text for text, _ in specs
    ]


def parse_size(text: str) -> int:
    """Bytes, from a number and an optional unit such as MB or MiB."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *([a-z]*)", text.lower())
    size = int(Decimal(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    if size < 1:
        raise ValueError("a size such as 400MiB or 2GB")
    return size


def describe_size(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,4}", text) or not 1 <= int(text) <= MAX_THREADS:
        raise ValueError(f"a whole number from 1 to {MAX_THREADS}")
    return int(text)


def _cores(text: str) -> frozenset[int]:
    spans = [re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip()) for part in text.split("+")]
    cores = frozenset(core for span in spans if span for core in range(int(span[1]), int(span[2] or span[1]) + 1))
    if not all(spans) or not cores or not cores <= system.usable_cores():
        raise ValueError(f"cores such as 0+1 or 0-3, from among {sorted(system.usable_cores())}")
    return cores


def _ops(text: str) -> frozenset[str]:
    ops = frozenset(part.strip() for part in text.split("+"))
    if not all(re.fullmatch(r"[\w.]+", op) for op in ops):
        raise ValueError("operators such as Conv+Relu")
    return ops


def _switch(text: str) -> bool:
    if text.lower() not in ("on", "true", "yes", "1", "off", "false", "no", "0"):
        raise ValueError("on or off")
    return text.lower() in ("on", "true", "yes", "1")


def _name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", text):
        raise ValueError("up to 64 letters, digits, dots, dashes and underscores")
    return text


def _precision(text: str) -> str:
    if text.lower() not in PRECISIONS:
        raise ValueError(" or ".join(PRECISIONS))
    return text.lower()


def _gpu(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,3}", text):
        raise ValueError("the number of a card, from 0")
    return str(int(text))


_READERS: dict[str, Callable[[str], Any]] = {
    "name": _name,
    "threads": _count,
    "cores": _cores,
    "memory": parse_size,
    "ops": _ops,
    "fallback": _switch,
    "runs": _count,
}
# Of the options that only some backends have.
_OWN_READERS: dict[str, Callable[[str], Any]] = {
    "gpu": _gpu,
    "precision": _precision,
    "simulate": lambda text: "on" if _switch(text) else "off",
}


def _parse(text: str, later: Sequence[DeviceSpec] = ()) -> DeviceSpec:
    def refusal(cause: str) -> FoxfireError:
        return FoxfireError(Status.INVALID_PROPERTY, f"device {text!r}: {cause}")

    if not isinstance(text, str):
        raise refusal("expected text such as 'cpu:threads=1'")
    backend, _, rest = (part.strip() for part in text.partition(":"))
    own_keys = backend_options(backend)
    settings: dict[str, Any] = {}
    for item in filter(str.strip, rest.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise refusal(f"expected key=value, got {key!r} (the items of a list are joined with +)")
        if key not in _READERS and key not in own_keys:
            raise refusal(f"there is no option {key!r}; the options are {', '.join([*_READERS, *own_keys])}")
        if key in settings:
            raise refusal(f"{key} is given twice")
        try:
            settings[key] = (_READERS | _OWN_READERS).get(key, str)(value)
        except ValueError as expected:
            raise refusal(f"{key} must be {expected}, got {value!r}") from None
    options = {key: settings.pop(key) for key in own_keys if key in settings}
    settings.setdefault("threads", len(settings.get("cores", ())))
    if backend == "cuda":
        settings.setdefault("runs", 2)  # One run's copies overlap the other's kernels.
        settings.setdefault("fallback", all(each.backend == backend for each in later))
    return DeviceSpec(backend, **settings, options=options)
