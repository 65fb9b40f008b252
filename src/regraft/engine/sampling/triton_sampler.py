"""The sampler on Triton kernels."""

import logging

import numpy as np
import torch
from torch import Tensor

from regraft.attention.triton_paged import select_device
from regraft.devices.transfer import copy_to_device
from regraft.engine.sampling.sampler import Sampler, SamplingMetadata
from regraft.errors import get_first_line
lazy from regraft.kernels.triton.sampling import SamplingInputs, sample_tokens

logger = logging.getLogger(__name__)

_VERIFICATION_VOCAB_SIZE = 10_000  # several blocks of each kernel


def needs_truncation(parameters: np.ndarray) -> bool:
    """Return whether any row of `SamplingMetadata.parameters` has a top-k, top-p or min-p limit."""
    return bool((parameters[:, 1:] != (0, 1, -np.inf)).any())


class TritonSampler(Sampler):
    """Uses the same counter-based noise as a graphed decode round, so a seed gives one result on both paths."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _sample_tokens(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        if logits.device != self._device:  # an expert on another device, evaluated alone
            return super()._sample_tokens(logits, metadata)
        counters = [
            (noise.counter_seed, position, 0)
            for noise, position in zip(metadata.noises, metadata.positions, strict=True)
        ]
        inputs = SamplingInputs(
            parameters=copy_to_device(metadata.parameters, logits.device),
            counters=copy_to_device(np.array(counters, np.int64), logits.device),
        )
        with select_device(logits.device):
            token_ids, _ = sample_tokens(
                [logits], inputs, logits.shape[1], truncate=needs_truncation(metadata.parameters)
            )
        return token_ids[:, None]


def create_triton_sampler(device: torch.device) -> TritonSampler | None:
    """Return the sampler if its kernels agree with an argmax on `device`, for greedy, top-k 1 and top-p 0 rows."""
    parameters = torch.tensor([[0, 0, 1, -np.inf], [1, 1, 1, -np.inf], [1, 0, 0, -np.inf]])
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, len(parameters), _VERIFICATION_VOCAB_SIZE, generator=generator)
    weights = torch.tensor([1.0, -0.5])
    expected = (logits * weights[:, None, None]).sum(0).argmax(1)
    counters = torch.zeros(len(parameters), 3, dtype=torch.int64, device=device)
    inputs = SamplingInputs(parameters.to(device), counters, weights.repeat(len(parameters), 1).to(device))
    try:
        with select_device(device):
            actual, _ = sample_tokens(logits.to(device).unbind(), inputs, _VERIFICATION_VOCAB_SIZE, truncate=True)
        torch.testing.assert_close(actual.cpu(), expected)
    except Exception as error:  # from Triton's compiler, from CUDA, or from the comparison
        logger.warning("Sampling with PyTorch, and without CUDA graphs: %s", get_first_line(error))
        return None
    return TritonSampler(device)
