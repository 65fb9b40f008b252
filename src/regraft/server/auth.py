"""Decides which requests the server answers."""

import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import Request

from regraft.server.errors import APIError

# These are the same on every server, so a browser may load them before its user has entered the key.
_STATIC_PATHS = {"/", "/docs", "/openapi.json"}
_STATIC_PREFIX = "/static/"


@dataclass(frozen=True)
class AccessPolicy:
    """With `api_key`, requests need it as a bearer token. Without one, they must be addressed to localhost."""

    api_key: str | None = None
    cors_origins: Collection[str] = ()

    def check_request(self, request: Request) -> None:
        """Raise `APIError` with status 401 or 403 unless the request may be answered."""
        path = request.scope["path"]
        if path == "/health":
            return
        if not self.api_key:
            self._check_local_request(request)
        elif path not in _STATIC_PATHS and not path.startswith(_STATIC_PREFIX):
            token = request.headers.get("authorization", "").partition(" ")[2]
            if not secrets.compare_digest(token.encode(), self.api_key.encode()):
                raise APIError("The API key is missing or wrong.", 401, "invalid_api_key")

    def _check_local_request(self, request: Request) -> None:
        """Prevent other sites' pages from using the server through a local browser, also by DNS rebinding."""
        if not _is_loopback_url(f"//{request.headers.get('host', '')}"):
            raise APIError("Without an API key, this server answers only to localhost. Start it with --api-key.", 403)
        origin = request.headers.get("origin")
        if origin is None or origin in self.cors_origins or "*" in self.cors_origins:
            return
        if not _is_loopback_url(origin):
            raise APIError("The page's origin is not allowed. Start the server with --cors-origin ORIGIN.", 403)


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False
