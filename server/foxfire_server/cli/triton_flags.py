"""The flags of `tritonserver` that `foxfire serve` has under other names, ignores, or must refuse."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

_POLL_SECONDS = 15  # Triton's defaults.
_METRICS_PORT = 8002
_TRACE_RATE = 1000
_COLLECTOR = "http://localhost:4318/v1/traces"

_COUNT: Any = click.IntRange(0, 2**31 - 1)
_FILE = click.Path(path_type=Path)
# Each with its type and the setting that it gives.
_RENAMED: dict[str, tuple[Any, str]] = {
    "exit-timeout-secs": (_COUNT, "grace_seconds"),
    "http-max-input-size": (click.IntRange(1, 2**31 - 1), "max_message_bytes"),
    "allow-client-shm": (bool, "allow_shared_memory"),
}
# Each with the option of gRPC that it sets.
_FOR_GRPC = {
    "grpc-keepalive-time": "grpc.keepalive_time_ms",
    "grpc-keepalive-timeout": "grpc.keepalive_timeout_ms",
    "grpc-keepalive-permit-without-calls": "grpc.keepalive_permit_without_calls",
    "grpc-http2-max-pings-without-data": "grpc.http2.max_pings_without_data",
    "grpc-http2-min-recv-ping-interval-without-data": "grpc.http2.min_ping_interval_without_data_ms",
    "grpc-http2-max-ping-strikes": "grpc.http2.max_ping_strikes",
    "grpc-max-connection-age": "grpc.max_connection_age_ms",
    "grpc-max-connection-age-grace": "grpc.max_connection_age_grace_ms",
}
_REPOSITORIES = ("model-repository", "model-repo", "model-store")  # Triton takes abbreviations too.
_CERTIFICATES = {"grpc-server-cert": "tls_cert", "grpc-server-key": "tls_key", "grpc-root-cert": "tls_client_ca"}
_TYPES: dict[str, Any] = {
    **{name: kind for name, (kind, _) in _RENAMED.items()},
    **{name: bool if "permit" in name else _COUNT for name in _FOR_GRPC},
    **dict.fromkeys(_CERTIFICATES, _FILE),
    **dict.fromkeys(("grpc-use-ssl", "grpc-use-ssl-mutual", "log-info", "log-warning", "log-error"), bool),
    **dict.fromkeys(("repository-poll-secs", "log-verbose"), _COUNT),
    **dict.fromkeys((*_REPOSITORIES, "http-address", "grpc-address", "trace-config"), str),
}
# They protect something or choose what is served, so to ignore them would do harm. Each with what to do instead.
_REFUSED = {
    **dict.fromkeys(("http-restricted-api", "grpc-restricted-protocol"), "use --infer-token and --load-token"),
    **dict.fromkeys(("rate-limit", "rate-limit-resource"), "bound the runs at once with --device cpu:runs=N"),
    "model-load-gpu-limit": "give the device a budget, as in --device cpu:memory=4GiB",
    "model-config-name": "copy each configuration to its model's config.pbtxt",
}
_IGNORED = (
    *("id", "strict-model-config", "model-load-thread-count", "model-load-retry-count", "model-namespacing"),
    *("reuse-http-port", "http-thread-count", "http-header-forward-pattern"),
    *("reuse-grpc-port", "grpc-infer-thread-count", "grpc-header-forward-pattern"),
    *("grpc-infer-allocation-pool-size", "grpc-max-response-pool-size", "grpc-infer-response-compression-level"),
    *("allow-sagemaker", "sagemaker-port", "sagemaker-safe-port-range", "sagemaker-thread-count"),
    *("allow-vertex-ai", "vertex-ai-port", "vertex-ai-thread-count", "vertex-ai-default-model"),
    *("allow-gpu-metrics", "allow-cpu-metrics", "metrics-interval-ms", "metrics-config"),
    *("cache-config", "cache-directory", "response-cache-byte-size"),
    *("pinned-memory-pool-byte-size", "cuda-memory-pool-byte-size", "cuda-virtual-address-size"),
    *("min-supported-compute-capability", "enable-peer-access", "buffer-manager-thread-count", "host-policy"),
    *("backend-directory", "backend-config", "repoagent-directory"),
    *("trace-file", "trace-level", "trace-rate", "trace-count", "trace-log-frequency"),
)
_IGNORED_SWITCH = "disable-auto-complete-config"


def options() -> Iterator[click.Option]:
    """Any may be repeated, as in Triton, where the last one counts unless they add up."""
    for name, kind in (_TYPES | dict.fromkeys((*_REFUSED, *_IGNORED), str)).items():
        yield click.Option([f"--{name}"], type=kind, multiple=True, hidden=True)
    yield click.Option([f"--{_IGNORED_SWITCH}"], is_flag=True, hidden=True)


@dataclass
class Translation:
    """`settings` are fields of Foxfire's, and `verbosity` arguments of `Verbosity.change`."""

    paths: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    verbosity: dict[str, Any] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    starts_untraced: bool = False


