"""Steering a base whose tokenizer differs from the pair's."""

import math
from types import SimpleNamespace

import pytest
import torch
from fixtures.scripted_models import create_byte_fallback_tokenizer, create_byte_level_tokenizer
from fixtures.tiny_models import CORPUS, PROMPTS, load_proxy_model, make_model, make_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from regraft import RegraftError, SamplingParams, calibrate, evaluate, explain, train_expert
from regraft.proxy.model import get_runtime
from regraft.runners.base import ModelOutput, ModelRunner, ScheduledSequence, SequenceState
from regraft.runners.byte_aligned import ByteAlignedRunner
from regraft.tokenization.projection import Retokenizer, VocabularyProjection

CPU = torch.device("cpu")
OTHER_CORPUS = ["there is another theory: quite a few brownish foxes jump over lazier doggies, éé ☃ and ☃☃"]


def create_wordpiece_tokenizer():
    words = ["[UNK]", "[SEP]", "the", "##he", *"abeht", *(f"##{letter}" for letter in "abeht")]
    backend = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.decoder = decoders.WordPiece()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", eos_token="[SEP]")


def create_projection(base_tokenizer, inner_tokenizer):
    checkpoints = [
        SimpleNamespace(tokenizer=tokenizer, vocab_size=len(tokenizer), eos_token_ids={tokenizer.eos_token_id})
        for tokenizer in (base_tokenizer, inner_tokenizer)
    ]
    return VocabularyProjection(*checkpoints, CPU)


TOKENIZERS = {
    "byte_level": make_tokenizer(),
    "other_merges": make_tokenizer(OTHER_CORPUS),
    "byte_fallback": create_byte_fallback_tokenizer(),
    "wordpiece": create_wordpiece_tokenizer(),
}
PROJECTIONS = {
    (base, inner): create_projection(TOKENIZERS[base], TOKENIZERS[inner])
    for base in TOKENIZERS
    for inner in TOKENIZERS
    if base != inner
}
FRAGMENTS = ["the", " the", " a", "b", " ", "re", "\n", "é", "☃", "😀", "<s>"]


def join_bytes(encoder, token_ids):
    return b"".join(encoder.token_bytes[token_id] for token_id in token_ids)


@given(st.sampled_from(list(PROJECTIONS)), st.lists(st.sampled_from(FRAGMENTS), max_size=20), st.booleans())
def test_inner_tokens_spell_every_prefix_of_output(names, fragments, is_append_only):
    projection = PROJECTIONS[names]
    if "wordpiece" in names:  # it has only these letters, and no token for a space alone
        fragments = [fragment for fragment in fragments if fragment in FRAGMENTS[:4]]
        is_append_only = is_append_only and names[0] == "wordpiece"
    base_ids = projection.base_encoder.encode("".join(fragments).encode())
    assert join_bytes(projection.base_encoder, base_ids) == "".join(fragments).encode()
    retokenizer = Retokenizer(projection, is_append_only)
    for length, token_id in enumerate(base_ids, 1):
        retokenizer.append(base_ids[0])
        retokenizer.truncate(length - 1)
        retokenizer.append(token_id)
        expected = join_bytes(projection.base_encoder, base_ids[:length])
        if names[1] == "wordpiece":
            expected = expected.rstrip(b" ")
        assert join_bytes(projection.inner_encoder, retokenizer.get_inner_ids(length)) == expected


@pytest.mark.parametrize("text", [*CORPUS, *OTHER_CORPUS, "a\n\n  b ☃", "thethere" * 40])
def test_retokenized_output_equals_tokenizer_output(text):
    projection = PROJECTIONS["byte_level", "other_merges"]
    retokenizer = Retokenizer(projection, is_append_only=False)
    base_ids = TOKENIZERS["byte_level"].encode(text)
    for token_id in base_ids:
        retokenizer.append(token_id)
    assert retokenizer.get_inner_ids(len(base_ids)) == TOKENIZERS["other_merges"].encode(text)


@pytest.mark.parametrize("names", PROJECTIONS)
def test_completed_logits_are_a_distribution(names):
    projection = PROJECTIONS[names]
    generator = torch.Generator().manual_seed(0)
    base_logits, inner_logits = (torch.randn(2, len(TOKENIZERS[name]), generator=generator) for name in names)
    logits = projection.project(inner_logits.softmax(1), [1.0, 0.5], [[], []])
    projection.split_groups(logits, base_logits)
    assert logits.exp().sum(1).tolist() == pytest.approx([1, 1], abs=1e-5)


