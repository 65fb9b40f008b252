"""Requests that are heavy, abandoned, unread or failing do not harm the others."""

import socket
import threading
import time
from contextlib import closing

import pytest
from fixtures.loopback_server import run_server, wait_until

from regraft.server import launcher

SHORT_BODY = {"model": "base", "prompt": "b", "temperature": 0, "max_tokens": 4, "min_tokens": 4}
LONG_BODY = {"model": "base", "prompt": "a", "max_tokens": 500, "min_tokens": 500}


@pytest.fixture
def engine(runtimes):
    return runtimes["base"].engine


@pytest.fixture
def slow_steps(engine, monkeypatch):
    step = engine.step

    def step_slowly():
        time.sleep(0.01)
        step()

    monkeypatch.setattr(engine, "step", step_slowly)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.usefixtures("slow_steps")
def test_disconnect_aborts_the_request(stream, server, engine):
    scheduler = engine.scheduler
    first_step = scheduler.step_count
    with closing(server.start_request("/v1/completions", LONG_BODY | {"stream": stream, "n": 16})):
        wait_until(lambda: scheduler.running)
    wait_until(lambda: not scheduler.running and not scheduler.waiting_count)
    assert scheduler.step_count - first_step < 250
    assert server.request("/v1/completions", SHORT_BODY | {"n": 64, "max_tokens": 0}).status_code == 200


@pytest.mark.usefixtures("slow_steps")
def test_short_request_overtakes_one_that_fills_the_batch(server, engine):
    scheduler = engine.scheduler
    with closing(server.start_request("/v1/completions", LONG_BODY | {"n": 63})):
        wait_until(lambda: len(scheduler.running) == engine.max_batch)
        first_step = scheduler.step_count
        assert server.request("/v1/completions", SHORT_BODY).json()["usage"]["completion_tokens"] == 4
        assert scheduler.step_count - first_step < 250

        response = server.request("/v1/completions", SHORT_BODY | {"n": 2})
        assert (response.status_code, response.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    wait_until(lambda: not scheduler.running)


def start_unread_stream(server):
    """Request some tens of megabytes, which exceed the sockets' buffers, and wait until they have been generated."""
    token_count = server.get_metrics()["generated_tokens_total"] + 64
    body = SHORT_BODY | {"prompt": [5] * 500, "echo": True, "logprobs": 20, "n": 64, "max_tokens": 1, "stream": True}
    connection = server.start_request("/v1/completions", body)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    wait_until(lambda: server.get_metrics()["generated_tokens_total"] == token_count)
    return connection


def test_unread_stream_frees_its_queue_slots_and_does_not_block_shutdown(runtimes, monkeypatch):
    monkeypatch.setattr(launcher, "WRITE_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(launcher, "SHUTDOWN_WRITE_TIMEOUT_SECONDS", 0.1)
    with run_server(runtimes, max_queue=64) as server:  # fails if shutdown times out
        connection = start_unread_stream(server)
        wait_until(lambda: server.request("/v1/completions", SHORT_BODY | {"n": 64, "max_tokens": 0})[0] == 200)
    connection.close()


def test_unread_stream_is_disconnected_after_the_write_timeout(server, monkeypatch):
    is_disconnected = threading.Event()
    connection_lost = launcher.WriteTimeoutProtocol.connection_lost

    def record_connection_lost(protocol, error):
        if protocol.cycle and not protocol.cycle.response_complete:
            is_disconnected.set()
        connection_lost(protocol, error)

    monkeypatch.setattr(launcher.WriteTimeoutProtocol, "connection_lost", record_connection_lost)
    monkeypatch.setattr(launcher, "WRITE_TIMEOUT_SECONDS", 0.1)
    with closing(start_unread_stream(server)):
        wait_until(is_disconnected.is_set)


@pytest.mark.parametrize("stream", [True, False])
def test_failed_step_fails_only_its_requests(stream, server, engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine.scheduler.runners[0], "execute_model", None)
        response = server.request("/v1/completions", SHORT_BODY | {"stream": stream})
    assert response.status_code == (200 if stream else 500)
    assert '"server_error"' in response.text
    assert server.request("/v1/completions", SHORT_BODY).status_code == 200


def test_unexpected_exception_is_logged_without_its_message(server, runtimes, monkeypatch, caplog):
    def raise_error(text):
        raise KeyError(text)

    monkeypatch.setattr(runtimes["base"].ensemble.encoder, "encode_text", raise_error)
    response = server.request("/v1/completions", SHORT_BODY | {"prompt": "private"})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "KeyError" in caplog.text
    assert "private" not in caplog.text + response.text
