"""Proposes draft tokens by running one of a request's models ahead of the others."""

import math
from typing import NamedTuple

from regraft.attention.kv_cache import BLOCK_SIZE
from regraft.engine.executor import Executor
from regraft.engine.request import GenerationRequest
from regraft.engine.scheduler import Scheduler
from regraft.engine.spec_decode.cost_model import MAX_DRAFT_TOKENS, ForwardCost, SpeculationCostModel
from regraft.engine.spec_decode.ngram import propose_ngram_tokens
from regraft.runners.base import SequenceState


class _DraftPlan(NamedTuple):
    sequence: SequenceState  # of the draft model
    cost_model: SpeculationCostModel


class DraftProposer:
    """The draft model's logits are part of the weighted sum, so its passes are needed with or without drafting.

    It does not compute its last draft token. If the whole draft is accepted, the target models have logits for one
    more position, which the draft model's first pass of the next step completes.
    """

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self._scheduler = scheduler
        self._executor = executor

    def propose(self) -> set[SequenceState]:
        """Draft for the running requests. Return the draft models' sequences, which skip the verification pass."""
        plans = self._create_plans()
        active = list(plans)
        while active:
            self._execute_with_lookahead([plans[request] for request in active])
            self._executor.sample_tokens(active)
            unfinished = [request for request in active if not request.is_finished]
            ready = [request for request in unfinished if plans[request].sequence.logits]
            # These used their logits for an output token, so their draft has not started yet.
            lagging = [request for request in unfinished if not plans[request].sequence.logits]
            drafted = self._executor.sample_draft_tokens(ready)
            continuing, covers_pass = self._schedule_drafts(drafted, plans)
            if lagging or covers_pass:
                active = lagging + continuing
            else:
                active = [request for request in continuing if plans[request].sequence.has_lookahead_hit]
        return {plan.sequence for plan in plans.values()}

    def _create_plans(self) -> dict[GenerationRequest, _DraftPlan]:
        running = self._scheduler.running
        plans = {}
        for request in running:
            if not isinstance(request, GenerationRequest) or request.draft_input_index is None:
                continue
            # Drafting starts once a token has been sampled since the request was admitted.
            if request.is_finished or len(request.sequences[0].token_ids) == request.sequences[0].prompt_length:
                continue
            sequence = request.sequences[request.draft_input_index]
            draft_cost = ForwardCost.from_runners([sequence.runner])
            target_cost = ForwardCost.from_runners(other.runner for other in request.sequences if other is not sequence)
            cost_model = SpeculationCostModel(draft_cost, target_cost, len(running))
            if not cost_model.is_compute_bound or not request.sequences[0].num_pending_tokens:
                plans[request] = _DraftPlan(sequence, cost_model)
        return plans

    def _execute_with_lookahead(self, plans: list[_DraftPlan]) -> None:
        """Run the draft models on their pending tokens, followed by tokens predicted from n-gram matches.

        While the draft agrees with that prediction, its next tokens need no further pass.
        """
        lookahead_counts = {}
        for sequence, cost_model in plans:
            self._scheduler.consume_lookahead(sequence)
            pending_count = sequence.num_pending_tokens
            max_tokens = cost_model.max_lookahead_tokens
            if max_tokens and pending_count and sequence.num_computed_tokens >= sequence.prompt_length:
                max_tokens = min(max_tokens, BLOCK_SIZE - pending_count, sequence.max_length - len(sequence.token_ids))
                ngram_token_ids = propose_ngram_tokens(sequence.token_ids, max_tokens)
                self._scheduler.append_lookahead(sequence, ngram_token_ids)
                lookahead_counts[sequence] = len(ngram_token_ids)
        self._executor.execute_models(plan.sequence for plan in plans)
        for sequence, token_count in lookahead_counts.items():
            self._scheduler.stash_lookahead(sequence, token_count)

    def _schedule_drafts(
        self, requests: list[GenerationRequest], plans: dict[GenerationRequest, _DraftPlan]
    ) -> tuple[list[GenerationRequest], bool]:
        """Schedule each newest draft token that is worth verifying.

        Return the requests that would gain from one more, and whether their gains cover a pass of the draft model.
        """
        continuing = []
        total_gain = 0.0
        total_probability = 0.0
        pass_cost = 0.0
        for request in requests:
            cost_model = plans[request].cost_model
            pass_cost = cost_model.draft_cost.per_pass
            probability = math.prod(map(request.acceptance.estimate_acceptance_probability, request.draft_tokens))
            is_useful = request.can_schedule_draft(request.draft_tokens[-1].token_id)
            if not is_useful or cost_model.estimate_verification_gain(probability) <= 0:
                continue
            self._scheduler.schedule_draft(request)
            gain = cost_model.estimate_proposal_gain(probability, request.acceptance.acceptance_rate)
            if gain > 0 and request.num_scheduled_drafts < MAX_DRAFT_TOKENS:
                continuing.append(request)
                total_gain += gain
                total_probability += probability
        wasted_fraction = 1 - total_probability / len(self._scheduler.running)
        return continuing, total_gain > pass_cost * wasted_fraction
