"""Who may run inference, who may load models, and under which names the server answers."""

import functools
import hmac
import ipaddress
import re
from collections.abc import Iterable
from enum import IntEnum
from fnmatch import fnmatchcase

from foxfire.errors import FoxfireError, Status

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.*-]+?)\.?)(?::\d*)?", re.ASCII)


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

    def require(self, right: Right, authorization: str | None, *, from_page: bool = False) -> None:
        """Refuse unless the value of an Authorization header grants the right.

        Any web page can make a browser post to loopback, but cannot hide that it did. It never loads without a token.
        """
        if right <= self.anonymous and not (from_page and right is Right.LOAD):
            return
        granted = self._granted(authorization or "")
        if right <= granted:
            return
        if right <= self.anonymous:
            raise FoxfireError(Status.PERMISSION_DENIED, "a web page needs a load token to load or unload models")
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


class HostNames:
    """The values of the Host header that the server answers to.

    A web page can have its own name resolve to loopback, and then read whatever a server there tells it. Its requests
    still carry that name. On other addresses any name will do, unless some are listed.
    """

    def __init__(self, address: str, allowed: Iterable[str]) -> None:
        self._on_loopback = is_loopback(address)
        self._patterns = []
        for each in allowed:
            if (name := _host_name(each) or _host_name(f"[{each}]")) is None:
                message = f"--allowed-host takes a name such as models.example.com or *.example.com, got {each!r}"
                raise FoxfireError(Status.INVALID_PROPERTY, message)
            self._patterns.append(name)
        self._admits = functools.lru_cache(16)(self._is_ours)

    def require(self, header: str | None) -> None:
        """A request without the header does not come from a browser."""
        if (self._on_loopback or self._patterns) and header is not None and not self._admits(header):
            message = f"the Host {header!r} is not a name of this server; a proxy's name needs --allowed-host"
            raise FoxfireError(Status.PERMISSION_DENIED, message)

    def _is_ours(self, header: str) -> bool:
        if (name := _host_name(header)) is None:
            return False
        if name == "localhost" or any(fnmatchcase(name, each) for each in self._patterns):
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        return address.is_loopback or address.is_unspecified or not self._on_loopback


def _host_name(header: str) -> str | None:
    """In lower case, and without its port, brackets or final dot."""
    match = _HOST.fullmatch(header.strip().lower())
    return (match[1] or match[2]) if match else None
