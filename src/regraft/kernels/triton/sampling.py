"""Samples from a weighted sum of logits: the sum, masks, counter-based Gumbel noise and argmax are one kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# Values of `SamplingInputs.token_flags`.
MASKED_TOKEN = 1
EOS_TOKEN = 2
_MASKED_TOKEN = tl.constexpr(MASKED_TOKEN)
_EOS_TOKEN = tl.constexpr(EOS_TOKEN)

_VOCAB_BLOCK = 2048
_TRUNCATION_BLOCK = 8192
_FLOAT32_ONE_BITS = tl.constexpr(0x3F800000)


class SamplingInputs(NamedTuple):
    """The parameters of each request. A request has an equal number of consecutive rows of logits."""

    parameters: Tensor  # float32, [requests, 4]: temperature (0 is greedy), top-k (0 is none), top-p, log of min-p
    counters: Tensor  # int64, [requests, 3]: the seed, the first row's output position, and min_new_tokens
    weights: Tensor | None = None  # float32, [requests, models]; None is 1
    token_flags: Tensor | None = None  # int8, [vocab]


@triton.jit
def _load_scaled_logits(
    logits_ptrs: tl.tuple,
    logits_strides: tl.tuple,
    parameters_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    token_flags_ptr: tl.tensor,
    row: tl.tensor,
    request: tl.tensor,
    token_ids: tl.tensor,
    masks_eos: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    MODEL_COUNT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return one row's masked weighted sum, divided by its temperature, and whether it samples. NaN becomes +inf."""
    is_token = token_ids < VOCAB_SIZE
    total = tl.zeros(token_ids.shape, tl.float32)
    for model in tl.static_range(MODEL_COUNT):
        logits = tl.load(logits_ptrs[model] + row * logits_strides[model] + token_ids, is_token, 0.0).to(tl.float32)
        if weights_ptr is not None:
            logits *= tl.load(weights_ptr + request * MODEL_COUNT + model)
        total += logits
    temperature = tl.load(parameters_ptr + request * 4)
    total /= tl.where(temperature > 0, temperature, 1.0)
    if token_flags_ptr is not None:
        flags = tl.load(token_flags_ptr + token_ids, is_token, 0)
        is_token = is_token & (flags != _MASKED_TOKEN) & ~((flags == _EOS_TOKEN) & masks_eos)
    return tl.where(is_token, tl.where(total != total, float("inf"), total), -float("inf")), temperature > 0


