"""Who may run inference, and who may load models."""

import hmac
import ipaddress
from collections.abc import Iterable
from enum import IntEnum

from foxfire.errors import FoxfireError, Status


class Right(IntEnum):
    """Each includes those before it."""

    NONE = 0
    INFER = 1
    LOAD = 2


class UnauthenticatedError(FoxfireError):
    """The token is missing or unknown, as opposed to known but too weak."""

    def __init__(self, message: str) -> None:
        super().__init__(Status.PERMISSION_DENIED, message)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Policy:
    """`anonymous` is the right of a caller without a token."""

    def __init__(
        self, host: str, infer_tokens: Iterable[str] = (), load_tokens: Iterable[str] = (), open_loading: bool = False
    ) -> None:
        self._tokens = dict.fromkeys(map(str.strip, infer_tokens), Right.LOAD if open_loading else Right.INFER)
        needs_token = bool(self._tokens)
        self._tokens |= dict.fromkeys(map(str.strip, load_tokens), Right.LOAD)
        if not all(token and token.isascii() and token.isprintable() for token in self._tokens):
            raise FoxfireError(Status.INVALID_PROPERTY, "a token must be printable ASCII and not empty")
        if needs_token:
            self.anonymous = Right.NONE
        elif open_loading or (is_loopback(host) and not self._tokens):
            self.anonymous = Right.LOAD
        else:
            self.anonymous = Right.INFER

    def require(self, right: Right, authorization: str | None) -> None:
        """Refuse unless the value of an Authorization header grants the right."""
        if right <= self.anonymous:
            return
        granted = self._granted(authorization or "")
        if right <= granted:
            return
        if right is Right.LOAD and Right.LOAD not in self._tokens.values():
            message = "loading models is off: start the server with --load-token or --allow-open-loading"
            raise FoxfireError(Status.PERMISSION_DENIED, message)
        if granted is Right.INFER:
            raise FoxfireError(Status.PERMISSION_DENIED, "this token may run inference but not load models")
        cause = "the token is not known" if authorization else "no token was sent"
        raise UnauthenticatedError(f"{cause}; send the header 'authorization: Bearer TOKEN'")

    def _granted(self, authorization: str) -> Right:
        scheme, _, offered = authorization.partition(" ")
        if scheme.lower() != "bearer" or not offered.isascii():
            return Right.NONE
        rights = [right for token, right in self._tokens.items() if hmac.compare_digest(token, offered.strip())]
        return max(rights, default=Right.NONE)
