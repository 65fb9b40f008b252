"""Admission, fairness among clients, preemption and failure handling."""

from collections import Counter

import pytest
from fixtures.tiny_models import get_token_ids, load_proxy_model, make_ensemble_models
from hypothesis import given, settings
from hypothesis import strategies as st

from regraft import RegraftError, SamplingParams
from regraft.engine.engine import Engine
from regraft.engine.request import RequestStatus
from regraft.proxy.model import get_runtime


@pytest.fixture(scope="module")
def runtime(model_paths):
    return get_runtime(load_proxy_model(*model_paths))


def create_engine(runtime, cache_tokens=4096, max_batch=8):
    runners = list(runtime.runners.values())
    return Engine(runners, cache_tokens * sum(runner.bytes_per_token for runner in runners), max_batch, None)


def create_request(runtime, prompt_length=4, new_tokens=100, first_token=10, **options):
    prompt = runtime.ensemble.encoder.encode_token_ids([first_token] + [20] * (prompt_length - 1))
    params = SamplingParams(max_new_tokens=new_tokens, min_new_tokens=new_tokens, **options)
    return runtime.create_generation_request(prompt, params)


def add_requests(engine, client, requests):
    for request in requests:
        engine.add_request(request, client)
    return requests


def test_one_client_is_served_in_order(runtime):
    engine = create_engine(runtime, max_batch=2)
    requests = add_requests(engine, "client", [create_request(runtime) for _ in range(3)])
    engine.step()
    assert [request.status for request in requests] == [RequestStatus.RUNNING] * 2 + [RequestStatus.WAITING]
    engine.abort_requests(requests[:1])
    engine.step()
    assert [request.status for request in requests] == [RequestStatus.ABORTED] + [RequestStatus.RUNNING] * 2


def test_new_client_takes_slots_from_client_that_fills_batch(runtime):
    engine = create_engine(runtime)
    add_requests(engine, "heavy", [create_request(runtime) for _ in range(20)])
    engine.step()
    [short_request] = add_requests(engine, "short", [create_request(runtime)])
    engine.step()
    assert len(short_request.output_token_ids) == 1
    add_requests(engine, "second heavy", [create_request(runtime) for _ in range(20)])
    engine.step()
    assert sorted(Counter(request.client for request in engine.scheduler.running).values()) == [1, 3, 4]
    preemption_count = engine.scheduler.preemption_count
    engine.step()
    assert engine.scheduler.preemption_count == preemption_count


def test_request_that_does_not_fit_yet_is_overtaken(runtime):
    engine = create_engine(runtime, cache_tokens=480)
    add_requests(engine, "first", [create_request(runtime, prompt_length=200)])
    [large_request] = add_requests(engine, "large", [create_request(runtime, prompt_length=300)])
    [short_request] = add_requests(engine, "short", [create_request(runtime)])
    engine.step()
    assert large_request.status is RequestStatus.WAITING
    assert len(short_request.output_token_ids) == 1


def test_short_prompt_is_computed_before_long_prompts(runtime):
    engine = create_engine(runtime)
    add_requests(engine, "long", [create_request(runtime, 400, first_token=index) for index in range(10, 16)])
    [short_request] = add_requests(engine, "short", [create_request(runtime)])
    engine.step()
    assert len(short_request.output_token_ids) == 1


def test_max_length_is_not_reserved(runtime):
    engine = create_engine(runtime, cache_tokens=512)
    add_requests(engine, "client", [create_request(runtime, new_tokens=480) for _ in range(6)])
    engine.step()
    assert len(engine.scheduler.running) == 6


def test_request_longer_than_cache_is_refused(runtime):
    with pytest.raises(RegraftError, match="cache holds 160"):
        create_engine(runtime, cache_tokens=160).add_request(create_request(runtime, new_tokens=200))


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_preemption_preserves_sampled_output(architecture, tmp_path):
    paths = make_ensemble_models(tmp_path, architecture)
    options = {"max_new_tokens": 90, "min_new_tokens": 90, "temperature": 0.8, "seed": 1, "frequency_penalty": 0.2}
    model = load_proxy_model(*paths)
    bytes_per_token = sum(runner.bytes_per_token for runner in get_runtime(model).runners.values())
    small_model = load_proxy_model(*paths, cache_gb=200 * bytes_per_token / 1e9)
    prompts = ["a", "b", "c"]
    assert get_token_ids(small_model.generate(prompts, **options)) == get_token_ids(model.generate(prompts, **options))
    assert get_runtime(small_model).engine.scheduler.preemption_count > 0


def test_preempted_scoring_request_resumes(runtime):
    prompt = runtime.ensemble.encoder.encode_token_ids([10, 11])
    token_ids = list(range(20, 220))
    engine = create_engine(runtime, max_batch=2)
    [expected] = engine.run_requests([runtime.create_scoring_request(prompt, token_ids)])
    add_requests(engine, "heavy", [create_request(runtime, prompt_length=400)])
    [request] = add_requests(engine, "heavy", [runtime.create_scoring_request(prompt, token_ids)])
    engine.step()
    assert 0 < len(request.logprobs) < len(token_ids)
    add_requests(engine, "short", [create_request(runtime, new_tokens=2)])
    for _ in range(10):
        engine.step()
    assert engine.scheduler.preemption_count == 1
    assert request.get_score().token_logprobs == pytest.approx(expected.get_score().token_logprobs, abs=1e-3)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 150), st.integers(1, 40)), min_size=1, max_size=10))
def test_any_arrival_pattern_finishes_and_frees_cache(runtime, arrivals):
    engine = create_engine(runtime, cache_tokens=208, max_batch=3)
    requests = []
    for client, prompt_length, new_tokens in arrivals:
        requests += add_requests(engine, client, [create_request(runtime, prompt_length, new_tokens)])
        engine.step()
        assert len(engine.scheduler.running) <= 3
    for _ in range(sum(new_tokens + 2 for _, _, new_tokens in arrivals)):
        engine.step()
    assert [len(request.output_token_ids) for request in requests] == [new_tokens for _, _, new_tokens in arrivals]
    assert not any(any(runner.block_pool.ref_counts) for runner in runtime.runners.values())


def test_failed_step_fails_running_requests_and_keeps_waiting_ones(runtime, monkeypatch):
    engine = create_engine(runtime, max_batch=1)
    requests = add_requests(engine, "client", [create_request(runtime, new_tokens=1) for _ in range(2)])
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(runtime.runners[runtime.ensemble.base], "execute_model", None)
        engine.step()
    engine.step()
    assert [request.status for request in requests] == [RequestStatus.FAILED, RequestStatus.LENGTH]
