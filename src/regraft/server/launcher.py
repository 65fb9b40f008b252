"""Opens the listening socket, and configures uvicorn."""

import asyncio
import socket
from typing import override

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from regraft.errors import RegraftError
from regraft.server.auth import is_loopback

WRITE_TIMEOUT_SECONDS = 30.0
SHUTDOWN_WRITE_TIMEOUT_SECONDS = 3.0


def bind_socket(host: str, port: int, api_key: str | None) -> socket.socket:
    """Return a socket that is bound but not yet listening, so that a port in use is found before the models load."""
    if not api_key and not is_loopback(host):
        raise RegraftError(f"Other machines can reach {host}, so it needs a key. Set REGRAFT_API_KEY or `api_key`.")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise RegraftError(f"Can't listen on {host} port {port}: {error.strerror}. Change `host` or `port`.") from error
    return listener


def create_server(app: FastAPI) -> uvicorn.Server:
    """Return a server that logs no requests. On SIGTERM it stops accepting, and finishes the requests in progress."""
    config = uvicorn.Config(app, http=WriteTimeoutProtocol, access_log=False, log_level="warning", server_header=False)
    return uvicorn.Server(config)


class WriteTimeoutProtocol(H11Protocol):
    """Aborts a connection whose client has stopped reading.

    uvicorn has no write timeout, and `transport.close` waits for the write buffer to drain, which blocks shutdown.
    """

    _write_timer: asyncio.TimerHandle | None = None
    _is_shutting_down = False

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=0)  # `pause_writing` is then called whenever data is buffered

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_write_timer()
        super().connection_lost(exc)

    @override
    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_write_timer()

    @override
    def resume_writing(self) -> None:
        self._cancel_write_timer()
        super().resume_writing()

    @override
    def shutdown(self) -> None:
        self._is_shutting_down = True
        if self._write_timer:
            self._start_write_timer()
        super().shutdown()

    def _start_write_timer(self) -> None:
        self._cancel_write_timer()
        timeout = SHUTDOWN_WRITE_TIMEOUT_SECONDS if self._is_shutting_down else WRITE_TIMEOUT_SECONDS
        self._write_timer = self.loop.call_later(
            timeout, self._abort_if_stalled, self.transport.get_write_buffer_size()
        )

    def _cancel_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
            self._write_timer = None

    def _abort_if_stalled(self, previous_buffer_size: int) -> None:
        if self.transport.get_write_buffer_size() < previous_buffer_size:
            self._start_write_timer()
        else:
            self.transport.abort()
