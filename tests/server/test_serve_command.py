"""`regraft serve`."""

import signal
import subprocess
import sys

import pytest
from fixtures.loopback_server import TIMEOUT_SECONDS, ServerClient

from regraft.cli.serve import parse_named_locations, parse_origin
from regraft.errors import RegraftError


def test_names_come_from_the_prefix_the_directory_or_the_hub_name(tmp_path):
    directory = tmp_path / "a=b"
    directory.mkdir()
    actual = parse_named_locations(["chat=owner/expert", "owner/other", str(directory)])
    assert actual == {"chat": "owner/expert", "owner/other": "owner/other", "a=b": str(directory)}
    with pytest.raises(RegraftError, match="Two models would be named 'chat'"):
        parse_named_locations(["chat=owner/expert"], reserved_names=["chat"])


def test_origin_is_normalized_or_refused():
    assert parse_origin("https://App.example.invalid:8443/") == "https://app.example.invalid:8443"
    with pytest.raises(RegraftError, match="a scheme and a host"):
        parse_origin("app.example.invalid")


def test_public_address_needs_a_key(cli, model_paths):
    assert "--api-key" in cli("serve", "--base", model_paths[0], "--host", "0.0.0.0", status=2).err


def test_sigterm_finishes_running_requests_and_no_text_is_logged(flags):
    command = [sys.executable, "-m", "regraft", "serve", *flags, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving expert, base"))
            client = ServerClient(int(line.rpartition(":")[2]))
            messages = [{"role": "user", "content": "private"}]
            stream = client.openai.chat.completions.create(
                model="expert", messages=messages, max_tokens=300, stream=True, extra_body={"min_tokens": 300}
            )
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason == "length"
            assert "private" not in process.communicate(timeout=TIMEOUT_SECONDS)[1]
        finally:
            process.kill()
