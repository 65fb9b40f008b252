"""A remote base, on `regraft serve` and on loopback mocks of other servers."""

import json
import math
import shutil
import threading

import pytest
import torch
from fixtures.llama_cpp_server import run_llama_server, write_gguf
from fixtures.loopback_server import run_server
from fixtures.mock_base_server import run_mock_base_server
from fixtures.tiny_models import PROMPTS, get_token_ids, load_proxy_model, make_model, make_tokenizer

from regraft import RegraftError, train_expert
from regraft.proxy.model import get_runtime
from regraft.runners.remote.connection import API_KEY_VARIABLE
from regraft.runners.remote.runner import fill_omitted_logprobs
from regraft.server.app import split_runtime

SHORT_PROMPTS = [PROMPTS[0], PROMPTS[1], PROMPTS[4]]
FIXED_LENGTH = {"min_new_tokens": 16, "max_new_tokens": 16}
NO_BACKOFF = {"Retry-After-Ms": "1"}
ROWS = [{"prompt": f"What is {number}?", "answer": "the lazy dog"} for number in range(12)]


@pytest.fixture
def vllm(model_paths):
    with run_mock_base_server(model_paths[0], "vllm") as server:
        yield server


@pytest.fixture(scope="module")
def regraft_server(model):
    with run_server(split_runtime(get_runtime(model), "base", ["tuned"])) as client:
        yield client


def create_flags(url, model_paths):
    return ["--base", url, "--expert", model_paths[1], "--anti-expert", model_paths[2], "--device", "cpu"]


def assert_equals_local_model(remote_model, local_model):
    for options in ({}, {"temperature": 1.0, "seed": 3}):
        actual = remote_model.generate(SHORT_PROMPTS, max_new_tokens=6, **options)
        assert get_token_ids(actual) == get_token_ids(local_model.generate(SHORT_PROMPTS, max_new_tokens=6, **options))
    expected = local_model.score(PROMPTS[0], " the lazy dog").token_logprobs
    assert remote_model.score(PROMPTS[0], " the lazy dog").token_logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("owner", "protocol_name"),
    [("vllm", "vLLM"), ("sglang", "SGLang"), ("llamacpp", "llama.cpp"), ("other", "OpenAI completions")],
)
def test_whole_vocabulary_gives_the_local_output(owner, protocol_name, model_paths, model):
    with run_mock_base_server(model_paths[0], owner) as server:
        remote_model = load_proxy_model(server.url, *model_paths[1:])
        base = remote_model.lineup.base
        assert (base.protocol.name, base.context_length) == (protocol_name, 256 if owner == "llamacpp" else 400)
        assert_equals_local_model(remote_model, model)


def test_regraft_serve_gives_the_local_output(regraft_server, model_paths, model):
    assert_equals_local_model(load_proxy_model(f"{regraft_server.url}/v1", *model_paths[1:]), model)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")
def test_llama_cpp_gives_the_local_output(model_paths, model, tmp_path):
    pytest.importorskip("gguf")
    write_gguf(model_paths[0], tmp_path / "tiny.gguf")
    with run_llama_server(tmp_path / "tiny.gguf") as url:
        remote_model = load_proxy_model(url, *model_paths[1:])
        base = remote_model.lineup.base
        assert (base.protocol.name, base.slot_count, base.context_length) == ("llama.cpp", 2, 512)
        assert_equals_local_model(remote_model, model)


@pytest.mark.parametrize("fields", [{"positions": 3}, {"prompt": []}, {"prompt": [5] * 200, "positions": 200}])
def test_top_logprobs_route_refuses_invalid_sizes(fields, regraft_server):
    body = {"model": "base", "prompt": [5, 6], "top_k": 100_000} | fields
    assert regraft_server.request("/v1/top_logprobs", body).status_code == 400


def test_request_to_our_server_cannot_name_a_url(regraft_server, vllm):
    assert regraft_server.request("/v1/top_logprobs", {"model": vllm.url, "prompt": [5]}).status_code == 404
    assert not vllm.requests


def test_drafting_saves_calls_and_preserves_the_output_at_small_k(vllm, model_paths):
    model = load_proxy_model(vllm.url, *model_paths[1:], base_top_k=3)
    usage = model.base_usage
    initial_count = usage.call_count
    expected = model.generate(PROMPTS[0], draft=False, temperature=0.5, seed=1, **FIXED_LENGTH).token_ids
    assert usage.call_count - initial_count == 16
    assert model.generate(PROMPTS[0], temperature=0.5, seed=1, **FIXED_LENGTH).token_ids == expected
    assert usage.call_count - initial_count - 16 < 13


