"""Each Triton kernel against a plain reference: on a GPU if there is one, and otherwise in Triton's interpreter."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

pytest.importorskip("triton")

from regraft.attention.base import SequenceSpan
from regraft.attention.kv_cache import count_blocks
from regraft.attention.triton_paged import TritonPagedBackend
from regraft.kernels.triton import paged_attention
from regraft.kernels.triton.cache_write import RotaryInputs
from regraft.kernels.triton.elementwise import add_rms_norm, silu_and_multiply
from regraft.kernels.triton.sampling import EOS_TOKEN, MASKED_TOKEN, SamplingInputs, find_thresholds, sample_tokens

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy reports inf - inf
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF_DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter has no bfloat16
GREEDY = (0, 0, 1, -math.inf)


@pytest.fixture(autouse=True)
def seeded_default_device():
    torch.manual_seed(0)
    with DEVICE:
        yield


@pytest.mark.parametrize("has_update", [True, False])
def test_add_rms_norm(has_update):
    residual = torch.randn(3, 72)
    update = torch.randn(3, 72, dtype=HALF_DTYPE) if has_update else None
    weight = torch.randn(72)
    expected_residual = residual + update if has_update else residual.clone()
    actual = add_rms_norm(residual, update, weight, 0.1, HALF_DTYPE)
    torch.testing.assert_close(residual, expected_residual)
    torch.testing.assert_close(actual, F.rms_norm(expected_residual, (72,), weight, 0.1).to(HALF_DTYPE))


def test_silu_and_multiply():
    gate_up = torch.randn(3, 2 * 1100) * 5
    gate, up = gate_up.chunk(2, 1)
    torch.testing.assert_close(silu_and_multiply(gate_up), F.silu(gate) * up, atol=1e-4, rtol=1e-4)


def compute_reference_attention(query, key, value, window, softcap):
    """Return causal attention for one whole sequence, `[tokens, heads * value dim]`."""
    key, value = (states.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) / query.shape[2] ** 0.5
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    distances = torch.arange(len(query))[:, None] - torch.arange(len(key))
    scores = scores.masked_fill((distances < 0) | (distances >= (window or len(key))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).flatten(1)


def attend_in_passes(states_by_sequence, ends_by_pass, window=None, softcap=None, rotary=None):
    """Return each sequence's outputs from several passes. The blocks are shuffled, and unwritten slots hold NaN."""
    backend = TritonPagedBackend(DEVICE)
    block_counts = [count_blocks(end) for end in ends_by_pass[-1]]
    backend.reset(sum(block_counts))
    backend.kv_cache.get_layer(0, *states_by_sequence[0][1:]).fill_(torch.nan)
    tables = [table.tolist() for table in torch.randperm(sum(block_counts)).split(block_counts)]
    outputs = []
    starts = [0] * len(tables)
    for ends in ends_by_pass:
        spans = [SequenceSpan(*fields) for fields in zip(tables, starts, ends, strict=True)]
        metadata = backend.build_metadata(spans, torch.cat([torch.arange(span.start, span.end) for span in spans]))
        inputs = [
            torch.cat([states[span.start : span.end] for states, span in zip(by_sequence, spans, strict=True)])
            for by_sequence in zip(*states_by_sequence, strict=True)
        ]
        output = backend.attend(metadata, 0, *inputs, window, None, softcap, rotary)
        outputs.append(output.split([span.query_length for span in spans]))
        starts = ends
    return [torch.cat(chunks).float() for chunks in zip(*outputs, strict=True)]


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "key_dim", "value_dim", "window", "softcap", "dtype", "program_count"),
    [
        (4, 2, 16, 16, None, None, torch.float32, 1),
        (3, 1, 24, 8, None, 1.5, torch.float32, 16),
        (2, 2, 16, 16, 7, None, torch.float32, 1),
        (6, 1, 32, 32, 70, None, HALF_DTYPE, 16),
        (2, 1, 256, 256, None, None, HALF_DTYPE, 8),
    ],
)
def test_paged_attention(
    num_heads, num_kv_heads, key_dim, value_dim, window, softcap, dtype, program_count, monkeypatch
):
    monkeypatch.setattr(paged_attention, "_TARGET_PROGRAM_COUNT", program_count)  # above 1, keys are split
    ends_by_pass = [(140, 3), (145, 5), (146, 6)]  # prefill, draft verification, decode
    shapes = [(num_heads, key_dim), (num_kv_heads, key_dim), (num_kv_heads, value_dim)]
    sequences = [[torch.randn(length, *shape, dtype=dtype) for shape in shapes] for length in ends_by_pass[-1]]
    for actual, states in zip(attend_in_passes(sequences, ends_by_pass, window, softcap), sequences, strict=True):
        expected = compute_reference_attention(*states, window, softcap)
        torch.testing.assert_close(actual, expected, atol=1e-4 if dtype == torch.float32 else 0.03, rtol=0)


