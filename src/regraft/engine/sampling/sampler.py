"""Samples tokens as the argmax of the logits plus Gumbel noise. Greedy decoding is the same without noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.devices.transfer import copy_to_device
from regraft.engine.outputs import TokenLogprobs
from regraft.engine.sampling.noise import GumbelNoise
from regraft.engine.sampling.processors import LogitsBatch
from regraft.engine.sampling_params import SamplingParams
from regraft.tokenization.alignment import VocabularyAlignment

_MIN_TEMPERATURE = 1e-5  # below it, decoding is greedy
_NUCLEUS_SEARCH_SIZE = 256  # tokens tried first; sorting a whole vocabulary costs a third of a small model's pass


def combine_logits(logits: Sequence[Tensor], weights: Sequence[float], vocabulary: VocabularyAlignment) -> Tensor:
    """Return the weighted sum of aligned float32 `logits`, with the tokens that some model lacks masked."""
    total = logits[0] * weights[0]
    for model_logits, weight in zip(logits[1:], weights[1:], strict=True):
        total.add_(model_logits, alpha=weight)
    return vocabulary.mask_logits(total)


def get_sampling_row(params: SamplingParams, vocab_size: int) -> tuple[float, float, float, float]:
    """Return the temperature, top-k, top-p and log of min-p. Greedy is temperature 0, and top-k 0 is no limit."""
    if params.temperature < _MIN_TEMPERATURE:
        return 0.0, 0, 1.0, -math.inf
    top_k = params.top_k if params.top_k and params.top_k < vocab_size else 0
    return params.temperature, top_k, params.top_p, math.log(params.min_p) if params.min_p else -math.inf


@dataclass(frozen=True)
class SamplingMetadata:
    """The per-row parameters of one sampler call, so that requests with different parameters share it."""

    parameters: np.ndarray  # float32, [rows, 4], as returned by `get_sampling_row`
    noises: Sequence[GumbelNoise]
    positions: Sequence[int]  # in the output

    @classmethod
    def from_params(
        cls, params: Sequence[SamplingParams], noises: Sequence[GumbelNoise], positions: Sequence[int], vocab_size: int
    ) -> SamplingMetadata:
        rows = [get_sampling_row(row_params, vocab_size) for row_params in params]
        return cls(np.array(rows, np.float32), noises, positions)


class SampledToken(NamedTuple):
    """One row of a `SamplerOutput`, on the host."""

    token_id: int
    max_logit: float  # NaN or +inf if a model's logits were; -inf if every token was masked
    logprobs: TokenLogprobs | None = None

    @classmethod
    def from_row(cls, row: list[float], top_logprob_count: int | None) -> SampledToken:
        """Parse a row of `SamplerOutput.pack`, keeping `top_logprob_count` alternatives, or no log-probabilities."""
        token_id = int(row[0])
        if top_logprob_count is None:
            return cls(token_id, row[1])
        top_entries = zip(row[4::2][:top_logprob_count], row[5::2], strict=False)
        top_logprobs = {int(top_id): logprob for top_id, logprob in top_entries if math.isfinite(logprob)}
        return cls(token_id, row[1], TokenLogprobs(token_id, row[2], row[3], top_logprobs))


@dataclass(frozen=True)
class SamplerOutput:
    """The result of one sampler call, on the device."""

    token_ids: Tensor  # [rows, 1]
    max_logits: Tensor  # [rows, 1]
    logprobs: Tensor | None = None  # as returned by `compute_logprobs`

    def pack(self) -> Tensor:
        """Return all fields as one float32 matrix, for a single device-to-host copy."""
        columns = [self.token_ids, self.max_logits]
        return torch.cat(columns if self.logprobs is None else [*columns, self.logprobs], 1)


def compute_logprobs(logits: Tensor, base_logits: Tensor, token_ids: Tensor, top_count: int) -> Tensor:
    """Return each token's log-probability, that under the base, and `top_count` pairs of an id and its own."""
    logprobs = logits.log_softmax(1)
    base_logprobs = base_logits.gather(1, token_ids) - base_logits.logsumexp(1, keepdim=True)
    top = logprobs.topk(min(top_count, logprobs.shape[1]))
    top_pairs = torch.stack([top.indices, top.values], 2).flatten(1)
    return torch.cat([logprobs.gather(1, token_ids), base_logprobs, top_pairs], 1)


class Sampler:
    """Applies temperature, top-k, top-p and min-p, in that order, and samples one token for each row."""

    def sample(self, batch: LogitsBatch, metadata: SamplingMetadata, top_logprob_count: int = 0) -> SamplerOutput:
        """Sample from `batch.logits`, which may be scaled and truncated in place."""
        max_logits = batch.logits.amax(1, keepdim=True)
        if metadata.parameters[:, 0].any():
            token_ids = self._sample_tokens(batch.logits, metadata)
        else:
            token_ids = batch.logits.argmax(1, keepdim=True)
        logprobs = None
        if batch.reported_logits is not None and batch.base_logits is not None:
            logprobs = compute_logprobs(batch.reported_logits, batch.base_logits, token_ids, top_logprob_count)
        return SamplerOutput(token_ids, max_logits, logprobs)

    def _sample_tokens(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        temperatures, top_ks, top_ps, log_min_ps = copy_to_device(metadata.parameters, logits.device).split(1, 1)
        logits.div_(temperatures.where(temperatures > 0, 1.0))
        max_top_k = int(metadata.parameters[:, 1].max())
        if max_top_k:
            kth_logits = logits.topk(max_top_k).values.gather(1, (top_ks.long() - 1).clamp_(min=0))
            logits.masked_fill_((logits < kth_logits) & (top_ks > 0), -torch.inf)
        if metadata.parameters[:, 2].min() < 1:
            logits.masked_fill_(logits < _find_top_p_thresholds(logits, top_ps), -torch.inf)
        if np.isfinite(metadata.parameters[:, 3]).any():
            logits.masked_fill_(logits < logits.amax(1, keepdim=True) + log_min_ps, -torch.inf)
        vocab_size = logits.shape[1]
        noise_rows = [
            noise.get_noise(position, vocab_size, logits.device) if temperature else logits.new_zeros(vocab_size)
            for noise, position, temperature in zip(
                metadata.noises, metadata.positions, metadata.parameters[:, 0], strict=True
            )
        ]
        return torch.stack(noise_rows).add_(logits).argmax(1, keepdim=True)


def _find_top_p_thresholds(logits: Tensor, top_ps: Tensor) -> Tensor:
    """Return each row's smallest logit inside its nucleus, `[rows, 1]`, or -inf where `top_ps` is 1."""
    vocab_size = logits.shape[1]
    log_totals = logits.logsumexp(1, keepdim=True)
    is_limited = top_ps < 1
    for candidate_count in (min(_NUCLEUS_SEARCH_SIZE, vocab_size), vocab_size):
        sorted_logits = logits.topk(candidate_count).values
        cumulative = (sorted_logits - log_totals).exp().cumsum(1)
        last_ranks = (cumulative < top_ps).sum(1, keepdim=True) * is_limited
        if candidate_count == vocab_size or last_ranks.max() < candidate_count:
            break
    return sorted_logits.gather(1, last_ranks.clamp(max=candidate_count - 1)).where(is_limited, -torch.inf)
