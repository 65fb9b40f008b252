"""Which request bodies are accepted, and the errors for the others."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from regraft.engine.sampling_params import SamplingParams
from regraft.errors import RegraftError
from regraft.server.protocol import ChatCompletionRequest, CompletionRequest

BODY = {"model": "tuned", "prompt": "a", "temperature": 0, "max_tokens": 4}


@pytest.mark.parametrize(
    ("fields", "status_code", "message"),
    [
        ({"model": "missing"}, 404, "isn't loaded"),
        ({"suffix": "b"}, 400, "doesn't support `suffix`"),
        ({"temprature": 1}, 400, "use temperature"),
        ({"max_new_tokens": 1}, 400, "use max_tokens"),
        ({"self": 1}, 400, "Unknown field"),
        ({"n": 1000}, 400, "128"),
        ({"n": 65}, 400, "`--max-queue` is 64"),
        ({"prompt": ["a"] * 3, "n": 50}, 400, "limit of 128 choices"),
        ({"stop": ["a"] * 17}, 400, "17 strings, and the limit is 16"),
        ({"stop": "a" * 257}, 400, "the limit is 256"),
        ({"alpha": 1e39}, 400, "`alpha`"),
        ({"logit_bias": {"100000": 1}}, 400, "token id 100000"),
        ({"prompt": [-1]}, 400, "token id -1"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": "\ud800"}, 400, "nicode"),
        ({"prompt": {"a": 1}}, 400, "`prompt` can't be"),
        ({"prompt": "a" * (4 << 20)}, 413, "limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_field_is_named(fields, status_code, message, server):
    response = server.request("/v1/completions", BODY | fields)
    error = response.json()["error"]
    assert response.status_code == status_code
    assert message in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("prompt", ["0123456789" * 60, "a" * 100_000, [5] * 512], ids=["text", "huge", "token_ids"])
def test_long_prompt_has_the_context_length_code(prompt, server):
    response = server.request("/v1/completions", BODY | {"prompt": prompt})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_error_names_the_request_field(server):
    error = server.request("/v1/completions", BODY | {"min_tokens": -1}).json()["error"]
    assert error["param"] == "min_tokens"


@pytest.mark.parametrize("body", [b"{", b"[]", b"[" * 100_000, b"\xff"], ids=["truncated", "list", "deep", "binary"])
def test_body_must_be_a_json_object(body, server):
    assert server.request("/v1/completions", body).status_code == 400


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0},
        {"top_k": -1},
        {"metadata": {"chat_id": "1"}, "user": "me", "store": True, "service_tier": "default"},
        {"logit_bias": {}, "suffix": None, "best_of": 1, "stop": []},
        {"stream_options": {"include_usage": True, "include_obfuscation": True}},
    ],
)
def test_harmless_fields_do_not_change_the_text(fields, server):
    expected = server.request("/v1/completions", BODY).json()["choices"]
    assert server.request("/v1/completions", BODY | fields).json()["choices"] == expected


def test_extreme_numbers_fail_no_other_request(server):
    extremes = [1e39, -1e39, 1e308, 1e-46, 5e-324, 1e6, -1e6, 1e-6, 10**400, -(10**400), 2**63, float("nan")]
    names = ["alpha", "temperature", "top_k", "top_p", "min_p", "plausibility", "seed", "min_tokens", "logprobs"]
    names += ["repetition_penalty", "presence_penalty", "frequency_penalty", "n"]
    overrides = [{name: value} for name in names for value in extremes]
    overrides += [{"logit_bias": {"5": value}} for value in extremes]
    overrides += [{"logit_bias": {str(2**63): 1}}, {"prompt": [2**63]}, {"max_tokens": 10**400, "stop": list("aeiou")}]
    sampled_body = BODY | {"temperature": 1, "seed": 0, "max_tokens": 2}
    long_body = BODY | {"max_tokens": 200, "min_tokens": 200}
    expected = server.request("/v1/completions", long_body).json()["choices"]

    with ThreadPoolExecutor(4) as pool:
        long_response = pool.submit(server.request, "/v1/completions", long_body)
        responses = pool.map(lambda fields: server.request("/v1/completions", sampled_body | fields), overrides)
        for fields, response in zip(overrides, responses, strict=True):
            assert response.status_code in (200, 400), (fields, response.text)
    assert long_response.result().json()["choices"] == expected


@pytest.mark.parametrize("name", ["prompt", "stop", "alpha", "messages"])
def test_huge_invalid_list_is_refused_at_its_first_item(name):
    body_class = ChatCompletionRequest if name == "messages" else CompletionRequest
    body = json.dumps({"model": "tuned", name: [None] * 500_000}).encode()
    start_time = time.thread_time()
    with pytest.raises(RegraftError, match=name):
        body_class.from_json(body)
    assert time.thread_time() - start_time < 0.5  # an error for each item takes several seconds


def test_every_sampling_parameter_is_a_request_field():
    values = {"min_p": 0.1, "seed": 3, "draft": False, "alpha": [0.5], "stop": "a"}
    body = CompletionRequest(model="tuned", prompt="a", max_tokens=7, min_tokens=2, **values)
    assert body.to_sampling_params() == SamplingParams(max_new_tokens=7, min_new_tokens=2, temperature=1, **values)
