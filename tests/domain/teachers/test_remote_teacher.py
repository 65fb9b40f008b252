"""The URL teacher, against a mock server on the loopback interface."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from fixtures.target_domain import ADAPT_OPTIONS, CLASS_NAMES, find_true_class, make_target_rows, measure_gain
from openai.types.chat.chat_completion import Choice

from regraft import RegraftError, adapt
from regraft.domain.teachers.remote import MAX_RETRIES, RemoteTeacher, parse_class_probabilities

TEXTS, _ = make_target_rows(230)


class MockHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_json(200, {"data": [{"id": name} for name in self.server.model_names]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.headers, body))
        answer = CLASS_NAMES[find_true_class(body["messages"][0]["content"])]
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer.title()}}
        self.send_json(self.server.get_status(body), {"choices": [choice]})

    def send_json(self, status, value):
        payload = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *arguments):
        pass


class MockServer(ThreadingHTTPServer):
    request_queue_size = 32


@pytest.fixture
def server():
    with MockServer(("127.0.0.1", 0), MockHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.model_names = ["/srv/models/mock"]
        server.requests = []
        server.get_status = lambda body: 200
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def request_classes(server, texts):
    return RemoteTeacher(server.url).compute_outputs(texts, CLASS_NAMES, None).scores.argmax(1).tolist()


def test_url_teacher_gains_and_stores_only_the_model_name(server, trained_bert):
    overlay = adapt(trained_bert.classifier, TEXTS, teacher=server.url, **ADAPT_OPTIONS)
    assert overlay.teaching.teachers == {"mock": 1.0}
    assert measure_gain(trained_bert.classifier, overlay) > 0.1


def test_failed_run_resumes_without_repeating_cached_requests(server):
    texts = list(dict.fromkeys(TEXTS))[:40]
    server.get_status = lambda body: 503 if texts[30] in body["messages"][0]["content"] else 200
    with pytest.raises(RegraftError, match="the same command resumes"):
        request_classes(server, texts)
    assert sum(texts[30] in body["messages"][0]["content"] for _, body in server.requests) == 1 + MAX_RETRIES
    server.requests.clear()
    server.get_status = lambda body: 200
    assert request_classes(server, texts) == [find_true_class(text) for text in texts]
    request_classes(server, texts)
    assert len(server.requests) == 10


def test_rate_limit_is_retried_and_unsupported_options_are_dropped(server):
    server.get_status = lambda body: 429 if len(server.requests) == 1 else 400 if "logprobs" in body else 200
    assert request_classes(server, TEXTS[:1]) == [find_true_class(TEXTS[0])]
    assert len(server.requests) == 3


def test_only_the_teacher_key_is_sent(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private")
    request_classes(server, TEXTS[:1])
    monkeypatch.setenv("REGRAFT_TEACHER_API_KEY", "teacher-key")
    request_classes(server, TEXTS[1:2])
    assert "private" not in "".join(str(headers) for headers, _ in server.requests)
    assert server.requests[-1][0]["Authorization"] == "Bearer teacher-key"


@pytest.mark.parametrize(("status", "message"), [(401, "REGRAFT_TEACHER_API_KEY"), (307, "failed")])
def test_authentication_error_and_redirect_fail_after_one_request(status, message, server):
    server.get_status = lambda body: status
    with pytest.raises(RegraftError, match=message):
        request_classes(server, TEXTS[:1])
    assert len(server.requests) == 1


def test_ambiguous_model_and_credentials_in_url_are_rejected(server):
    server.model_names = ["first", "second"]
    with pytest.raises(RegraftError, match="teacher_model"):
        RemoteTeacher(server.url)
    assert RemoteTeacher(server.url, "second").name == "second"
    with pytest.raises(RegraftError, match="API key"):
        RemoteTeacher(server.url.replace("//", "//user:password@"))


@pytest.mark.parametrize(
    ("content", "first_tokens", "expected"),
    [
        ("**Not spam**.", {}, [0, 1]),
        ("<think>Is it spam?</think>not spam", {}, [0, 1]),
        ("Spammer", {}, [0, 0]),
        (None, {}, [0, 0]),
        ("spam", {"sp": 0.6, " Not": 0.2, "The": 0.1}, [0.75, 0.25]),
        ("The class is spam", {"The": 0.9, "not": 0.1}, [1, 0]),
    ],
)
def test_answers_are_parsed(content, first_tokens, expected):
    alternatives = [{"token": token, "logprob": math.log(probability)} for token, probability in first_tokens.items()]
    logprobs = {"content": [{"token": "", "logprob": 0, "top_logprobs": alternatives}]}
    choice = Choice(index=0, finish_reason="stop", message={"role": "assistant", "content": content}, logprobs=logprobs)
    np.testing.assert_allclose(parse_class_probabilities(choice, ["spam", "not spam"]), expected)
