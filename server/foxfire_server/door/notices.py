"""What a server logs of its ports and its readiness, once however many workers it has."""

import logging

from foxfire_server.door.access import Policy, Right, is_loopback
from foxfire_server.door.logs import log
from foxfire_server.settings import ServerSettings


def log_listening(settings: ServerSettings, grpc: str, http: str, metrics: str | None) -> None:
    encrypted = settings.tls_cert is not None
    log("listening", grpc=grpc, http=http, tls=encrypted)
    if metrics:
        log("serving metrics", address=metrics)
    if is_loopback(settings.host):
        return
    anonymous = Policy(settings.host, settings.infer_token, settings.load_token, settings.allow_open_loading).anonymous
    if anonymous is not Right.NONE and not settings.tls_client_ca:
        allowed = "run and load models" if anonymous is Right.LOAD else "run models"
        log("no token is needed", logging.WARNING, address=settings.host, anyone_may=allowed)
    if (settings.infer_token or settings.load_token) and not encrypted:
        log("tokens travel unencrypted", logging.WARNING, remedy="--tls-cert")


def log_readiness(obstacle: str | None) -> None:
    if obstacle is None:
        log("ready")
    else:
        log("not ready", logging.WARNING, reason=obstacle)
