"""A real `foxfire serve` process on free loopback ports."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

PATIENCE_SECONDS = 180  # Only a failing test waits this long, so it can allow for a loaded machine.


def wait_until(condition, what="the condition", seconds=PATIENCE_SECONDS):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class Usage(NamedTuple):
    resident_bytes: int
    threads: int
    descriptors: int


def _usage_of(pid):
    process = Path("/proc", str(pid))
    pages = int((process / "statm").read_text().split()[1])
    return Usage(pages * os.sysconf("SC_PAGE_SIZE"), *(len(os.listdir(process / each)) for each in ("task", "fd")))


class Server:
    """`with Server(model, "--device", "interpreter") as server:` gives `server.grpc` and `server.http`, as HOST:PORT.

    It is ready when the constructor returns, or with `ready=False` only listening. `prefix` is a command to run it
    under. Leaving the block sends SIGTERM and requires a clean exit, unless the test has ended the process itself.
    """

    def __init__(self, *arguments, env=None, ready=True, cwd=None, prefix=()):
        self._folder = tempfile.TemporaryDirectory(prefix="foxfire-server-")
        self._stdout, self._stderr = (Path(self._folder.name, name) for name in ("stdout", "stderr"))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("FOXFIRE_") or k == "FOXFIRE_CACHE_DIR"}
        defaults = {"FOXFIRE_GRPC_PORT": "0", "FOXFIRE_HTTP_PORT": "0", "FOXFIRE_LOG_FORMAT": "json"}
        command = [*prefix, sys.executable, "-m", "foxfire_server.cli", "serve", "--json", *arguments]
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                env=inherited | defaults | {name: str(value) for name, value in (env or {}).items()},
            )
        self.pid = self.process.pid
        self._ended_by_test = False
        try:
            listening = r"listening\W+grpc\W+?([\w.:\[\]]+:\d+)\W+http\W+?([\w.:\[\]]+:\d+)\W"
            found = self._wait(lambda: re.search(listening, self.log().replace('": "', "=").replace('="', "=")))
            self.grpc, self.http = found.groups()
            if ready:
                self.wait_ready()
        except BaseException:
            self.kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None and not self._ended_by_test:
                assert self.process.poll() is None, f"the server died with {self.process.returncode}:\n{self._tail()}"
                assert self.stop() == 0, self._tail()
            elif kind is not None:
                print(self._tail(), file=sys.stderr)
        finally:
            self.kill()
            self._folder.cleanup()

    def _wait(self, condition):
        def met():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"the server exited with {self.process.returncode}:\n{self._tail()}"
            return value

        return wait_until(met, "the server")

    def wait_ready(self):
        self._wait(lambda: '"models"' in self._stdout.read_text())

    def log(self):
        return self._stderr.read_text()

    def _tail(self):
        return self.log()[-4000:]

    def events(self, name=None):
        """The log's entries, or those of one event."""
        entries = [json.loads(line) for line in self.log().splitlines(keepends=True) if re.fullmatch("{.*}\n", line)]
        return [entry for entry in entries if name in (None, entry["event"])]

    def request(self, method, path, body=None, headers=None):
        """One HTTP request. A body that is not bytes is sent as JSON."""
        connection = http.client.HTTPConnection(self.http, timeout=PATIENCE_SECONDS)
        try:
            data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
            connection.request(method, path, data, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def metric(self, name, **labels):
        """The sum of the Prometheus samples with this name and these labels."""
        families = text_string_to_metric_families(self.request("GET", "/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def worker_pids(self):
        """The latest of each, in their order. A lone server has none."""
        pids = [int(pid) for entry in self.events("workers started") for pid in entry["pids"].split()]
        for entry in self.events("worker replaced"):
            pids[entry["worker"]] = entry["pid"]
        return pids

    def usage(self):
        """With that of its workers."""
        workers = self.worker_pids() if "--workers" in self.process.args else []  # It reads the whole log.
        return Usage(*map(sum, zip(*map(_usage_of, [self.pid, *workers]), strict=True)))

    def terminate(self):
        """Send SIGTERM, once, and return at once."""
        if not self._ended_by_test:
            self._ended_by_test = True
            self.process.send_signal(signal.SIGTERM)

    def stop(self):
        """Send SIGTERM and return the exit status."""
        self.terminate()
        return self.process.wait(PATIENCE_SECONDS)

    def kill(self):
        self._ended_by_test = True
        self.process.kill()
        self.process.wait()
