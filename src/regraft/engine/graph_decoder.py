"""Runs decode steps as CUDA graphs, with one host copy for each round."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.attention.kv_cache import count_blocks
from regraft.attention.triton_paged import TritonMetadata, TritonPagedBackend, select_device
from regraft.engine.executor import Executor
from regraft.engine.request import GenerationRequest
from regraft.engine.sampling.processors import MinTokensProcessor
from regraft.engine.sampling.sampler import SampledToken, get_sampling_row
from regraft.engine.sampling.triton_sampler import needs_truncation
from regraft.engine.scheduler import Scheduler
from regraft.engine.spec_decode.cost_model import select_draft_length
from regraft.engine.spec_decode.device_round import DeviceRound, RoundInputs
from regraft.errors import get_first_line
from regraft.runners.base import ModelOutput, ModelRunner, ScheduledSequence, SequenceState
from regraft.runners.cuda_graph import CUDAGraphRecorder, GraphFunction
from regraft.runners.paged import PagedModelRunner
from regraft.runners.triton_llama import TritonLlamaRunner
lazy from regraft.kernels.triton.sampling import EOS_TOKEN, MASKED_TOKEN

logger = logging.getLogger(__name__)

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
_MIN_TABLE_WIDTH = 256  # blocks; wider tables are this times a power of 4
_MAX_GRAPHS = 64
_MAX_ROUNDS_PER_STEP = 2  # with more ensembles, one eager pass of their shared base is faster


def uses_triton(runner: ModelRunner) -> bool:
    return isinstance(runner, PagedModelRunner) and isinstance(runner.attention_backend, TritonPagedBackend)


class _EnsembleInfo(NamedTuple):
    runners: list[PagedModelRunner]
    token_flags: Tensor
    is_aligned: bool  # whether each model's logits need only be cut to the shared vocabulary


class _Batch:
    """The input buffers of one ensemble and size, and what their rows held in the previous round."""

    def __init__(self, inputs: RoundInputs) -> None:
        model_count, batch_size, _ = inputs.host_block_tables.shape
        self.inputs = inputs
        self.sequences: list[list[SequenceState] | None] = [None] * batch_size
        self.block_counts = [[0] * model_count for _ in range(batch_size)]


class GraphDecoder:
    """Graphs are captured on first use, for bucketed batch sizes, and each is compared with an eager run."""

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._device = scheduler.runners[0].device
        self.is_enabled = True
        self.replay_count = 0
        self.reset()

    @classmethod
    def create(cls, scheduler: Scheduler, executor: Executor) -> GraphDecoder | None:
        """Return a decoder, or None if the scheduler's runners cannot be captured."""
        for runner in scheduler.runners:
            reason = _find_unsupported_reason(runner, scheduler.runners[0].device)
            if reason:
                logger.info("Decoding without CUDA graphs: %s.", reason)
                return None
        return cls(scheduler, executor)

    def reset(self) -> None:
        """Drop all graphs. They hold the addresses of the caches, so this must follow every reset of those."""
        self._recorder = CUDAGraphRecorder(self._device)
        self._graphs: dict[Hashable, GraphFunction] = {}
        self._batches: dict[Hashable, _Batch] = {}
        self._ensembles: dict[Hashable, _EnsembleInfo] = {}

    def try_decode(self) -> bool:
        """Advance the running requests and return true, or return false if this step needs the general path."""
        groups: dict[Hashable, list[GenerationRequest]] = defaultdict(list)
        for request in self._scheduler.running:
            if not isinstance(request, GenerationRequest) or not _is_decoding(request):
                return False
            groups[request.models_key, request.draft_input_index].append(request)
        if len(groups) > _MAX_ROUNDS_PER_STEP or len(self._scheduler.running) > _BATCH_SIZES[-1]:
            return False
        with select_device(self._device):
            return all(self._run_round(key, requests) for key, requests in groups.items())

    def _run_round(self, ensemble_key: Hashable, requests: list[GenerationRequest]) -> bool:
        if ensemble_key not in self._ensembles:
            self._ensembles[ensemble_key] = _describe_ensemble(requests[0], self._device)
        ensemble = self._ensembles[ensemble_key]
        batch_size = next(size for size in _BATCH_SIZES if size >= len(requests))
        draft_index = requests[0].draft_input_index
        draft_length = 0 if draft_index is None else _select_draft_length(requests, draft_index, batch_size)
        table_width = _get_table_width(self._scheduler.allocate_round(requests, draft_length))

        batch_key = (ensemble_key, batch_size, table_width)
        if batch_key not in self._batches:
            self._batches[batch_key] = _Batch(RoundInputs(batch_size, len(ensemble.runners), table_width, self._device))
        batch = self._batches[batch_key]
        _fill_inputs(batch, requests, ensemble.runners)
        batch.inputs.copy_to_device()

        samples = ensemble.is_aligned and all(map(_can_sample_on_device, requests))
        truncates = samples and needs_truncation(batch.inputs.host_parameters[: len(requests)])
        graph_key = (batch_key, draft_length, samples, truncates)
        graph = self._graphs.pop(graph_key, None) or self._capture(
            DeviceRound(
                runners=ensemble.runners,
                draft_index=draft_index,
                draft_length=draft_length,
                inputs=batch.inputs,
                token_flags=ensemble.token_flags,
                samples=samples,
                truncates=truncates,
                recorder=self._recorder,
            )
        )
        if graph is None:
            return False
        self._graphs[graph_key] = graph  # the dictionary is ordered by last use
        results, *logits = graph()
        self.replay_count += 1
        self._apply_results(requests, results.tolist(), logits)
        return True

    def _capture(self, device_round: DeviceRound) -> GraphFunction | None:
        if len(self._graphs) >= _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        try:
            return self._recorder.capture(device_round.run)
        except Exception as error:  # from CUDA, from Triton's compiler, or from the comparison
            logger.warning("Decoding without CUDA graphs from now on: %s", get_first_line(error))
            self.is_enabled = False
            return None

    def _apply_results(self, requests: list[GenerationRequest], results: list, logits: list[Tensor]) -> None:
        """`results` and `logits` are those of `DeviceRound.run`."""
        scheduler = self._scheduler
        for row, (request, (input_token_ids, *sampled)) in enumerate(zip(requests, results, strict=False)):
            draft_count = scheduler.update_from_round(request, input_token_ids[1:])
            for sequence, model_logits in zip(request.sequences, logits, strict=False):
                end = sequence.num_computed_tokens
                output = ModelOutput(model_logits, {sequence: row * len(input_token_ids)})
                scheduler.update_from_model_output([ScheduledSequence(sequence, end - draft_count - 1, end)], output)
            for token_id, score in zip(*sampled, strict=True):
                scheduler.update_from_sampled_token(request, SampledToken(int(token_id), score))
                if request.is_finished or not _has_unconsumed_position(request):
                    break
        if logits:
            self._executor.sample_tokens(requests)