def test_calls_of_a_batch_are_in_flight_together(vllm, model_paths):
    model = load_proxy_model(vllm.url, *model_paths[1:])
    barrier = threading.Barrier(len(SHORT_PROMPTS), timeout=30)
    arrival_indices = []
    vllm.before_completion = lambda body: arrival_indices.append(barrier.wait())
    model.generate(SHORT_PROMPTS, max_new_tokens=1)
    assert sorted(arrival_indices) == [0, 1, 2]


def test_omitted_tokens_share_the_leftover_mass_by_the_prior_up_to_the_last_returned_token():
    probabilities = torch.tensor([[0.5, 0.3, 0.0, 0.0], [0.5, 0.1, 0.0, 0.0], [0.4, 0.3, 0.2, 0.1]])
    logprobs = probabilities.log()
    fill_omitted_logprobs(logprobs, torch.tensor([9.0, 9.0, math.log(9), 0.0]).expand(3, -1))
    expected = torch.tensor([[0.5, 0.3, 0.18, 0.02], [0.5, 0.1, 0.1, 0.04], [0.4, 0.3, 0.2, 0.1]])
    torch.testing.assert_close(logprobs.exp(), expected)
    logprobs = probabilities.log()
    fill_omitted_logprobs(logprobs, None)
    torch.testing.assert_close(logprobs[0].exp(), torch.tensor([0.5, 0.3, 0.1, 0.1]))


def test_expert_can_end_an_answer_with_a_token_that_the_server_omits(vllm, model_paths, tmp_path):
    def prefer_end_token(model):
        model.transformer.ln_f.bias[0] = 30.0
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[0, 0] = 10.0

    expert = make_model(tmp_path, "gpt2", edit=prefer_end_token)
    model = load_proxy_model(vllm.url, expert, model_paths[2], base_top_k=1)
    assert 0 not in model.lineup.base.protocol.fetch_top_logprobs(PROMPTS[0]).rows[0]
    completion = model.generate(PROMPTS[0])
    assert (completion.token_ids, completion.finish_reason) == ([], "stop")


def test_default_top_k_is_lowered_to_the_limit_of_the_server_and_a_given_one_is_not(vllm, model_paths):
    vllm.max_logprobs = 20
    assert load_proxy_model(vllm.url, *model_paths[1:]).lineup.base.protocol.top_k == 20
    with pytest.raises(RegraftError, match="the limit is 20"):
        load_proxy_model(vllm.url, *model_paths[1:], base_top_k=50)


@pytest.mark.parametrize(
    ("owner", "message"), [("chat", "can't continue a partial answer"), ("no logprobs", "no top log-probabilities")]
)
def test_unusable_server_is_refused_with_the_reason(owner, message, model_paths):
    with run_mock_base_server(model_paths[0], owner) as server, pytest.raises(RegraftError, match=message):
        load_proxy_model(server.url, *model_paths[1:])


def test_other_tokenizer_is_refused_even_if_the_token_counts_are_equal(vllm, model_paths, tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    assert load_proxy_model(vllm.url, base_tokenizer=tmp_path).generate("a", **FIXED_LENGTH).finish_reason == "length"
    tokenizer_file = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = tokenizer_file["model"]["vocab"]
    tokenizer_file["model"]["vocab"] = {
        token: 303 - index if index > 3 else index for token, index in vocabulary.items()
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer_file))
    with pytest.raises(RegraftError, match=r"is not that of tiny.*`base_tokenizer`"):
        load_proxy_model(vllm.url, base_tokenizer=tmp_path)


def test_options_that_do_not_apply_are_refused(vllm, model_paths):
    with pytest.raises(RegraftError, match="`base_model` applies only"):
        load_proxy_model(model_paths[0], base_model="tiny")
    with pytest.raises(RegraftError, match="/srv/models/tiny"):
        load_proxy_model(vllm.url, *model_paths[1:], base_model="other")
    with pytest.raises(RegraftError, match="`quantize`"):
        load_proxy_model(vllm.url, *model_paths[1:], quantize="int8")


def test_only_the_base_key_is_sent_and_no_error_shows_it(vllm, model_paths, monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, "base-secret")
    monkeypatch.setenv("OPENAI_API_KEY", "openai-secret")
    monkeypatch.setenv("OPENAI_ORG_ID", "openai-organization")
    vllm.before_completion = lambda body: (400, {}, {"error": {"message": "bad key base-secret"}})
    with pytest.raises(RegraftError, match=r"bad key \[key\]"):
        load_proxy_model(vllm.url, *model_paths[1:])
    assert {headers["Authorization"] for _, headers, _ in vllm.requests} == {"Bearer base-secret"}
    assert not any("openai-" in str(headers) for _, headers, _ in vllm.requests)
    with pytest.raises(RegraftError, match=API_KEY_VARIABLE) as error:
        load_proxy_model(vllm.url.replace("//", "//user:url-secret@"), *model_paths[1:])
    assert "url-secret" not in str(error.value)


