"""Creates clients for OpenAI-compatible servers that the user names, and counts their usage."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

lazy import openai

from regraft.errors import RegraftError

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 120

_reported_usages: ContextVar[list[ApiUsage] | None] = ContextVar("reported_usages", default=None)


class ApiUsage:
    """The successful calls to the server at `url`, and their tokens. Any thread may record a call."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.call_count = 0
        self.prompt_token_count = 0
        self.completion_token_count = 0
        self._lock = threading.Lock()
        reported_usages = _reported_usages.get()
        if reported_usages is not None:
            reported_usages.append(self)

    def record_call(self, prompt_token_count: int, completion_token_count: int) -> None:
        """Count one call."""
        with self._lock:
            self.call_count += 1
            self.prompt_token_count += prompt_token_count
            self.completion_token_count += completion_token_count

    def __repr__(self) -> str:
        return (
            f"{self.call_count:,} calls to {self.url}, with {self.prompt_token_count:,} prompt tokens and "
            f"{self.completion_token_count:,} completion tokens"
        )


@contextmanager
def log_api_usage() -> Iterator[None]:
    """On exit, log each `ApiUsage` that was created inside the block, unless the block raised an `Exception`."""
    usages: list[ApiUsage] = []
    token = _reported_usages.set(usages)
    try:
        yield
    except Exception:
        usages.clear()
        raise
    finally:
        _reported_usages.reset(token)
        for usage in usages:
            logger.info("Made %r.", usage)


def is_url(name: object) -> bool:
    """Return whether `name` is an HTTP URL, and so names a server and not a directory or a hub repository."""
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


def normalize_api_url(url: str, parameter: str, key_variable: str) -> str:
    """Return the API's base URL. The error for an invalid one omits `url`, which may contain a credential."""
    url = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions")
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0 and "@" not in url and not (parts.query or parts.fragment)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise RegraftError(f"A `{parameter}` URL has the form http://HOST:PORT/v1. Put an API key in ${key_variable}.")
    return url


def create_api_client(url: str, key_variable: str, max_retries: int) -> openai.OpenAI:
    """Return a client that sends the key in the environment variable `key_variable` to `url`, and nowhere else.

    It retries timeouts, connection errors and the statuses 429 and 5xx, with a backoff that honors Retry-After.
    """
    api_key = os.environ.get(key_variable, "").strip() or "none"
    if not (api_key.isascii() and api_key.isprintable()):
        raise RegraftError(f"${key_variable} has a character that an HTTP header can't contain.")
    # The client's defaults would send the user's OpenAI settings to this server, and follow its redirects.
    custom_headers = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    omitted_names = [
        "OpenAI-Organization",
        "OpenAI-Project",
        *(line.partition(":")[0].strip() for line in custom_headers),
    ]
    headers: dict[str, Any] = dict.fromkeys(omitted_names, openai.Omit())
    return openai.OpenAI(
        base_url=url,
        api_key=api_key,
        default_headers=headers | {"Authorization": f"Bearer {api_key}"},
        timeout=_TIMEOUT_SECONDS,
        max_retries=max_retries,
        http_client=openai.DefaultHttpxClient(follow_redirects=False),
    )


def redact_api_key(text: str, key_variable: str) -> str:
    """Return `text`, such as a server's error message, without the key in `key_variable`."""
    api_key = os.environ.get(key_variable, "").strip()
    return text.replace(api_key, "[key]") if api_key else text