def _is_decoding(request: GenerationRequest) -> bool:
    """Return whether each model has computed all but the last output token."""
    for sequence in request.sequences:
        if not sequence.prompt_length <= sequence.num_computed_tokens == len(sequence.token_ids) - 1:
            return False
    return True


def _has_unconsumed_position(request: GenerationRequest) -> bool:
    """Return whether the last output token was a draft token, whose logits the round has computed."""
    return not request.sequences[0].num_pending_tokens


def _can_sample_on_device(request: GenerationRequest) -> bool:
    processors = request.processors.processors
    return request.params.logprobs is None and all(type(processor) is MinTokensProcessor for processor in processors)


def _select_draft_length(requests: list[GenerationRequest], draft_index: int, batch_size: int) -> int:
    first = requests[0]
    return select_draft_length(
        runners=[sequence.runner for sequence in first.sequences],
        draft_index=draft_index,
        trackers=[request.acceptance for request in requests],
        context_tokens=sum(request.sequences[0].num_computed_tokens for request in requests),
        batch_size=batch_size,
        output_length=len(first.output_token_ids),
    )


def _get_table_width(max_length: int) -> int:
    width = _MIN_TABLE_WIDTH
    while width < count_blocks(max_length):
        width *= 4
    return width


def _fill_inputs(batch: _Batch, requests: list[GenerationRequest], runners: Sequence[PagedModelRunner]) -> None:
    """Write the round's inputs to the host buffers. Of a request that keeps its row, only what changed is written."""
    inputs = batch.inputs
    states = []
    for row, request in enumerate(requests):
        sequences = request.sequences
        block_counts = batch.block_counts[row]
        if batch.sequences[row] is not sequences:
            batch.sequences[row] = sequences
            block_counts[:] = [0] * len(runners)
            inputs.host_parameters[row] = get_sampling_row(request.params, request.vocabulary.vocab_size)
            seed = request.noise.counter_seed if request.params.temperature else 0
            inputs.host_counters[row] = (seed, 0, min(request.params.min_new_tokens, request.max_new_tokens))
            inputs.host_weights[row] = request.weights
        state = [sequences[0].token_ids[-1]]
        for index, sequence in enumerate(sequences):
            state += (sequence.num_computed_tokens, sequence.max_length - 1)
            block_ids = runners[index].block_tables[sequence].block_ids
            if len(block_ids) != block_counts[index]:
                block_counts[index] = len(block_ids)
                table = inputs.host_block_tables[index, row]
                table[: len(block_ids)] = block_ids[: len(table)]
        states.append(state)
    count = len(requests)
    inputs.host_state[:count] = states
    inputs.host_counters[:count, 1] = [len(request.output_token_ids) for request in requests]
    # Padding rows stay at position 0 of a block that belongs to no sequence.
    batch.sequences[count:] = [None] * (len(batch.sequences) - count)
    inputs.host_state[count:] = 0
    for table, runner in zip(inputs.host_block_tables, runners, strict=True):
        table[count:, 0] = runner.scratch_block_id


