"""The pages of a decoder's cache, and the tree in which a new prompt finds those that it shares with earlier ones.

A page belongs to the generation that fills it. Once full it never changes, and others may read it too. A page that
nobody uses is kept for later prompts, until its room is needed.
"""

import itertools
import mmap
import operator
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from foxfire.errors import FoxfireError, Status
from foxfire.limits import PAGE_TOKENS

# The most that is kept of pages that nobody uses.
MAX_IDLE_BYTES = 1 << 30


@dataclass(eq=False)
class Page:
    """It holds the keys and values of `tokens`, when they follow those of its parent."""

    number: int
    users: int = 1
    tokens: list[int] = field(default_factory=list)
    parent: "Page | None" = None
    children: dict["Page", None] = field(default_factory=dict)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


class PagePool:
    """`array` has a row for each page. The system backs a row with memory only once it is written."""

    def __init__(self, count: int, page_floats: int) -> None:
        self.count, self.page_bytes = count, 4 * page_floats
        try:
            self._memory = mmap.mmap(-1, count * self.page_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise FoxfireError(Status.NO_SYSTEM_MEMORY, f"the system has no room for the cache: {error}") from None
        if hasattr(mmap, "MADV_HUGEPAGE") and os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.array = np.frombuffer(self._memory, np.float32).reshape(count, page_floats)
        self._root = Page(-1)
        self._untouched = 0  # No page from this number on has been used.
        self._free: list[int] = []
        self._idle: dict[Page, None] = {}  # The least recently used first, which puts a page before its parent.
        self._lock = threading.RLock()

    def lease(self, prefix: Sequence[int], count: int) -> tuple[list[Page], int]:
        """`count` pages, and how many of the first tokens of `prefix` they hold already."""
        with self._lock:
            shared, similar, common = self._match(prefix)
            self._check_room(count - len(shared) + sum(not page.users for page in shared))
            for page in shared:
                page.users += 1
                self._idle.pop(page, None)
            pages = shared + self._take(count - len(shared))
            if similar is not None and similar.tokens:  # It may have been discarded just now, to make room.
                own = pages[len(shared)]
                self.array[own.number] = self.array[similar.number]
                self.record(pages, len(shared) * PAGE_TOKENS, similar.tokens[:common])
            return pages, sum(len(page.tokens) for page in pages)

    def extend(self, pages: list[Page], count: int) -> None:
        with self._lock:
            self._check_room(count)
            pages += self._take(count)

    def record(self, pages: Sequence[Page], start: int, tokens: Sequence[int]) -> None:
        """Take note that a generation's pages hold these tokens from the position `start` on."""
        with self._lock:
            for position, token in enumerate(tokens, start):
                index, within = divmod(position, PAGE_TOKENS)
                page = pages[index]
                if not within:
                    page.parent = pages[index - 1] if index else self._root
                    page.parent.children[page] = None
                page.tokens.append(token)

    def give_back(self, pages: Sequence[Page]) -> None:
        with self._lock:
            for page in reversed(pages):
                page.users -= 1
                if not page.users and page.tokens:
                    self._idle[page] = None
                elif not page.users:
                    self._discard(page)
            self.release_idle(self.idle_bytes() - MAX_IDLE_BYTES)

    def idle_bytes(self) -> int:
        return len(self._idle) * self.page_bytes

    def release_idle(self, nbytes: int) -> None:
        with self._lock:
            for _ in range(min(-(-nbytes // self.page_bytes), len(self._idle))):
                self._discard(next(iter(self._idle)))

    def _match(self, prefix: Sequence[int]) -> tuple[list[Page], Page | None, int]:
        """The whole pages that `prefix` begins with, and the one that begins with most of what follows, and how much.

        Generations that ran side by side may have filled equal pages, so there can be several ways down the tree.
        """
        ends, start = [self._root], 0
        while True:
            wanted = list(prefix[start : start + PAGE_TOKENS])
            children = [child for page in ends for child in page.children]
            if len(wanted) < PAGE_TOKENS or not (equal := [child for child in children if child.tokens == wanted]):
                break
            ends, start = equal, start + PAGE_TOKENS
        lengths = {child: _common_length(child.tokens, wanted) for child in children}
        similar = max((child for child in children if lengths[child]), key=lengths.__getitem__, default=None)
        shared, page = [], ends[0]
        while page.parent is not None:
            shared.append(page)
            page = page.parent
        return shared[::-1], similar, 0 if similar is None else lengths[similar]

    def _check_room(self, count: int) -> None:
        if count > self.count - self._untouched + len(self._free) + len(self._idle):
            raise FoxfireError(Status.NO_DEVICE_MEMORY, f"all of the cache's {self.count} pages are in use")

    def _take(self, count: int) -> list[Page]:
        pages = []
        for _ in range(count):
            if not self._free and self._untouched < self.count:
                self._free.append(self._untouched)
                self._untouched += 1
            elif not self._free:
                self._discard(next(iter(self._idle)))
            pages.append(Page(self._free.pop()))
        return pages

    def _discard(self, page: Page) -> None:
        """Forget what it holds, and give its memory back to the system."""
        self._idle.pop(page, None)
        if page.parent is not None:
            del page.parent.children[page]
        page.tokens, page.parent = [], None
        self._free.append(page.number)
        start, stop = page.number * self.page_bytes, (page.number + 1) * self.page_bytes
        start += -start % mmap.PAGESIZE
        if (length := (stop - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
            self._memory.madvise(mmap.MADV_DONTNEED, start, length)
