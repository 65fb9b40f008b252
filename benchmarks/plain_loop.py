"""Proxy tuning as published: three stock forward passes for each token, each with its own cache."""

import inspect
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache


class PlainLoop:
    def __init__(self, names: list[str], dtype: torch.dtype, device: str = "cpu") -> None:
        options = {"dtype": dtype, "device_map": device, "use_kernels": False}
        self.models = [AutoModelForCausalLM.from_pretrained(name, **options) for name in names]

    @torch.inference_mode()
    def steps(self, prompts: list[list[list[int]]], eos_token_ids: list[int], counts: list[int]) -> Iterator[Tensor]:
        """`prompts` is [sequence][model][token]. The batch is padded on the left, and runs until its last row is done.

        No row ends early: like ours in these benchmarks, each makes its count of tokens.
        """
        inputs, masks, device = [], [], self.models[0].device
        for rows in zip(*prompts, strict=True):
            longest = max(map(len, rows))
            inputs.append(torch.tensor([[0] * (longest - len(row)) + row for row in rows], device=device))
            masks.append(torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in rows], device=device))
        caches = [DynamicCache(config=model.config) for model in self.models]
        # Older versions of transformers, which some GPU images have, name the argument differently.
        has_cache_argument = "cache" in inspect.signature(self.models[0].forward).parameters
        cache_argument = "cache" if has_cache_argument else "past_key_values"
        for _ in range(max(counts)):
            base, expert, anti_expert = (
                model(
                    input_ids=ids,
                    attention_mask=mask,
                    position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
                    logits_to_keep=1,
                    **{cache_argument: cache},
                )
                .logits[:, -1]
                .float()
                for model, ids, mask, cache in zip(self.models, inputs, masks, caches, strict=True)
            )
            logits = base + expert - anti_expert
            logits[:, eos_token_ids] = -torch.inf
            tokens = logits.argmax(-1, keepdim=True)
            yield tokens
            inputs = [tokens] * len(self.models)
            masks = [torch.cat([mask, torch.ones_like(tokens)], dim=1) for mask in masks]