def _describe_ensemble(request: GenerationRequest, device: torch.device) -> _EnsembleInfo:
    vocabulary = request.vocabulary
    token_flags = torch.zeros(vocabulary.vocab_size, dtype=torch.int8, device=device)
    token_flags[vocabulary.mask_logits(torch.zeros(vocabulary.vocab_size, device=device)).isinf()] = MASKED_TOKEN
    token_flags[sorted(vocabulary.eos_token_ids)] = EOS_TOKEN
    runners = []
    is_aligned = True
    for model_input in request.inputs:
        assert isinstance(model_input.runner, PagedModelRunner)
        runners.append(model_input.runner)
        probe = torch.arange(1.0, model_input.runner.model.get_input_embeddings().num_embeddings + 1)[None] / 1024
        is_aligned &= torch.equal(
            vocabulary.align_logits(model_input.model_index, probe), probe[:, : vocabulary.vocab_size]
        )
    return _EnsembleInfo(runners, token_flags, is_aligned)


@torch.inference_mode()
def _find_unsupported_reason(runner: ModelRunner, device: torch.device) -> str | None:
    if not isinstance(runner, PagedModelRunner) or not uses_triton(runner):
        return "a model does not use the Triton attention kernel"
    if runner.device != device:
        return "the models are on different devices"
    if isinstance(runner, TritonLlamaRunner) or device.type != "cuda":
        return None
    # A failed capture can leave CUDA unusable, so stock layers are first checked for host synchronization.
    zeros = torch.zeros(1, 1, dtype=torch.int64, device=device)
    metadata = TritonMetadata.from_uniform_batch(zeros, zeros.int() + runner.scratch_block_id)
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        runner.forward(zeros[0], zeros[0], metadata)
    except RuntimeError:
        return f"{type(runner.model).__name__} synchronizes with the host in its forward pass"
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
    return None