def test_redirect_is_not_followed(vllm, model_paths):
    vllm.before_completion = lambda body: (307, {"Location": f"{vllm.url}/elsewhere"}, {})
    with pytest.raises(RegraftError, match="redirects"):
        load_proxy_model(vllm.url, *model_paths[1:])
    assert {path for path, _, _ in vllm.requests} == {"/v1/models", "/v1/completions"}


def test_rate_limits_server_errors_and_dropped_connections_are_retried(vllm, model_paths, model):
    remote_model = load_proxy_model(vllm.url, *model_paths[1:])
    failures = [(None, {}, {}), (429, NO_BACKOFF, {}), (503, NO_BACKOFF, {}), (500, NO_BACKOFF, {})]
    vllm.before_completion = lambda body: failures.pop(0) if failures else None
    actual = remote_model.generate(PROMPTS[0], max_new_tokens=4)
    assert actual.token_ids == model.generate(PROMPTS[0], max_new_tokens=4).token_ids
    assert not failures


def test_file_job_keeps_its_results_through_an_outage_and_a_rejected_row(
    vllm, model_paths, model, cli, jsonl, tmp_path
):
    prompt_ids = [model.tokenizer.encode(prompt) for prompt in SHORT_PROMPTS]
    output_path = tmp_path / "output.jsonl"
    command = ["proxy", "generate", *create_flags(vllm.url, model_paths), "--dtype", "float32", "--max-new-tokens", 1]
    command += ["--input", jsonl([{"prompt": prompt} for prompt in SHORT_PROMPTS]), "--output", output_path]

    vllm.before_completion = lambda body: body["prompt"] == prompt_ids[1] and (503, NO_BACKOFF, {})
    assert "status 503" in cli(*command, "--max-batch", 1, status=2).err
    vllm.before_completion = lambda body: body["prompt"] == prompt_ids[1] and (400, {}, {"message": "too long"})
    assert "too long" in cli(*command, status=2).err
    vllm.before_completion = lambda body: None
    vllm.requests.clear()
    assert f"4 calls to {vllm.url}" in cli(*command).err  # Three of them probe the server.
    assert [body["prompt"] for _, _, body in vllm.requests if body.get("prompt") in prompt_ids] == [prompt_ids[1]]
    expected = [completion.text for completion in model.generate(SHORT_PROMPTS, max_new_tokens=1)]
    assert [json.loads(line)["completion"] for line in output_path.read_text().split("\n") if line] == expected


def test_training_calibration_evaluation_and_explanation_accept_a_url(vllm, model_paths, cli, jsonl, tmp_path):
    expert = tmp_path / "expert"
    options = {"epochs": 1, "dtype": "float32", "device": "cpu", "validation": 0.3}
    train_expert(ROWS, model_paths[2], expert, base=vllm.url, base_top_k=20, learning_rate=0.01, **options)
    metadata = (expert / "regraft.json").read_text()
    assert "remote:tiny" in metadata
    assert "127.0.0.1" not in metadata

    flags = ["--base", vllm.url, "--base-top-k", 20, "--expert", expert, "--device", "cpu", "--json"]
    data_path = jsonl([row | {"prompt": f"{row['prompt']}?"} for row in ROWS[:4]])
    assert cli("proxy", "calibrate", data_path, *flags).json()["rows"] == 4
    assert cli("proxy", "eval", data_path, *flags, "--max-new-tokens", 2).json()["rows"] == 4
    assert cli("proxy", "explain", "What is 1?", *flags, "--max-new-tokens", 2).json()["models"]["base"] == vllm.url


def test_pair_with_another_tokenizer_steers_a_remote_base_like_a_local_one(vllm, model_paths, tmp_path):
    tokenizer = make_tokenizer(["zebra zoo zigzag puzzle jazz quiz fizzy waltz " * 3])
    pair = [make_model(tmp_path / str(noise_std), noise_std=noise_std, tokenizer=tokenizer) for noise_std in (0.03, 0)]
    remote_model = load_proxy_model(vllm.url, *pair, base_tokenizer=model_paths[0])
    assert_equals_local_model(remote_model, load_proxy_model(model_paths[0], *pair))
