"""Errors, in the response body that OpenAI's clients expect."""

import json
import re
from typing import TypedDict

from fastapi import Response
from starlette.exceptions import HTTPException

from regraft.engine.async_engine import QueueFullError
from regraft.errors import RegraftError
from regraft.proxy.prompt_encoder import ContextLengthError

_MAX_MESSAGE_CHARACTERS = 1000
_PARAMETER_PATTERN = re.compile(r"`([a-z_]+)`")
_FIELD_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}  # by library keyword
_SERVER_FLAGS = {"cache_gb": "--cache-gb", "dtype": "--dtype", "max_queue": "--max-queue", "template": "--template"}


class ErrorDetails(TypedDict):
    """`param` is the request field at fault, if the message names one."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(TypedDict):
    """The body of a response whose status is 400 or above, and the last event of a stream that failed."""

    error: ErrorDetails


class APIError(RegraftError):
    """An error with an HTTP status code and, optionally, one of OpenAI's error codes."""

    def __init__(self, message: str, status_code: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.code = code

    @classmethod
    def from_exception(cls, error: Exception) -> APIError:
        """Choose the status code for `error`. The message of an unexpected exception is not disclosed."""
        match error:
            case APIError():
                return error
            case HTTPException():
                return cls(error.detail, error.status_code)
            case QueueFullError():
                return cls(str(error), 429, "rate_limit_exceeded")
            case ContextLengthError():
                # LiteLLM recognizes this error by OpenAI's wording, not by its code.
                message = f"This model's maximum context length is exceeded. {error}"
                return cls(message, 400, "context_length_exceeded")
            case RegraftError():
                return cls(str(error))
            case _:
                return cls(f"The server failed with {type(error).__name__}.", 500)

    def to_json(self) -> str:
        """Return an `ErrorResponse`. Library keywords in the message become request fields or server flags."""
        message = str(self).encode(errors="replace").decode()[:_MAX_MESSAGE_CHARACTERS]
        keywords = [name for name in _PARAMETER_PATTERN.findall(message) if name not in _SERVER_FLAGS]
        for keyword, name in (_FIELD_NAMES | _SERVER_FLAGS).items():
            message = message.replace(f"`{keyword}`", f"`{name}`")
        details = ErrorDetails(
            message=message,
            type="server_error" if self.status_code >= 500 else "invalid_request_error",
            param=_FIELD_NAMES.get(keywords[0], keywords[0]) if keywords else None,
            code=self.code,
        )
        return json.dumps(ErrorResponse(error=details))

    def to_response(self) -> Response:
        """Return the HTTP response that reports this error."""
        return Response(self.to_json(), self.status_code, media_type="application/json")
