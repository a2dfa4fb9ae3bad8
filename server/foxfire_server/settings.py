"""The server's settings. Each field is an option of `foxfire serve` and a FOXFIRE_* variable."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from foxfire.observers.settings import option


def _guard(default: object, help: str) -> Any:
    """An option that protects the server. Its variable may not be blank, as it is when a secret was not filled in."""
    return option(default, help, guards=True)


@dataclass(frozen=True)
class ServerSettings:
    host: str = option("127.0.0.1", "Address to listen on.")
    grpc_port: int = option(8001, "gRPC port; 0 picks a free one.", max=65535)
    http_port: int = option(8000, "REST and metrics port; 0 picks a free one.", max=65535)
    metrics_port: int | None = option(None, "One more port, which serves only the metrics.", max=65535, variable=False)
    metrics_address: str | None = option(None, "Of --metrics-port.  [default: --host]")
    allow_grpc: bool = _guard(True, "false opens no gRPC port.")
    allow_http: bool = _guard(True, "false opens no REST port.")
    allow_metrics: bool = _guard(True, "false serves no metrics.")
    grpc_option: tuple[str, ...] = option((), "NAME=NUMBER for gRPC, such as grpc.keepalive_time_ms=9000. Repeatable.")
    workers: int = option(1, "Processes that answer requests. They divide the threads and the memory.", min=1, max=64)
    threads: int | None = option(None, "Compute threads in all.  [default: the cores available]", min=1)
    device: tuple[str, ...] = option(("cpu",), "BACKEND[:key=value,...], such as cpu:memory=400MiB. Repeatable.")
    precision: Literal["exact", "fast"] = option("exact", "fast multiplies in 16-bit integers on cpu, tf32 on cuda.")

    load_model: tuple[str, ...] = option(("*",), "Load at start only the models that match this name or pattern.")
    watch: float = option(0.0, "Look for added, changed and removed models every so many seconds; 0 is off.")
    model_control_mode: Literal["none", "poll", "explicit"] | None = _guard(
        None, "As in Triton. none and poll refuse requests to load and unload; explicit starts with --load-model alone."
    )
    exit_on_error: bool | None = option(None, "Whether to exit if a model fails at start.  [default: if all do]")
    strict_readiness: bool = option(True, "false turns ready even if a model failed at start, or there is none.")
    verify: bool = option(False, "Check each model against the interpreter before it turns ready.")
    allow_uploads: bool = option(False, "Accept model files in Open Inference load requests.")
    allow_python_models: bool = option(False, "Run the model.py of each Python step in the repository.")
    allow_shared_memory: bool = option(False, "Let clients on this machine pass tensors in shared memory.")
    pooling: tuple[str, ...] = option((), "[MODEL=]MODE, such as mean or cls, overrules an embedder's files.")
    normalize: tuple[str, ...] = option((), "[MODEL=]true or false: whether its vectors are scaled to length 1.")

    tls_cert: Path | None = _guard(None, "PEM certificate chain; switches both ports to TLS.")
    tls_key: Path | None = _guard(None, "PEM private key of the certificate.")
    tls_client_ca: Path | None = _guard(None, "PEM authorities that must have signed each client's certificate.")
    infer_token: tuple[str, ...] = _guard((), "Require a bearer token; this one may run inference. Repeatable.")
    load_token: tuple[str, ...] = _guard((), "A bearer token that may also load models. Repeatable.")
    allowed_host: tuple[str, ...] = _guard((), "Also answer HTTP requests for this Host, a proxy's name. Repeatable.")
    allow_open_loading: bool = option(False, "Let whoever may run inference load models too, on any address.")

    max_requests: int = option(512, "Requests and streams in progress at once.", min=1)
    max_queue: int = option(256, "Runs that wait for one model.")
    max_streams: int = option(64, "Open Inference streams and streamed HTTP answers open at once.")
    max_message_bytes: int = option(256 << 20, "One gRPC message or HTTP body, decompressed.", min=1, max=2**31 - 1)
    max_json_bytes: int = option(64 << 20, "The JSON part of an HTTP body.", min=1)
    max_request_bytes: int = option(1 << 30, "The bodies of all requests in progress.", min=1)
    max_answer_bytes: int | None = option(None, "All answers not yet sent.  [default: --max-request-bytes]", min=1)
    max_connections: int = option(4096, "Connections to each port.", min=2, max=1 << 24)
    max_stall_seconds: float = option(60.0, "Cut off a client that stops sending or reading for so long.", min=1)
    drain_seconds: float = option(0.0, "After SIGTERM, how long to report unready while still taking requests.")
    grace_seconds: float = option(30.0, "After that, how long accepted requests may take to finish.")

    log_level: Literal["debug", "info", "warning", "error"] = option("info", "debug logs each refused request.")
    log_format: Literal["text", "json", "default", "ISO8601"] = option("text", "The last two are Triton's, and text.")
    log_file: Path | None = option(None, "Append the log to this file instead of stderr.")