class TableRunner(ModelRunner):
    """A language model that gives each text of a table its probability, in the tokenizer's own tokens."""

    device = CPU
    dtype = torch.float32
    supports_rollback = True
    bytes_per_token = weight_bytes = operation_count = 1

    def __init__(self, tokenizer, text_probabilities):
        self._vocab_size = len(tokenizer)
        self._table = {(*tokenizer.encode(text), tokenizer.eos_token_id): p for text, p in text_probabilities.items()}

    def execute_model(self, batch):
        [scheduled] = batch
        probabilities = torch.full((scheduled.logits_count, self._vocab_size), 1e-20)
        for row, end in enumerate(range(scheduled.end - scheduled.logits_count + 1, scheduled.end + 1)):
            prefix = tuple(scheduled.sequence.token_ids[1:end])
            for token_ids, probability in self._table.items():
                if token_ids[: len(prefix)] == prefix:
                    probabilities[row, token_ids[len(prefix)]] += probability
        return ModelOutput(probabilities.log(), {scheduled.sequence: 0})

    def match_prefix(self, sequence):
        return 0

    def reset(self, *arguments):
        pass

    allocate = truncate = free = reset


def test_byte_level_base_gets_exact_probability_of_each_text():
    text_probabilities = {" the": 0.3, " the dog": 0.2, " then": 0.1, " th": 0.05, " tree": 0.15, " is ☃": 0.2}
    base_tokenizer = create_byte_level_tokenizer()
    inner_tokenizer = make_tokenizer()
    assert len(inner_tokenizer.encode(" the")) == 1
    inner_runner = TableRunner(inner_tokenizer, text_probabilities)
    runner = ByteAlignedRunner(inner_runner, create_projection(base_tokenizer, inner_tokenizer), None)
    for text, expected in text_probabilities.items():
        output_ids = base_tokenizer.encode(text)
        sequence = SequenceState(runner, [0, *output_ids], prompt_length=1, max_length=20, input_length=1)
        runner.match_prefix(sequence)
        logits = runner.execute_model([ScheduledSequence(sequence, 0, len(sequence.token_ids))]).logits
        runner.complete_logits([torch.zeros_like(logits), logits], [1, 1], 1)
        targets = torch.tensor([*output_ids, base_tokenizer.eos_token_id])
        assert math.exp(logits.gather(1, targets[:, None]).sum()) == pytest.approx(expected, rel=1e-4)


def save_pair(directory, tokenizer, kind="llama", **config):
    expert = make_model(directory / "expert", kind, seed=1, noise_std=0.03, tokenizer=tokenizer, **config)
    return expert, make_model(directory / "anti", kind, seed=1, tokenizer=tokenizer, **config)


@pytest.fixture(scope="module")
def pair_paths(tmp_path_factory):
    return save_pair(tmp_path_factory.mktemp("pair"), TOKENIZERS["other_merges"])


@pytest.fixture(scope="module")
def aligned_model(model_paths, pair_paths):
    return load_proxy_model(model_paths[0], *pair_paths)


def test_permuted_vocabulary_gives_output_of_shared_tokenizer(tmp_path):
    tokenizer = create_byte_level_tokenizer()
    permuted_ids = [*range(255, -1, -1), *range(256, len(tokenizer))]
    permuted_tokenizer = create_byte_level_tokenizer(reverse=True)

    def permute_embeddings(model):
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.copy_(layer.weight[permuted_ids])

    base = make_model(tmp_path / "base", tokenizer=tokenizer)
    shared_model = load_proxy_model(base, *save_pair(tmp_path / "shared", tokenizer))
    permuted_model = load_proxy_model(
        base, *save_pair(tmp_path / "permuted", permuted_tokenizer, edit=permute_embeddings)
    )
    assert not shared_model.lineup.vocabulary.byte_aligned_indices
    assert permuted_model.lineup.vocabulary.byte_aligned_indices == {1, 2}
    expected = shared_model.generate(PROMPTS, max_new_tokens=20)
    assert permuted_model.generate(PROMPTS, max_new_tokens=20) == expected


@pytest.mark.parametrize(
    ("name", "kind"),
    [("other_merges", "llama"), ("byte_fallback", "gpt2"), ("wordpiece", "llama"), ("other_merges", "mamba")],
)
def test_output_is_equal_with_drafts_batches_streams_and_scoring(name, kind, model_paths, tmp_path):
    model = load_proxy_model(model_paths[0], *save_pair(tmp_path, TOKENIZERS[name], kind))
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "temperature": 1.0, "seed": 0, "logprobs": 0}
    prompts = PROMPTS[:2]
    completions = model.generate(prompts, draft=False, **options)
    runtime = get_runtime(model)
    for prompt, expected in zip(prompts, completions, strict=True):
        stream = model.stream(prompt, **options)
        assert "".join(stream) == expected.text == model.tokenizer.decode(expected.token_ids, skip_special_tokens=True)
        assert stream.completion.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        request = runtime.create_scoring_request(model.lineup.encoder.encode_text(prompt), expected.token_ids)
        runtime.engine.run_requests([request])
        assert request.get_score().token_logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    unsteered = model.generate(prompts[0], alpha=0, **options)
    assert unsteered.logprobs != pytest.approx(completions[0].logprobs, abs=1e-3)


