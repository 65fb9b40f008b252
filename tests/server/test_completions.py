"""/v1/completions and /v1/models, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from fixtures.tiny_models import PROMPTS

from regraft import ProxyModel

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's warning for /v1/completions

GREEDY = {"model": "tuned", "temperature": 0, "max_tokens": 12}


def test_text_and_token_id_batches_equal_the_library(server, model):
    stop = next(character for character in model.generate(PROMPTS[2], alpha=0.5).text[3:] if character.isascii())
    expected = [completion.text for completion in model.generate(PROMPTS, max_new_tokens=12, alpha=0.5, stop=stop)]
    for prompts in (PROMPTS, [model.tokenizer.encode(prompt) for prompt in PROMPTS]):
        response = server.openai.completions.create(prompt=prompts, stop=stop, extra_body={"alpha": 0.5}, **GREEDY)
        assert [choice.text for choice in response.choices] == expected


@pytest.mark.parametrize("name", ["tuned", "silent"])
def test_echo_scores_the_prompt_and_one_more_token(name, server, runtimes):
    model = ProxyModel(runtimes[name])
    score = model.score("the lazy", " dog jumps")
    token_ids = model.tokenizer.encode("the lazy") + score.token_ids
    options = {"model": name, "prompt": [token_ids], "echo": True, "logprobs": 1, "temperature": 0}

    logprobs = server.openai.completions.create(max_tokens=1, **options).choices[0].logprobs
    assert len(logprobs.token_logprobs) == len(token_ids) + 1
    assert logprobs.token_logprobs[0] is None
    actual = logprobs.token_logprobs[-1 - len(score.token_ids) : -1]
    assert actual == pytest.approx(score.token_logprobs, rel=1e-4, abs=1e-3)
    assert logprobs.token_logprobs[-1] == max(logprobs.top_logprobs[-1].values())
    assert logprobs.text_offset[-1] == len("".join(logprobs.tokens[:-1])) == len("the lazy dog jumps")
    assert server.openai.completions.create(max_tokens=0, **options).choices[0].text == "the lazy dog jumps"


def test_streamed_echo_equals_the_whole_response(server):
    options = GREEDY | {"prompt": "the lazy", "echo": True, "logprobs": 2, "n": 2, "temperature": 1, "seed": 3}
    response = server.openai.completions.create(**options)
    deltas = [chunk.choices[0] for chunk in server.openai.completions.create(stream=True, **options)]
    for choice in response.choices:
        choice_deltas = [delta for delta in deltas if delta.index == choice.index]
        assert "".join(delta.text for delta in choice_deltas) == choice.text
        assert [token for delta in choice_deltas for token in delta.logprobs.tokens] == choice.logprobs.tokens
        offsets = [offset for delta in choice_deltas for offset in delta.logprobs.text_offset]
        assert offsets == choice.logprobs.text_offset


def test_logit_bias_forces_a_token(server, model):
    [token_id] = model.tokenizer.encode("x")
    response = server.openai.completions.create(prompt="a", logit_bias={str(token_id): 100}, **GREEDY)
    assert response.choices[0].text == "x" * 12


def test_experts_and_the_base_run_concurrently(server, runtimes):
    def complete(name):
        return server.openai.completions.create(prompt="a", **GREEDY | {"model": name}).choices[0].text

    names = ["tuned", "other", "base"] * 4
    with ThreadPoolExecutor(len(names)) as pool:
        texts = list(pool.map(complete, names))
    assert texts == [ProxyModel(runtimes[name]).generate("a", max_new_tokens=12).text for name in names]
    assert len(set(texts)) > 1


def test_models_lists_the_experts_and_the_base(server):
    assert [card.id for card in server.openai.models.list()] == ["tuned", "other", "silent", "base"]
    card = server.openai.models.retrieve("tuned")
    assert (card.type, card.alpha) == ("expert", 1.0)
    assert server.request("/v1/models/missing").status_code == 404


def test_metrics_count_tokens_and_latencies(server):
    before = server.get_metrics()
    server.openai.completions.create(prompt="a", n=2, extra_body={"min_tokens": 12}, **GREEDY)
    after = server.get_metrics()
    increases = {name: after[name] - before[name] for name in after}
    assert increases["generated_tokens_total"] == 24
    assert increases["time_to_first_token_seconds_count"] == 2
    assert 2 <= increases["inter_token_latency_seconds_count"] <= 22
    assert after["tokens_per_second"] > 0
    assert after["queue_depth"] == 0
    assert 0 < after["draft_acceptance"] <= 1
