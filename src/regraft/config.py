"""The base class of all configuration classes."""

import reprlib
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from regraft.errors import RegraftError

_MAX_REPORTED_ERRORS = 5


class BaseConfig(BaseModel):
    """An immutable group of options. An invalid value or an unknown name raises a `RegraftError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            messages: dict[object, str] = {}
            for details in error.errors():
                # A union type reports one error for each alternative. Keep the first.
                messages.setdefault(details["loc"][:1], self._format_error(details))
            raise RegraftError(" ".join(list(messages.values())[:_MAX_REPORTED_ERRORS])) from None

    @classmethod
    def _format_error(cls, details: ErrorDetails) -> str:
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, RegraftError):
            return str(cause)
        if not details["loc"]:
            return f"{details['msg']}."
        name = str(details["loc"][0])
        if details["type"] == "missing":
            return f"`{name}` is missing."
        if details["type"] == "extra_forbidden":
            suggestions = get_close_matches(name, list(cls.model_fields), n=1) or list(cls.model_fields)
            return f"Unknown option {name!r}; use {', '.join(suggestions)}."
        reason = details["msg"][0].lower() + details["msg"][1:]
        return f"`{name}` can't be {reprlib.repr(details['input'])}: {reason}."
