"""Sends JSON requests to the server of a remote base, and turns its failures into `RegraftError`."""

from collections.abc import Mapping
from typing import Any

lazy import openai

from regraft.api_client import ApiUsage, create_api_client, normalize_api_url, redact_api_key
from regraft.errors import RegraftError

API_KEY_VARIABLE = "REGRAFT_BASE_API_KEY"

_CONNECT_RETRIES = 2
_JOB_RETRIES = 12  # About a minute of backoff, which outlasts the restart of a small server.
_MAX_ERROR_CHARACTERS = 300


class RequestRejectedError(RegraftError):
    """The server refused one request with the 4xx `status`. Other requests may still succeed."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    """A thread-safe connection to the API at `url`. `root_url` is the parent of /v1, where native routes are."""

    def __init__(self, url: str) -> None:
        self.url = normalize_api_url(url, "base", API_KEY_VARIABLE)
        self.root_url = self.url.removesuffix("/v1")
        self.usage = ApiUsage(self.url)
        self._client = create_api_client(self.url, API_KEY_VARIABLE, _CONNECT_RETRIES)

    def extend_retries(self) -> None:
        """Retry for longer from now on. Until the server has answered once, a wrong URL should fail quickly."""
        self._client = self._client.with_options(max_retries=_JOB_RETRIES)

    def fetch_json(self, url: str, body: Mapping[str, object] | None = None) -> Any:
        """Return the response to a POST of `body` to `url`, or to a GET if `body` is None."""
        try:
            if body is None:
                return self._client.get(url, cast_to=object)
            return self._client.post(url, cast_to=object, body=dict(body))
        except openai.APIStatusError as error:
            raise _convert_status_error(url, error) from None
        except openai.APITimeoutError:
            raise RegraftError(f"{url} timed out on every attempt.") from None
        except openai.APIConnectionError as error:
            raise RegraftError(f"Can't connect to {url}: {_summarize(error.__cause__ or error)}") from None
        except ValueError:
            raise RegraftError(f"The response of {url} is not valid JSON.") from None


def _convert_status_error(url: str, error: openai.APIStatusError) -> RegraftError:
    status = error.status_code
    if status in (401, 403):
        return RegraftError(f"{url} refused the API key (status {status}). Set ${API_KEY_VARIABLE}.")
    if 300 <= status < 400:
        return RegraftError(f"{url} redirects, and the API key is not sent elsewhere. Set `base` to the final URL.")
    details = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
    message = f"{url} returned status {status}: {_summarize(details)}"
    return RequestRejectedError(message, status) if status in (400, 404, 405, 413, 422) else RegraftError(message)


def _summarize(details: object) -> str:
    text = " ".join(redact_api_key(str(details), API_KEY_VARIABLE).split())
    return "".join(filter(str.isprintable, text))[:_MAX_ERROR_CHARACTERS]