@pytest.mark.parametrize("has_norm", [True, False])
def test_cache_write_normalizes_and_rotates(has_norm):
    query, key, value = (torch.randn(20, heads, 24) for heads in (6, 2, 2))
    angles = torch.randn(20, 12)
    norm_weights = [torch.randn(24), torch.randn(24)] if has_norm else [None, None]
    rotated = []
    for states, weight in zip((query, key), norm_weights, strict=True):
        first, second = (F.rms_norm(states, (24,), weight, 0.1) if has_norm else states).chunk(2, 2)
        product = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)[:, None]
        rotated.append(torch.cat([product.real, product.imag], 2))
    rotary = RotaryInputs(torch.cat([angles.cos(), angles.sin()], 1), *norm_weights, 0.1)
    [actual] = attend_in_passes([(query, key, value)], [(18,), (20,)], rotary=rotary)
    torch.testing.assert_close(actual, compute_reference_attention(*rotated, value, None, None), atol=1e-4, rtol=0)


def make_inputs(parameters, counters=None, **fields):
    counters = torch.tensor(counters or [(0, 0, 0)] * len(parameters))
    return SamplingInputs(torch.tensor(parameters, dtype=torch.float32), counters, **fields)


def test_greedy_sampling_applies_weights_and_masks():
    vocab_size = 2500
    logits = [torch.randn(4, width, dtype=HALF_DTYPE) for width in (2500, 2600, 2504)]
    logits[0][:, 5] = 200  # masked
    logits[0][:, 2400] = 100  # an end token
    logits[1][:, 2550] = 300  # outside the vocabulary
    token_flags = torch.zeros(vocab_size, dtype=torch.int8)
    token_flags[5] = MASKED_TOKEN
    token_flags[2400] = EOS_TOKEN
    weights = torch.tensor([[1, 0.5, -0.5], [0.8, 2, -1]])
    inputs = make_inputs([GREEDY] * 2, [(0, 0, 9), (0, 3, 4)], weights=weights, token_flags=token_flags)
    token_ids, scores = sample_tokens(logits, inputs, vocab_size)
    stacked = torch.stack([model_logits[:, :vocab_size].float() for model_logits in logits], 2)
    expected = (stacked * weights.repeat_interleave(2, 0)[:, None]).sum(2)
    expected[:, 5] = -torch.inf
    expected[:3, 2400] = -torch.inf  # only the last row has reached its min_new_tokens
    assert token_ids.tolist() == expected.argmax(1).tolist()
    torch.testing.assert_close(scores, expected.amax(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("truncate", [True, False])
def test_non_finite_logits_give_non_finite_score_in_their_row_only(truncate):
    logits = torch.randn(3, 40)
    logits[0, 7] = torch.nan
    logits[1] = -torch.inf
    token_ids, scores = sample_tokens([logits], make_inputs([(1, 0, 0.9, -math.inf)] * 3), 40, truncate=truncate)
    assert scores.isfinite().tolist() == [False, False, True]
    assert token_ids.max() < 40


def test_gumbel_sampling_follows_softmax_and_depends_on_seed_and_position():
    row_count = 100_000 if DEVICE.type == "cuda" else 120
    logits = torch.tensor([0.0, 1.0, 2.0, -1.0, 0.5]).repeat(row_count, 1)
    parameters = [(1.5, 0, 1, -math.inf)]
    token_ids, _ = sample_tokens([logits], make_inputs(parameters, [(2**59 + 3, 0, 0)]), 5)
    expected_counts = (logits[0].double() / 1.5).softmax(0) * row_count
    assert chisquare(token_ids.bincount().tolist(), expected_counts.tolist()).pvalue > 0.001
    shifted, _ = sample_tokens([logits[:20]], make_inputs(parameters, [(2**59 + 3, 4, 0)]), 5, position_offset=3)
    reseeded, _ = sample_tokens([logits[:20]], make_inputs(parameters, [(2**58 + 3, 0, 0)]), 5)
    assert shifted.equal(token_ids[7:27])
    assert not reseeded.equal(token_ids[:20])


def test_truncation_equals_transformers():
    vocab_size = 9000
    limits = [(50, 1, 0), (0, 0.9, 0), (0, 1, 0.2), (300, 0.5, 0.01), (1, 1, 0), (0, 0, 0), (0, 1, 0)]
    logits = torch.randn(len(limits), vocab_size) * 3
    inputs = make_inputs([(1, top_k, top_p, math.log(min_p) if min_p else -math.inf) for top_k, top_p, min_p in limits])
    is_kept = logits >= find_thresholds(logits, inputs.parameters)[:, None]
    for row, (top_k, top_p, min_p) in enumerate(limits):
        expected = logits[row : row + 1].double()
        for warper in (TopKLogitsWarper(top_k or vocab_size), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
            expected = warper(None, expected)
        assert is_kept[row].equal(expected[0].isfinite())
    token_ids, _ = sample_tokens([logits], inputs, vocab_size, truncate=True)
    assert token_ids.equal(sample_tokens([logits.masked_fill(~is_kept, -torch.inf)], inputs, vocab_size)[0])


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests compile the kernels")
def test_kernels_compile_for_sm80_and_sm90():
    script = Path(__file__).parents[1] / "fixtures" / "compile_kernels.py"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    kernels = "add_rms_norm silu_and_multiply write_cache paged_attention merge_splits"
    kernels += " gumbel_argmax reduce_argmax find_threshold"
    assert set(result.stdout.split()) == {f"_{name}_kernel:{arch}" for name in kernels.split() for arch in (80, 90)}
