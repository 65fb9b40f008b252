"""One decode round that runs entirely on the device: drafting, verification and sampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from regraft.attention.triton_paged import TritonMetadata
from regraft.runners.cuda_graph import CUDAGraphRecorder
from regraft.runners.paged import PagedModelRunner
lazy from regraft.kernels.triton.sampling import SamplingInputs, sample_tokens


class RoundInputs:
    """The inputs of a round, at fixed device addresses, each with a NumPy array on the host to fill."""

    def __init__(self, batch_size: int, model_count: int, table_width: int, device: torch.device) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []

        def create_buffer(dtype: torch.dtype, *shape: int) -> tuple:
            host = torch.zeros(shape, dtype=dtype, pin_memory=device.type == "cuda")
            self._copies.append((torch.zeros_like(host, device=device), host))
            return host.numpy(), self._copies[-1][0]

        # The pending token, and then for each model its position and the sequence's last position.
        self.host_state, self.state = create_buffer(torch.int64, batch_size, 1 + 2 * model_count)
        self.host_block_tables, self.block_tables = create_buffer(torch.int32, model_count, batch_size, table_width)
        # These three are as in `SamplingInputs`.
        self.host_parameters, self.parameters = create_buffer(torch.float32, batch_size, 4)
        self.host_counters, self.counters = create_buffer(torch.int64, batch_size, 3)
        self.host_weights, self.weights = create_buffer(torch.float32, batch_size, model_count)

    def copy_to_device(self) -> None:
        for device_tensor, host_tensor in self._copies:
            device_tensor.copy_(host_tensor, non_blocking=True)


@dataclass(frozen=True)
class DeviceRound:
    """The draft model runs `draft_length` passes, each fed with its own previous token.

    Then all models compute the positions that they lack, concurrently. With `samples`, a token is sampled at each
    position; otherwise the logits are returned for the host's sampler.
    """

    runners: Sequence[PagedModelRunner]
    draft_index: int | None
    draft_length: int
    inputs: RoundInputs
    token_flags: Tensor  # as in `SamplingInputs`
    samples: bool
    truncates: bool
    recorder: CUDAGraphRecorder

    def run(self) -> list[Tensor]:
        """Return `[requests, 3, draft_length + 1]`: input tokens, sampled tokens and their scores; then any logits."""
        inputs = self.inputs
        # Drafts may pass a sequence's end. They then all use its last position, whose logits are never needed.
        offsets = torch.arange(self.draft_length + 1, device=inputs.state.device)
        last_positions = inputs.state[:, 2::2].T[..., None]
        positions = torch.minimum(
            inputs.state[:, 1::2].T[..., None] + offsets, last_positions
        )  # [models, requests, tokens]
        token_ids = [inputs.state[:, 0]]
        draft_logits = []
        for offset in range(self.draft_length):
            assert self.draft_index is not None
            draft_logits.append(self._forward(self.draft_index, token_ids[-1], positions[..., offset, None]))
            token_ids.append(self._sample_draft(draft_logits[-1], offset))
        input_token_ids = torch.stack(token_ids, 1)

        passes = [
            partial(self._forward, index, token_ids[-1], positions[..., -1:])
            if index == self.draft_index
            else partial(self._forward, index, input_token_ids.flatten(), positions)
            for index in range(len(self.runners))
        ]
        logits = self.recorder.run_concurrently(passes)
        if draft_logits and self.draft_index is not None:
            logits[self.draft_index] = torch.stack([*draft_logits, logits[self.draft_index]], 1).flatten(0, 1)

        results = [input_token_ids.float()]
        if self.samples:
            sampling_inputs = SamplingInputs(inputs.parameters, inputs.counters, inputs.weights, self.token_flags)
            sampled = sample_tokens(logits, sampling_inputs, len(self.token_flags), truncate=self.truncates)
            results += [column.view_as(input_token_ids) for column in sampled]
        is_needed = (positions[0] < last_positions[0])[:, None]
        return [torch.stack(results, 1).where(is_needed, 0), *([] if self.samples else logits)]

    def _forward(self, model_index: int, token_ids: Tensor, positions: Tensor) -> Tensor:
        model_positions = positions[model_index].contiguous()
        metadata = TritonMetadata.from_uniform_batch(model_positions, self.inputs.block_tables[model_index])
        return self.runners[model_index].forward(token_ids, metadata.positions, metadata)

    def _sample_draft(self, logits: Tensor, offset: int) -> Tensor:
        """A draft shares the request's noise and temperature. An end token would save nothing, so it is masked."""
        inputs = SamplingInputs(self.inputs.parameters, self.inputs.counters, token_flags=self.token_flags)
        vocab_size = min(len(self.token_flags), logits.shape[1])
        return sample_tokens([logits], inputs, vocab_size, position_offset=offset, always_mask_eos=True)[0]