def translate(values: Mapping[str, Any], is_given: Callable[[str], bool]) -> Translation:
    """`values` are all of the command's options, and `is_given` tells whether one of Foxfire's own was set."""
    names = (*_TYPES, *_REFUSED, *_IGNORED, _IGNORED_SWITCH)
    flags = {name: value for name in names if (value := values[name.replace("-", "_")])}
    if flags.get("rate-limit", ("off",))[-1].lower() == "off":
        flags.pop("rate-limit", None)
    for name, remedy in _REFUSED.items():
        if name in flags:
            raise click.UsageError(f"--{name} is not supported, and is not safe to ignore: {remedy}")
    result = Translation([path for name in _REPOSITORIES for path in flags.pop(name, ())])
    result.settings = {setting: flags.pop(name)[-1] for name, (_, setting) in _RENAMED.items() if name in flags}
    result.settings |= _address(flags) | _encryption(flags) | _control(flags, values, is_given)
    _tracing(flags.pop("trace-config", ()), result)
    for setting, value in result.settings.items():
        # A variable, such as an image's FOXFIRE_HOST, gives way to the command line as it always does.
        if _is_typed(setting) and values[setting] != value:
            raise click.UsageError(
                f"--{setting.replace('_', '-')} contradicts one of Triton's flags, which gives {value}"
            )
    for_grpc = [f"{option}={int(flags.pop(name)[-1])}" for name, option in _FOR_GRPC.items() if name in flags]
    result.settings["grpc_option"] = (*values["grpc_option"], *for_grpc)
    has_tritons_ports = bool(result.paths) and not is_given("http_port")
    if values["metrics_port"] is None and (has_tritons_ports or values["metrics_address"]):
        result.settings["metrics_port"] = _METRICS_PORT
    levels = ("verbose", "info", "warning", "error")
    result.verbosity = {level: flags.pop(f"log-{level}")[-1] for level in levels if f"log-{level}" in flags}
    result.ignored += [f"--{name}" for name in flags]
    return result


def _is_typed(setting: str) -> bool:
    return click.get_current_context().get_parameter_source(setting) is click.core.ParameterSource.COMMANDLINE


# Each of these takes out of `flags` those that it makes use of.


def _address(flags: dict[str, Any]) -> dict[str, Any]:
    addresses = {flags.pop(name)[-1] for name in ("http-address", "grpc-address") if name in flags}
    if len(addresses) > 1:
        raise click.UsageError("--http-address and --grpc-address must be the same, since both ports share one")
    return {"host": addresses.pop()} if addresses else {}


def _encryption(flags: dict[str, Any]) -> dict[str, Any]:
    is_on, is_mutual = (flags.pop(name, (False,))[-1] for name in ("grpc-use-ssl", "grpc-use-ssl-mutual"))
    needed = list(_CERTIFICATES)[: 3 if is_mutual else 2 if is_on else 0]
    if missing := [name for name in needed if name not in flags]:
        raise click.UsageError(f"--grpc-use-ssl{'-mutual' * is_mutual} needs --{missing[0]}")
    return {_CERTIFICATES[name]: flags.pop(name)[-1] for name in needed}


def _control(flags: dict[str, Any], values: Mapping[str, Any], is_given: Callable[[str], bool]) -> dict[str, Any]:
    mode = values["model_control_mode"]
    if mode == "poll" and ("repository-poll-secs" in flags or not is_given("watch")):
        return {"watch": flags.pop("repository-poll-secs", (_POLL_SECONDS,))[-1]}
    if mode == "explicit" and not is_given("load_model"):
        return {"load_model": ()}
    return {"watch": 0} if mode == "none" else {}


def _tracing(texts: tuple[str, ...], result: Translation) -> None:
    """Each text is [MODE,]SETTING=VALUE."""
    if not texts:
        return
    pairs = [text.partition("=")[::2] for text in texts]
    config = dict(pairs)
    rate = config.pop("rate", str(_TRACE_RATE))
    result.settings["trace_every"] = _COUNT.convert(rate, None, None)
    result.starts_untraced = all(value.upper() == "OFF" for key, value in pairs if key == "level")
    if config.pop("mode", "triton") == "opentelemetry":
        result.settings["otel_endpoint"] = config.pop("opentelemetry,url", _COLLECTOR)
    elif "triton,file" in config:
        result.settings["trace_dir"] = Path(config.pop("triton,file")).parent
    result.ignored += [f"--trace-config={key}" for key in config if key != "level"]