@triton.jit(do_not_specialize=["rows_per_request", "position_offset"])
def _gumbel_argmax_kernel(
    logits_ptrs: tl.tuple,
    logits_strides: tl.tuple,
    parameters_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    token_flags_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,  # [rows]; scaled logits below it are masked
    scaled_logits_ptr: tl.tensor,  # [rows, vocab]; if given, the scaled logits are stored there, and nothing is sampled
    scores_ptr: tl.tensor,  # [rows, blocks]
    token_ids_ptr: tl.tensor,  # [rows, blocks]
    rows_per_request: tl.tensor,
    position_offset: tl.tensor,
    ALWAYS_MASK_EOS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    MODEL_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request = row // rows_per_request
    position = tl.load(counters_ptr + request * 3 + 1) + row % rows_per_request + position_offset
    masks_eos = (position < tl.load(counters_ptr + request * 3 + 2)) | ALWAYS_MASK_EOS
    token_ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores, is_random = _load_scaled_logits(
        logits_ptrs,
        logits_strides,
        parameters_ptr,
        weights_ptr,
        token_flags_ptr,
        row,
        request,
        token_ids,
        masks_eos,
        VOCAB_SIZE,
        MODEL_COUNT,
    )
    if scaled_logits_ptr is not None:
        tl.store(scaled_logits_ptr + row * VOCAB_SIZE + token_ids, scores, token_ids < VOCAB_SIZE)
    else:
        if thresholds_ptr is not None:
            scores = tl.where(scores < tl.load(thresholds_ptr + row), -float("inf"), scores)
        if is_random:
            zeros = tl.zeros([BLOCK], tl.uint32)
            seed = tl.load(counters_ptr + request * 3)
            bits, _, _, _ = tl.philox(seed, token_ids.to(tl.uint32), zeros + position.to(tl.uint32), zeros, zeros)
            # An exponential variate is -log(1 - u). The series keeps small ones, which are the likely winners, exact.
            uniform = (bits.to(tl.float32) + 0.5) * (0.99999994 / 4294967296.0)
            exponential = tl.where(uniform < 1e-3, uniform * (1 + 0.5 * uniform), -tl.log(1 - uniform))
            scores -= tl.log(exponential)
        best_score, best_index = tl.max(scores, 0, return_indices=True)
        offset = row * tl.num_programs(1) + tl.program_id(1)
        tl.store(scores_ptr + offset, best_score)
        tl.store(token_ids_ptr + offset, tl.program_id(1) * BLOCK + best_index)


@triton.jit
def _reduce_argmax_kernel(
    scores_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    best_scores_ptr: tl.tensor,
    best_token_ids_ptr: tl.tensor,
    BLOCK_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    blocks = tl.arange(0, BLOCK)
    scores = tl.load(scores_ptr + row * BLOCK_COUNT + blocks, blocks < BLOCK_COUNT, -float("inf"))
    best_score, best_block = tl.max(scores, 0, return_indices=True)
    tl.store(best_scores_ptr + row, best_score)
    tl.store(best_token_ids_ptr + row, tl.load(token_ids_ptr + row * BLOCK_COUNT + best_block))


@triton.jit
def _sum_tail(
    row_ptr: tl.tensor,
    max_logit: tl.tensor,
    cutoff: tl.tensor,
    COUNT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the count, or else the sum, of the values `exp(logit - max_logit)` that are at least `cutoff`."""
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        token_ids = start + tl.arange(0, BLOCK)
        weights = tl.exp(tl.load(row_ptr + token_ids, token_ids < VOCAB_SIZE, -float("inf")) - max_logit)
        if COUNT:
            totals += tl.where(weights >= cutoff, 1.0, 0.0)
        else:
            totals += tl.where(weights >= cutoff, weights, 0.0)
    return tl.sum(totals, 0)


@triton.jit
def _search_cutoff(
    row_ptr: tl.tensor,
    max_logit: tl.tensor,
    target: tl.tensor,
    COUNT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the largest cutoff whose `_sum_tail` reaches `target`. Positive floats are ordered like their bits."""
    low = tl.full([], 0, tl.int32)
    high = tl.full([], _FLOAT32_ONE_BITS + 1, tl.int32)
    for _ in range(30):
        middle = (low + high) // 2
        total = _sum_tail(row_ptr, max_logit, middle.to(tl.float32, bitcast=True), COUNT, VOCAB_SIZE, BLOCK)
        low = tl.where(total >= target, middle, low)
        high = tl.where(total >= target, high, middle)
    return low.to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows_per_request"])
def _find_threshold_kernel(
    logits_ptr: tl.tensor,
    parameters_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    rows_per_request: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the smallest logit that top-k, top-p and min-p keep. It bisects, since sorting would cost more."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * VOCAB_SIZE
    parameters_ptr += row // rows_per_request * 4
    top_k = tl.load(parameters_ptr + 1)
    top_p = tl.load(parameters_ptr + 2)
    extremes = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        token_ids = start + tl.arange(0, BLOCK)
        extremes = tl.maximum(extremes, tl.load(row_ptr + token_ids, token_ids < VOCAB_SIZE, -float("inf")))
    max_logit = tl.max(extremes, 0)

    cutoff = tl.full([], 0, tl.float32)
    if top_k > 0:
        cutoff = _search_cutoff(row_ptr, max_logit, top_k, True, VOCAB_SIZE, BLOCK)
    if top_p < 1:
        target = top_p * _sum_tail(row_ptr, max_logit, cutoff, False, VOCAB_SIZE, BLOCK)
        cutoff = tl.maximum(cutoff, _search_cutoff(row_ptr, max_logit, target, False, VOCAB_SIZE, BLOCK))

    extremes = tl.full([BLOCK], float("inf"), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        token_ids = start + tl.arange(0, BLOCK)
        logits = tl.load(row_ptr + token_ids, token_ids < VOCAB_SIZE, -float("inf"))
        extremes = tl.minimum(extremes, tl.where(tl.exp(logits - max_logit) >= cutoff, logits, float("inf")))
    threshold = tl.maximum(tl.min(extremes, 0), max_logit + tl.load(parameters_ptr + 3))
    tl.store(thresholds_ptr + row, tl.where(threshold <= max_logit, threshold, max_logit))


def find_thresholds(scaled_logits: Tensor, parameters: Tensor) -> Tensor:
    """Return the smallest logit that each row of contiguous float32 `scaled_logits` keeps, `[rows]`."""
    row_count, vocab_size = scaled_logits.shape
    thresholds = scaled_logits.new_empty(row_count)
    block = min(_TRUNCATION_BLOCK, triton.next_power_of_2(vocab_size))
    rows_per_request = row_count // len(parameters)
    _find_threshold_kernel[(row_count,)](
        scaled_logits,
        parameters,
        thresholds,
        rows_per_request,
        vocab_size,
        block,
        num_warps=max(1, block // 256),
        enable_fp_fusion=False,
    )
    return thresholds


def sample_tokens(
    logits: Sequence[Tensor],  # for each model: [rows, at least vocab_size]
    inputs: SamplingInputs,
    vocab_size: int,
    *,
    truncate: bool = False,
    position_offset: int = 0,
    always_mask_eos: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return each row's token and its score, which is finite unless the logits are not or every token is masked.

    The noise depends only on a request's seed, the output position and the token id. Top-k, top-p and min-p apply
    only if `truncate` is true.
    """
    row_count = len(logits[0])
    device = logits[0].device
    block = min(_VOCAB_BLOCK, triton.next_power_of_2(vocab_size))
    block_count = triton.cdiv(vocab_size, block)
    scores = torch.empty(row_count, block_count, dtype=torch.float32, device=device)
    token_ids = torch.empty_like(scores, dtype=torch.int32)

    def launch(thresholds: Tensor | None, scaled_logits: Tensor | None) -> None:
        _gumbel_argmax_kernel[(row_count, block_count)](
            tuple(logits),
            tuple(model_logits.stride(0) for model_logits in logits),
            inputs.parameters,
            inputs.counters,
            inputs.weights,
            inputs.token_flags,
            thresholds,
            scaled_logits,
            scores,
            token_ids,
            row_count // len(inputs.parameters),
            position_offset,
            ALWAYS_MASK_EOS=always_mask_eos,
            VOCAB_SIZE=vocab_size,
            MODEL_COUNT=len(logits),
            BLOCK=block,
            num_warps=8,
            enable_fp_fusion=False,  # both launches must round the weighted sum alike
        )

    thresholds = None
    if truncate:
        scaled_logits = scores.new_empty(row_count, vocab_size)
        launch(None, scaled_logits)
        thresholds = find_thresholds(scaled_logits, inputs.parameters)
    launch(thresholds, None)
    best_scores = scores.new_empty(row_count)
    best_token_ids = torch.empty_like(best_scores, dtype=torch.int64)
    _reduce_argmax_kernel[(row_count,)](
        scores,
        token_ids,
        best_scores,
        best_token_ids,
        block_count,
        triton.next_power_of_2(block_count),
        num_warps=1,
        enable_fp_fusion=False,
    )
    return best_token_ids, best_scores
