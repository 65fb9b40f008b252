"""Device-side decode rounds: as CUDA graphs on a GPU, and otherwise eagerly in Triton's interpreter."""

import pytest
import torch
from fixtures.tiny_models import (
    ARCHITECTURES,
    HF_CACHE_ARCHITECTURES,
    PROMPTS,
    ReferenceDecoder,
    get_token_ids,
    load_proxy_model,
    make_ensemble_models,
    make_model,
    make_tokenizer,
)

from regraft.engine import graph_decoder
from regraft.engine.sampling import triton_sampler
from regraft.engine.spec_decode.cost_model import AcceptanceTracker, DraftToken, select_draft_length
from regraft.proxy.model import get_runtime
from regraft.runners.cuda_graph import CUDAGraphRecorder
from regraft.runners.triton_llama import TritonLlamaRunner

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

HAS_CUDA = torch.cuda.is_available()
# The interpreter takes milliseconds for each program, so it gets one layer, one KV head and few tokens.
SHAPE = {} if HAS_CUDA else {"num_hidden_layers": 1, "num_key_value_heads": 1, "num_attention_heads": 2}
TEST_PROMPTS = PROMPTS if HAS_CUDA else ["a", "the lazy dog", "é"]
TOKEN_COUNT = 40 if HAS_CUDA else 5


def load_triton_model(*paths, **options):
    return load_proxy_model(*paths, device="cuda" if HAS_CUDA else "cpu", backend="triton", **options)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return make_ensemble_models(tmp_path_factory.mktemp("models"), **SHAPE)


@pytest.fixture(scope="module")
def triton_model(paths):
    return load_triton_model(*paths)


@pytest.fixture(autouse=True)
def fixed_draft_length(monkeypatch):
    """For tiny models the cost model would never draft."""
    monkeypatch.setattr(triton_sampler, "_VERIFICATION_VOCAB_SIZE", 300)
    if not HAS_CUDA:
        monkeypatch.setattr("regraft.kernels.triton.paged_attention._TARGET_PROGRAM_COUNT", 1)
    monkeypatch.setattr(graph_decoder, "select_draft_length", lambda **_: 3 if HAS_CUDA else 2)


def test_drafted_batch_equals_reference_in_fewer_rounds(triton_model, paths):
    decoder = get_runtime(triton_model).engine.graph_decoder
    decoder.replay_count = 0
    actual = triton_model.generate(TEST_PROMPTS, max_new_tokens=TOKEN_COUNT)
    reference = ReferenceDecoder(*paths)
    assert get_token_ids(actual) == [reference.generate(prompt, TOKEN_COUNT) for prompt in TEST_PROMPTS]
    assert all(type(runner) is TritonLlamaRunner for runner in get_runtime(triton_model).runners.values())
    assert decoder.is_enabled
    assert 0 < decoder.replay_count < TOKEN_COUNT - 1


def test_processors_and_logprobs_use_logits_of_round(triton_model, paths):
    options = {"max_new_tokens": TOKEN_COUNT, "repetition_penalty": 1.3, "plausibility": 0.05, "logprobs": 1}
    [actual] = triton_model.generate(TEST_PROMPTS[1:2], **options)
    [expected] = load_proxy_model(*paths).generate(TEST_PROMPTS[1:2], **options)
    assert actual.token_ids == expected.token_ids
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_seeded_output_is_independent_of_drafting_and_sampler_path(triton_model):
    options = {"max_new_tokens": TOKEN_COUNT, "temperature": 1.2, "top_p": 0.9, "seed": 3}
    expected = triton_model.generate("a", draft=False, logprobs=0, **options).token_ids
    assert triton_model.generate("a", **options).token_ids == expected
    assert triton_model.generate("a", **options | {"max_new_tokens": 3, "seed": 4}).token_ids != expected[:3]


def test_failed_capture_falls_back_to_eager_passes(paths, monkeypatch):
    def fail_capture(*_):
        raise AssertionError("the replay differs")

    monkeypatch.setattr(CUDAGraphRecorder, "capture", fail_capture)
    model = load_triton_model(paths[0])
    assert model.generate("a", max_new_tokens=4).token_ids == ReferenceDecoder(paths[0]).generate("a", 4)
    assert not get_runtime(model).engine.graph_decoder.is_enabled


def test_wrong_sampling_kernel_falls_back_to_pytorch(paths, monkeypatch):
    monkeypatch.setattr(triton_sampler, "sample_tokens", lambda *_, **__: (torch.zeros(3, dtype=torch.int64), None))
    model = load_triton_model(paths[0])
    assert get_runtime(model).engine.graph_decoder is None
    options = {"max_new_tokens": 2, "temperature": 1, "top_k": 1}
    assert model.generate("a", **options).token_ids == ReferenceDecoder(paths[0]).generate("a", 2)


TRITON_ARCHITECTURES = sorted(ARCHITECTURES.keys() - HF_CACHE_ARCHITECTURES.keys())


@pytest.mark.parametrize("architecture", TRITON_ARCHITECTURES if HAS_CUDA else ["qwen3", "gemma2", "phi", "mixtral"])
def test_architecture_runs_on_paged_kernel(architecture, tmp_path):
    path = make_model(tmp_path, architecture)
    token_count = TOKEN_COUNT if HAS_CUDA else 3
    actual = load_triton_model(path).generate(PROMPTS[3], max_new_tokens=token_count)
    assert actual.token_ids == ReferenceDecoder(path).generate(PROMPTS[3], token_count)


@pytest.mark.skipif(not HAS_CUDA, reason="too slow in the interpreter")
def test_preemption_and_changing_batch_sizes_preserve_output(paths):
    prompts = [f"{index} {PROMPTS[index % 5]}" for index in range(24)]
    model = load_triton_model(*paths, cache_gb=600 * 3 * 256 / 1e9)
    options = {"max_new_tokens": 90, "stop": ["e"]}
    for case in (options, options | {"stop": None, "min_new_tokens": 90}):
        assert model.generate(prompts, **case) == load_proxy_model(*paths).generate(prompts, **case)
    assert get_runtime(model).engine.scheduler.preemption_count > 0


@pytest.mark.skipif(not HAS_CUDA, reason="too slow in the interpreter")
def test_expert_with_added_eos_token_equals_cpu(paths, tmp_path):
    tokenizer = make_tokenizer(added=["<done>"])
    tokenizer.eos_token = "<done>"
    models = (paths[0], make_model(tmp_path, noise_std=0.03, tokenizer=tokenizer), paths[2])
    expected = load_proxy_model(*models).generate(PROMPTS, max_new_tokens=40)
    assert load_triton_model(*models).generate(PROMPTS, max_new_tokens=40) == expected


@pytest.mark.parametrize(
    ("acceptance_rate", "batch_size", "expected_lengths"), [(0.8, 1, {4, 6}), (0.0, 1, {0}), (0.8, 256, {0})]
)
def test_draft_length_follows_acceptance_and_batch_size(acceptance_rate, batch_size, expected_lengths):
    class Runner:
        bytes_per_token = 100_000
        operation_count = 500

        def __init__(self, weight_bytes):
            self.weight_bytes = weight_bytes

    tracker = AcceptanceTracker()
    for index in range(100):
        tracker.record(DraftToken(0, 1.0), index < 100 * acceptance_rate)
    runners = [Runner(15e9), Runner(2.5e9), Runner(2.5e9)]
    assert select_draft_length(runners, 1, [tracker], 100 * batch_size, batch_size, output_length=1) in expected_lengths
