"""Checks access and the body's size before each request, and cancels its handler when the client disconnects."""

import asyncio
import logging
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from regraft.server.auth import AccessPolicy
from regraft.server.errors import APIError

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 4 << 20
_BODY_TIMEOUT_SECONDS = 60


@dataclass(frozen=True, eq=False)
class RequestContext:
    """One HTTP request. It is also the `client` among which the scheduler shares the batch."""

    body: bytes
    arrival_time: float  # by `time.monotonic`
    exit_stack: ExitStack  # closed when the response ends or the client disconnects


async def _get_context(request: Request) -> RequestContext:
    return request.state.context


Context = Annotated[RequestContext, Depends(_get_context)]


class RequestMiddleware:
    """Provides each route's `Context`."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            self._policy.check_request(request)
            body = await _read_body(request) if request.method == "POST" else b""
        except APIError as error:
            await error.to_response()(scope, receive, send)
            return
        except ClientDisconnect:
            return
        with ExitStack() as exit_stack:
            request.state.context = RequestContext(body, time.monotonic(), exit_stack)
            await self._handle_until_disconnect(scope, receive, send)

    async def _handle_until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = asyncio.create_task(self._handle_request(scope, send))
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            handler.cancel()
        with suppress(asyncio.CancelledError):
            await handler

    async def _handle_request(self, scope: Scope, send: Send) -> None:
        has_started = False

        async def send_message(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            await self._app(scope, _wait_forever, send_message)
        except Exception as error:
            # The exception's message is omitted, because it may quote the request.
            stack = "".join(traceback.format_tb(error.__traceback__))
            logger.error("A request failed with %s.\n%s", type(error).__name__, stack)
            if not has_started:
                await APIError.from_exception(error).to_response()(scope, _wait_forever, send)


async def _wait_forever() -> Message:
    """The `receive` of routes: the body has been read, and this middleware handles disconnection."""
    return await asyncio.Future()


async def _wait_for_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise APIError(f"The body exceeds the limit of {MAX_BODY_BYTES:,} bytes.", 413)
    except TimeoutError as error:
        raise APIError(f"The body took more than {_BODY_TIMEOUT_SECONDS} seconds to arrive.", 408) from error
    return bytes(body)
