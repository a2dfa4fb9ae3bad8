"""Connections to a chosen worker. The system picks one for each, so they are made until it is the right one."""

import contextlib
import http.client
import json
import os
from pathlib import Path

from foxfire_client import Client
from tests.serving.wire import Stub
from tests.support.server import PATIENCE_SECONDS, Reply, wait_until


def _sockets(pid):
    found = set()
    for each in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            found.add(os.readlink(each))
    return found


def _reach(server, index, connect):
    """`connect` gives an open connection, which has had an answer, and what closes it."""
    pid = server.worker_pids()[index]

    def attempt():
        before = _sockets(pid)
        connection, close = connect()
        return connection if _sockets(pid) - before else close()

    return wait_until(attempt, f"a connection to worker {index}")


def stub_at(server, index, credentials=None):
    def connect():
        stub = Stub(server.grpc, credentials)
        stub.call("ServerLive")
        return stub, stub.channel.close

    return _reach(server, index, connect)


def client_at(server, index, **options):
    """Clients of one process share their connection, so only one may be open."""

    def connect():
        client = Client(server.grpc, **options)
        client.backend_info()
        return client, client.close

    return _reach(server, index, connect)


class Rest(http.client.HTTPConnection):
    def ask(self, method, path, body=None, headers=None):
        self.request(method, path, body if isinstance(body, bytes | None) else json.dumps(body), headers or {})
        response = self.getresponse()
        return Reply(response.status, response.headers, response.read())


def rest_at(server, index):
    def connect():
        rest = Rest(server.http, timeout=PATIENCE_SECONDS)
        rest.ask("GET", "/v2/health/live")
        return rest, rest.close

    return contextlib.closing(_reach(server, index, connect))


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
