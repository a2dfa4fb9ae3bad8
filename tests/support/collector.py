"""A stand-in for an OpenTelemetry collector, on a free loopback port."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                names = (each.value.string_value for each in batch.resource.attributes if each.key == "service.name")
                self.server.services.update(names)
                self.server.spans += [span for scope in batch.scope_spans for span in scope.spans]
        self.send_response(200 if self.path == "/v1/traces" else 404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(HTTPServer):
    """Keeps the `spans` that are sent to its `url` over OTLP/HTTP, and the names of their `services`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.services = [], set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
