"""The cores and memory that this process may use, inside a container or outside."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def return_free_memory() -> None:
    """glibc keeps what a load has freed, in a heap for each thread, until it is told to give it back."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def default_threads() -> int:
    """The cores of the affinity mask, or the whole cores of the CPU quota if they are fewer."""
    return max(1, min([len(usable_cores()), *core_quotas()]))


@functools.cache
def core_quotas() -> tuple[int, ...]:
    """Read once, because every check asks."""
    quotas = [_numbers(folder / "cpu.max") for folder in _cgroups("")]
    quotas += [_numbers(each / "cpu.cfs_quota_us") + _numbers(each / "cpu.cfs_period_us") for each in _cgroups("cpu")]
    return tuple(quota[0] // quota[1] for quota in quotas if len(quota) == 2)


def total_memory() -> int:
    """The physical memory in bytes, or the cgroup's limit if it is lower."""
    files = [folder / "memory.max" for folder in _cgroups("")]
    files += [folder / "memory.limit_in_bytes" for folder in _cgroups("memory")]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for file in files for limit in _numbers(file))])


def _cgroups(controller: str) -> Iterator[Path]:
    """Our cgroup's folder and its ancestors, any of which may set a limit. Version 2 names no controller."""
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controller / each for each in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """Leaves out "max" and -1, which mean that there is no limit."""
    return [int(word) for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
