"""Addresses, TLS and the limits on connections, for both ports."""

import contextlib
import dataclasses
import os
import resource
import socket
import ssl
from collections.abc import Callable
from pathlib import Path

import grpc

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.access import is_loopback
from foxfire_server.door.grpc_core import CoreServer
from foxfire_server.settings import ServerSettings

IDLE_SECONDS = 630  # Above the idle time of common load balancers, so that it is they who close.
MAX_HEADER_BYTES = 64 << 10  # Sign-on proxies forward tokens and cookies of many kilobytes.
_DESCRIPTORS_PER_CONNECTION = 3  # One on each port, and the rest for model files and shared memory.


def resolve(host: str) -> str:
    """One numeric address, so that both ports and the access policy mean the same one."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise FoxfireError(Status.INVALID_PROPERTY, f"--host {host!r} is not an address: {error}") from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_of(listener: socket.socket | None) -> str:
    return "off" if listener is None else join(*listener.getsockname()[:2])


def resolved(settings: ServerSettings) -> ServerSettings:
    """With a numeric address. A name that was given for loopback is one that clients will use."""
    address, names = resolve(settings.host), settings.allowed_host
    if is_loopback(address) and address != settings.host:
        names = (*names, settings.host)
    return dataclasses.replace(settings, host=address, allowed_host=names)


def make_room_for_connections(settings: ServerSettings) -> None:
    """Raise the process's limit on open files as far as is needed and allowed. It often starts at 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = settings.max_connections * _DESCRIPTORS_PER_CONNECTION
    if 0 <= soft < needed:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard) if hard >= 0 else needed, hard))


def connection_limit(settings: ServerSettings) -> int:
    """For each port. The system gives a negative number for no limit."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors < 0:
        return settings.max_connections
    return min(settings.max_connections, descriptors // _DESCRIPTORS_PER_CONNECTION)


def listen(host: str, port: int, option: str, *, shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=socket.SOMAXCONN, reuse_port=shared, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        message = f"cannot listen on {join(host, port)}: {cause}; choose another {option}"
        raise FoxfireError(Status.NO_SYSTEM_RESOURCES, message) from None


def reserve(host: str, port: int, option: str) -> socket.socket:
    """Hold a port for workers, without taking its connections. Meanwhile `listen` fails there, and so does this."""
    with listen(host, port, option) as alone:
        holder = socket.socket(alone.family)
        if alone.family == socket.AF_INET6:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, host != "::")
        alone.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # An earlier server's connections may linger.
        holder.bind(alone.getsockname())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
    return holder


def listen_with_others(host: str, port: int, option: str) -> socket.socket:
    """On a port that is reserved. The system spreads its connections over those who listen."""
    return listen(host, port, option, shared=True)


def http_sockets(
    settings: ServerSettings, stack: contextlib.ExitStack, bind: Callable[[str, int, str], socket.socket]
) -> tuple[socket.socket | None, socket.socket | None]:
    """Those of the REST port and of the metrics' own, as far as they are asked for."""
    if not settings.allow_grpc and not settings.allow_http:
        raise FoxfireError(Status.INVALID_PROPERTY, "--allow-grpc and --allow-http cannot both be false")
    http = metrics = None
    if settings.allow_http:
        http = stack.enter_context(bind(settings.host, settings.http_port, "--http-port"))
    port = settings.metrics_port
    is_shared = http is not None and port == settings.http_port != 0 and not settings.metrics_address
    if settings.allow_metrics and port is not None and not is_shared:
        metrics = stack.enter_context(bind(resolve(settings.metrics_address or settings.host), port, "--metrics-port"))
    return http, metrics


def listen_grpc(server: CoreServer, settings: ServerSettings) -> int:
    """Bind the gRPC port and give its number. Call `tls_context` first, which says what is wrong with the files."""
    address = join(settings.host, settings.grpc_port)
    if settings.workers == 1:  # Otherwise the port is reserved.
        listen(settings.host, settings.grpc_port, "--grpc-port").close()  # gRPC's own error does not say why.
    try:
        if settings.tls_cert is None or settings.tls_key is None:
            return server.add_insecure_port(address)
        authorities = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
        pair = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
        return server.add_secure_port(address, grpc.ssl_server_credentials([pair], authorities, bool(authorities)))
    except RuntimeError:
        raise FoxfireError(Status.NO_SYSTEM_RESOURCES, f"gRPC cannot listen on {address}") from None


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    cert, key, authorities = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or authorities):
        return None
    if not (cert and key):
        raise FoxfireError(Status.INVALID_PROPERTY, "TLS needs both --tls-cert and --tls-key")
    for path in filter(None, (cert, key, authorities)):
        if not path.is_file():
            raise FoxfireError(Status.INVALID_PROPERTY, f"TLS: there is no file {str(path)!r}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password=lambda: _refuse_encrypted(key))
    except ssl.SSLError as error:
        message = f"{str(cert)!r} and {str(key)!r} are not a PEM certificate and its key: {error.reason or error}"
        raise FoxfireError(Status.INVALID_PROPERTY, message) from None
    if authorities:
        try:
            context.load_verify_locations(authorities)
        except ssl.SSLError:
            raise FoxfireError(Status.INVALID_PROPERTY, f"{str(authorities)!r} holds no PEM certificate") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _refuse_encrypted(key: Path) -> str:
    raise FoxfireError(Status.INVALID_PROPERTY, f"the key {str(key)!r} has a passphrase; give one without")
