"""Caches the offsets `base - anti_expert` that steering adds to the expert's logits on the training examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from regraft.engine.request import ScoringRequest, WeightedInput
from regraft.proxy.runtime import ProxyRuntime
from regraft.storage.hashing import hash_values
from regraft.training.tensor_cache import TensorCache

TOP_K = 128  # offsets stored for each position, at 6 bytes each

_MAX_CACHE_BYTES = 16e9
_MIN_FREE_DISK_BYTES = 2e9


@dataclass(frozen=True)
class TokenizedExample:
    """One training example. Its length is the number of tokens that the expert reads.

    Attributes:
        prompt_token_ids: The prompt of the expert and the anti-expert.
        base_prompt_token_ids: The prompt of the base, which may have few-shot examples.
        target_token_ids: The answer, with its end token.
    """

    prompt_token_ids: list[int]
    base_prompt_token_ids: list[int]
    target_token_ids: list[int]

    @property
    def input_token_ids(self) -> list[int]:
        """The expert's input under teacher forcing."""
        return self.prompt_token_ids + self.target_token_ids[:-1]

    @property
    def loss_mask(self) -> list[int]:
        """1 for each input position whose next token is a target, else 0."""
        return [0] * (len(self.prompt_token_ids) - 1) + [1] * len(self.target_token_ids)

    def __len__(self) -> int:
        return len(self.prompt_token_ids) + len(self.target_token_ids) - 1


class LogitOffsetCache:
    """Runs the base and the anti-expert once for each example, and stores the offsets of the base's top tokens.

    The target is always among the stored tokens. All other tokens share the one offset that gives the anti-expert's
    tail the probability mass of the base's tail. The loss is therefore exact while the expert equals the anti-expert,
    and its softmax still covers the whole vocabulary.
    """

    def __init__(self, runtime: ProxyRuntime, directory: Path) -> None:
        self._runtime = runtime
        self._vocabulary = runtime.ensemble.vocabulary
        self._cache = TensorCache(directory, _MAX_CACHE_BYTES, _MIN_FREE_DISK_BYTES)
        unmasked_count = self._vocabulary.vocab_size - len(self._vocabulary.masked_token_ids)
        self._top_k = min(TOP_K, unmasked_count - 1)
        fingerprints = [checkpoint.fingerprint for checkpoint in runtime.ensemble.checkpoints]
        self._models_key = hash_values("top-k-offsets-v1", fingerprints, runtime.precision, self._top_k)

    def steer_logits(self, expert_logits: Tensor, examples: Sequence[TokenizedExample]) -> Tensor:
        """Return `base + expert - anti_expert` at the targets of `examples`, `[targets, vocab]`, up to a constant."""
        device = expert_logits.device
        with torch.autocast(device.type, enabled=False):
            entries = self._get_entries(examples).to(device)
            token_ids = entries[:, : 2 * self._top_k].contiguous().view(torch.int32).long()
            offsets = entries[:, 2 * self._top_k :].contiguous().view(torch.float16).float()
            mask_bias = self._vocabulary.mask_logits(torch.zeros(self._vocabulary.vocab_size, device=device))
            return self._vocabulary.align_logits(1, expert_logits).scatter_add_(1, token_ids, offsets).add_(mask_bias)

    def _get_entries(self, examples: Sequence[TokenizedExample]) -> Tensor:
        """Return the int32 token ids and the float16 offsets of each target, viewed as int16, `[targets, 3 * k]`."""
        keys = [
            hash_values(
                self._models_key, example.base_prompt_token_ids, example.prompt_token_ids, example.target_token_ids
            )
            for example in examples
        ]
        entries: dict[str, Tensor] = {}
        chunks: dict[str, list[Tensor]] = {}
        requests = []
        for key, example in dict(zip(keys, examples, strict=True)).items():
            entry = self._cache.get(key)
            if entry is None:
                chunks[key] = []
                requests.append(self._create_request(example, chunks[key]))
            else:
                entries[key] = entry
        self._runtime.engine.run_requests(requests)
        for key, entry_chunks in chunks.items():
            entries[key] = torch.cat(entry_chunks).cpu()
            self._cache.put(key, entries[key])
        return torch.cat([entries[key] for key in keys])

    def _create_request(self, example: TokenizedExample, chunks: list[Tensor]) -> ScoringRequest:
        """Return a request that appends the example's entry to `chunks`, a few positions at a time."""

        def observe_logits(model_logits: list[Tensor], _: Tensor, targets: Tensor) -> None:
            base_logits, anti_expert_logits = (self._vocabulary.mask_logits(logits.clone()) for logits in model_logits)
            chunks.append(self._pack_top_offsets(base_logits, anti_expert_logits, targets))

        base, _, anti_expert = (self._runtime.runners[checkpoint] for checkpoint in self._runtime.ensemble.checkpoints)
        inputs = [
            WeightedInput(base, 0, example.base_prompt_token_ids, 1.0),
            WeightedInput(anti_expert, 2, example.prompt_token_ids, -1.0),
        ]
        request = ScoringRequest(inputs, self._vocabulary, example.target_token_ids, observe_logits)
        self._runtime.engine.check_request(request)
        return request

    def _pack_top_offsets(self, base_logits: Tensor, anti_expert_logits: Tensor, targets: Tensor) -> Tensor:
        token_ids = base_logits.scatter(1, targets[:, None], torch.inf).topk(self._top_k).indices  # [positions, k]
        base_tail = base_logits.scatter(1, token_ids, -torch.inf).logsumexp(1, keepdim=True)
        anti_expert_tail = anti_expert_logits.scatter(1, token_ids, -torch.inf).logsumexp(1, keepdim=True)
        # Softmax ignores a constant, so subtracting the tail's offset makes the offset of every other token 0.
        offsets = base_logits.gather(1, token_ids) - anti_expert_logits.gather(1, token_ids)
        offsets -= base_tail - anti_expert_tail
        return torch.cat([token_ids.int().view(torch.int16), offsets.half().view(torch.int16)], 1)
