"""A worker's process. Its one argument is the descriptor of its link to the parent."""

import ctypes
import os
import queue
import signal
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from foxfire.errors import FoxfireError
from foxfire_server.workers.link import Caller, Link

_PR_SET_PDEATHSIG = 1
# A service manager signals all of a server's processes at once, and then it is for the parent to stop them together.
_PARENT_SECONDS = 1.0


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, lambda number, _: signals.put(number))
    orders: queue.SimpleQueue[tuple[Any, int, Future[None]]] = queue.SimpleQueue()

    def build(_: Caller, plan: Any, index: int) -> None:
        orders.put((plan, index, built := Future[None]()))
        built.result()

    handlers: dict[str, Callable[..., Any]] = {"build": build}
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    parent = Link(socket.socket(fileno=descriptor), handlers, "the server's parent process has ended")
    parent.closed.add_done_callback(lambda _: os._exit(1))  # Also if it ended before the system was asked to tell.
    from foxfire_server.workers.worker import Worker  # Slow, so only now.

    plan, index, built = orders.get()
    try:
        worker = Worker(plan, index, parent)
    except (FoxfireError, OSError) as error:
        built.set_exception(error)
        orders.get()  # The parent says why, and kills it.
        return
    handlers |= worker.handlers()
    built.set_result(None)
    while signals.get() and worker.stopped.wait(_PARENT_SECONDS):
        pass
    worker.stop_alone()
    os._exit(0)


main()