def test_accepted_and_rejected_drafts_do_not_change_output(pair_paths, tmp_path):
    # The base and the anti-expert are nearly uniform, so the expert's drafts are often right.
    def shrink_logits(model):
        model.lm_head.weight.mul_(0.1)

    base = make_model(tmp_path / "base", tokenizer=create_byte_level_tokenizer(), edit=shrink_logits)
    anti_expert = make_model(tmp_path / "anti", tokenizer=TOKENIZERS["other_merges"], edit=shrink_logits)
    model = load_proxy_model(base, pair_paths[0], anti_expert)
    runtime = get_runtime(model)
    options = {"max_new_tokens": 40, "min_new_tokens": 40, "temperature": 1.0, "seed": 0}
    prompt = model.lineup.encoder.encode_text(PROMPTS[0])
    [request] = runtime.engine.run_requests([runtime.create_generation_request(prompt, SamplingParams(**options))])
    assert 0 < request.acceptance.accepted_count < request.acceptance.proposed_count
    assert request.output_token_ids == model.generate(PROMPTS[0], draft=False, **options).token_ids


def test_preemption_does_not_change_output(aligned_model, model_paths, pair_paths):
    bytes_per_token = sum(runner.bytes_per_token for runner in get_runtime(aligned_model).engine.scheduler.runners)
    model = load_proxy_model(model_paths[0], *pair_paths, cache_gb=130 * bytes_per_token / 1e9)
    options = {"max_new_tokens": 60, "min_new_tokens": 60}
    prompts = ["a" * 10, "b" * 10]
    assert model.generate(prompts, **options) == aligned_model.generate(prompts, **options)
    assert get_runtime(model).engine.scheduler.preemption_count


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neo"])
def test_output_longer_than_inner_context_is_windowed(kind, model_paths, tmp_path, caplog):
    context = {"n_positions": 40} if kind == "gpt2" else {"max_position_embeddings": 40}
    model = load_proxy_model(model_paths[0], *save_pair(tmp_path, create_byte_level_tokenizer(), kind, **context))
    score = model.score("a", " the" * 30)
    assert len(score.token_ids) == 30
    assert math.isfinite(score.logprob)
    assert "only its later part" in caplog.text


def test_expert_alone_shares_engine_and_keeps_its_vocabulary(aligned_model, pair_paths):
    runtime = get_runtime(aligned_model)
    runtimes = [runtime, runtime.with_ensemble(runtime.ensemble.select_model(1))]
    prompt = "an uncached prompt that fills more than one block of the cache"
    params = SamplingParams(max_new_tokens=8)
    for ordered_runtimes, text in ((runtimes, prompt), (runtimes[::-1], prompt[::-1])):
        requests = [
            view.create_generation_request(view.ensemble.encoder.encode_text(text), params) for view in ordered_runtimes
        ]
        runtime.engine.run_requests(requests)
        actual = {view: request.get_completion() for view, request in zip(ordered_runtimes, requests, strict=True)}
        assert actual[runtimes[0]] == aligned_model.generate(text, max_new_tokens=8)
        assert actual[runtimes[1]] == load_proxy_model(pair_paths[0]).generate(text, max_new_tokens=8)


def test_token_id_prompt_is_translated(aligned_model):
    encoder = aligned_model.lineup.encoder
    assert encoder.encode_token_ids(aligned_model.tokenizer.encode(PROMPTS[0])) == encoder.encode_text(PROMPTS[0])


def test_trained_expert_is_calibrated_evaluated_and_explained(pair_paths, tmp_path):
    base = make_model(tmp_path / "base", tokenizer=create_byte_level_tokenizer())
    rows = [{"question": f"What is {number}?", "answer": "the lazy dog"} for number in range(12)]
    options = {"dtype": "float32", "device": "cpu", "epochs": 12, "learning_rate": 0.01, "validation": 0}
    with pytest.raises(RegraftError, match="without `base`"):
        train_expert(rows, pair_paths[1], tmp_path / "expert", base=base, **options)
    train_expert(rows, pair_paths[1], tmp_path / "expert", **options)
    model = load_proxy_model(base, tmp_path / "expert")
    calibrate(model, rows).save(model.lineup)
    model = load_proxy_model(base, tmp_path / "expert")
    assert model.lineup.recipe
    messages = [{"role": "user", "content": "What is 50?"}]
    assert explain(model, messages, max_new_tokens=20).text == "the lazy dog"
    test_rows = [{"question": "What is 50?", "answer": "the lazy dog"}]
    scores = evaluate(model, test_rows, metric="exact", max_new_tokens=20).score
    assert (scores["base"], scores["expert"], scores["proxy"]) == (0, 1, 1)
