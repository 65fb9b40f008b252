"""Runs the tensor work of a step: forward passes, the weighted sum, logits processors and the sampler."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from regraft.devices.transfer import copy_to_host
from regraft.engine.outputs import TokenLogprobs
from regraft.engine.request import GenerationRequest, Request, ScoringRequest
from regraft.engine.sampling.processors import LogitsBatch, apply_processors
from regraft.engine.sampling.sampler import (
    SampledToken,
    Sampler,
    SamplerOutput,
    SamplingMetadata,
    combine_logits,
    compute_logprobs,
)
from regraft.engine.scheduler import Scheduler
from regraft.engine.spec_decode.cost_model import DraftToken
from regraft.iterables import iter_chunks
from regraft.runners.base import LogitsRow, SequenceState, gather_logits

# Rows in one sampler call. Each row takes several float32 copies of the vocabulary.
_CPU_SAMPLER_ROWS = 8
_ACCELERATOR_SAMPLER_ROWS = 64
_SCORING_ROWS = 32


class Executor:
    """Computes what the scheduler has scheduled, and reports each result to it."""

    def __init__(self, scheduler: Scheduler, sampler: Sampler) -> None:
        self._scheduler = scheduler
        self._sampler = sampler

    def execute_models(self, sequences: Iterable[SequenceState]) -> None:
        """Run one forward pass for each model that has pending tokens among `sequences`."""
        batches = self._scheduler.schedule_tokens(sequences)
        for runner, batch in batches.items():
            runner.start_execution(batch)
        # The base comes first in `batches`, and may be remote, so it is awaited last.
        for runner, batch in reversed(batches.items()):
            self._scheduler.update_from_model_output(batch, runner.execute_model(batch))

    def sample_tokens(self, requests: Sequence[GenerationRequest]) -> None:
        """Sample an output token at each position for which all of a request's models have logits."""
        while True:
            requests = [request for request in requests if _count_ready_positions(request)]
            if not requests:
                return
            groups = list(_group_requests(requests))
            outputs = copy_to_host([self._sample_group(group).pack() for group in groups])
            for group, rows in zip(groups, outputs, strict=True):
                for request, row in zip(group, rows, strict=True):
                    sampled = SampledToken.from_row(row, request.params.logprobs)
                    self._scheduler.update_from_sampled_token(request, sampled)

    def sample_draft_tokens(self, requests: Sequence[GenerationRequest]) -> list[GenerationRequest]:
        """Sample a draft token from each draft model's newest logits. Return the requests that received one."""
        groups = list(_group_requests(requests))
        outputs = copy_to_host([self._sample_draft_group(group) for group in groups])
        drafted = []
        for group, rows in zip(groups, outputs, strict=True):
            for request, (token_id, confidence) in zip(group, rows, strict=True):
                if not math.isnan(confidence):  # NaN if the logits are not finite, or every token is masked
                    self._scheduler.add_draft_token(request, DraftToken(int(token_id), confidence))
                    drafted.append(request)
        return drafted

    def score_tokens(self, requests: Sequence[ScoringRequest]) -> None:
        """Score the given token at each position for which all of a request's models have logits."""
        chunks = []
        matrices = []
        for request in requests:
            start = len(request.output_token_ids)
            for token_ids in iter_chunks(
                request.token_ids[start : start + _count_ready_positions(request)], _SCORING_ROWS
            ):
                chunks.append((request, token_ids))
                matrices.append(self._score_chunk(request, start, token_ids))
                start += len(token_ids)
        for (request, token_ids), rows in zip(chunks, copy_to_host(matrices), strict=True):
            logprobs = []
            for token_id, row in zip(token_ids, rows, strict=True):
                entry = SampledToken.from_row([token_id, *row[1:]], request.top_logprob_count).logprobs
                logprobs.append(entry or TokenLogprobs(token_id, row[2], None, {}))
            is_greedy = [row[0] for row in rows] == token_ids
            self._scheduler.update_from_scores(request, logprobs, is_greedy, max_logit=sum(row[1] for row in rows))

    def _take_model_logits(self, requests: Sequence[Request], position_count: int) -> list[Tensor]:
        """Return each model's aligned logits for the next positions of requests with equal models and weights."""
        first = requests[0]
        model_logits = []
        for input_index in range(len(first.inputs)):
            rows = []
            for request in requests:
                rows += self._scheduler.take_logits(request.sequences[input_index], position_count)
            model_logits.append(_align_logits(first, input_index, rows))
        for input_index, model_input in enumerate(first.inputs):
            model_input.runner.complete_logits(model_logits, first.weights, input_index)
        return model_logits

    def _sample_group(self, requests: list[GenerationRequest]) -> SamplerOutput:
        first = requests[0]
        model_logits = self._take_model_logits(requests, position_count=1)
        logits = combine_logits(model_logits, first.weights, first.vocabulary)
        top_counts = [request.params.logprobs for request in requests if request.params.logprobs is not None]
        batch = LogitsBatch(
            logits, first.vocabulary.mask_logits(model_logits[0]), logits.clone() if top_counts else None
        )
        for request in requests:
            request.processors.seek(request.output_token_ids)
        positions = [len(request.output_token_ids) for request in requests]
        return self._process_and_sample(requests, batch, positions, max(top_counts, default=0))

    def _sample_draft_group(self, requests: list[GenerationRequest]) -> Tensor:
        """Return each draft token and its probability, `[rows, 2]`."""
        first = requests[0]
        input_index = first.draft_input_index
        assert input_index is not None
        rows = [request.sequences[input_index].logits[-1] for request in requests]
        batch = LogitsBatch(first.vocabulary.mask_logits(_align_logits(first, input_index, rows)))
        for request in requests:
            request.processors.seek(request.output_token_ids, [draft.token_id for draft in request.draft_tokens])
        positions = [len(request.output_token_ids) + len(request.draft_tokens) for request in requests]
        token_ids = self._process_and_sample(requests, batch, positions).token_ids
        return torch.cat([token_ids, batch.logits.softmax(1).gather(1, token_ids)], 1)

    def _process_and_sample(
        self, requests: list[GenerationRequest], batch: LogitsBatch, positions: list[int], top_logprob_count: int = 0
    ) -> SamplerOutput:
        apply_processors(batch, [request.processors for request in requests])
        params = [request.params for request in requests]
        noises = [request.noise for request in requests]
        metadata = SamplingMetadata.from_params(params, noises, positions, batch.logits.shape[1])
        return self._sampler.sample(batch, metadata, top_logprob_count)

    def _score_chunk(self, request: ScoringRequest, start: int, token_ids: list[int]) -> Tensor:
        """Return a packed `SamplerOutput` of the greedy tokens, with the log-probabilities of `token_ids`."""
        model_logits = self._take_model_logits([request], len(token_ids))
        logits = combine_logits(model_logits, request.weights, request.vocabulary)
        if request.processors.processors:
            for row in range(len(token_ids)):
                request.processors.seek(request.token_ids[: start + row])
                reported_logits = logits[row : row + 1]
                batch = LogitsBatch(reported_logits.clone(), model_logits[0][row : row + 1], reported_logits)
                apply_processors(batch, [request.processors])
        targets = torch.tensor(token_ids, device=logits.device)
        if request.top_logprob_count is None:
            logprobs = logits.log_softmax(1).gather(1, targets[:, None])
        else:
            base_logits = request.vocabulary.mask_logits(model_logits[0].clone())
            logprobs = compute_logprobs(logits, base_logits, targets[:, None], request.top_logprob_count)
        output = SamplerOutput(logits.argmax(1, keepdim=True), logits.amax(1, keepdim=True), logprobs).pack()
        if request.observer:
            request.observer(model_logits, logits, targets)
        return output


def _count_ready_positions(request: Request) -> int:
    return 0 if request.is_finished else min(len(sequence.logits) for sequence in request.sequences)


def _group_requests(requests: Iterable[GenerationRequest]) -> Iterator[list[GenerationRequest]]:
    """Yield groups of requests that have the same models and weights. Their sampling parameters may differ."""
    groups = defaultdict(list)
    for request in requests:
        groups[request.models_key, *request.weights].append(request)
    for group in groups.values():
        is_cpu = group[0].inputs[0].runner.device.type == "cpu"
        yield from iter_chunks(group, _CPU_SAMPLER_ROWS if is_cpu else _ACCELERATOR_SAMPLER_ROWS)


def _align_logits(request: Request, input_index: int, rows: list[LogitsRow]) -> Tensor:
    """Return a float32 copy of one input's logits over the shared vocabulary, on the base's device."""
    logits = gather_logits(rows).to(request.inputs[0].runner.device)
    return request.vocabulary.align_logits(request.inputs[input_index].model_index, logits)
