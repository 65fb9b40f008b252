"""An ensemble whose weights are loaded into an engine."""

import json
import logging
import secrets
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from regraft.devices.capabilities import get_free_memory, require_memory, resolve_dtype, should_use_int8
from regraft.devices.device_map import parse_device_map
from regraft.distributed.collectives import all_gather_objects
from regraft.distributed.env import get_world_size
from regraft.engine.config import EngineConfig
from regraft.engine.engine import Engine
from regraft.engine.request import GenerationRequest, LogitsObserver, ScoringRequest, WeightedInput
from regraft.engine.sampling.grammar import create_grammar_processor
from regraft.engine.sampling.processors import LogitsProcessor, create_processors
from regraft.engine.sampling_params import Alpha, SamplingParams
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint
from regraft.models.loader import load_inference_model
from regraft.models.tensor_parallel import check_tensor_parallel
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.prompt_encoder import ROLES, EncodedPrompt
from regraft.runners.base import ModelRunner
from regraft.runners.byte_aligned import ByteAlignedRunner, NativeVocabularyRunner
from regraft.runners.remote.checkpoint import RemoteCheckpoint
from regraft.runners.remote.runner import RemoteModelRunner
from regraft.runners.selector import create_model_runner
from regraft.storage.hashing import hash_values
from regraft.tokenization.detokenizer import IncrementalDetokenizer
from regraft.tokenization.projection import VocabularyProjection

logger = logging.getLogger(__name__)

_CPU_MAX_BATCH = 64
_ACCELERATOR_MAX_BATCH = 256


@dataclass(frozen=True, eq=False)
class ProxyRuntime:
    """Creates engine requests for an ensemble. `ProxyModel`, evaluation, training and the server all build on it."""

    ensemble: Ensemble
    runners: Mapping[Checkpoint, ModelRunner]
    engine: Engine
    config: EngineConfig
    # For each model with another tokenizer: its runner in the base's vocabulary, and in its own.
    runner_views: Mapping[Checkpoint, tuple[ModelRunner, ModelRunner]] = field(default_factory=dict)

    @classmethod
    def load(
        cls, ensemble: Ensemble, config: EngineConfig | None = None, *, defer_packing: bool = False
    ) -> ProxyRuntime:
        """Load each distinct model of `ensemble` once, after checking that all of them fit in memory.

        `defer_packing` shortens the load on a CPU, by packing the weights only after a number of forward passes.
        """
        config = config or EngineConfig()
        devices_by_role = parse_device_map(config.device, ROLES)
        device_map: dict[Checkpoint, tuple[torch.device, ...]] = {}
        for checkpoint, role in zip(ensemble.checkpoints, ensemble.roles, strict=True):
            device_map.setdefault(checkpoint, devices_by_role[role])
        base_device = device_map[ensemble.base][0]
        dtype = resolve_dtype(config.dtype, base_device)
        remote_base = ensemble.base if isinstance(ensemble.base, RemoteCheckpoint) else None
        if remote_base and (config.quantize or config.tensor_parallel):
            raise RegraftError("`quantize` and `tensor_parallel` apply to a local base, and `base` is a URL.")
        quantized_checkpoint = ensemble.base if should_use_int8(config.quantize, base_device) else None
        sharded_checkpoint = ensemble.base if config.tensor_parallel else None
        if sharded_checkpoint:
            check_tensor_parallel(sharded_checkpoint.config, device_map[sharded_checkpoint])
        _check_memory(device_map, dtype, quantized_checkpoint, sharded_checkpoint)
        ensemble.check_pairs()

        runners: dict[Checkpoint, ModelRunner] = {}
        for checkpoint, devices in device_map.items():
            if isinstance(checkpoint, RemoteCheckpoint):
                runners[checkpoint] = RemoteModelRunner(checkpoint, base_device, dtype)
                continue
            is_quantized = checkpoint is quantized_checkpoint
            model = load_inference_model(
                checkpoint,
                dtype,
                devices,
                int8=is_quantized,
                defer_packing=defer_packing,
                tensor_parallel=checkpoint is sharded_checkpoint,
            )
            runners[checkpoint] = create_model_runner(model, config.backend)
        runner_views = _create_runner_views(ensemble, runners)
        runners |= {checkpoint: aligned_runner for checkpoint, (aligned_runner, _) in runner_views.items()}
        all_runners = [*runners.values(), *(native_runner for _, native_runner in runner_views.values())]
        min_free_bytes = min(get_free_memory(device) for devices in device_map.values() for device in devices)
        cache_bytes = int(config.cache_gb * 1e9) if config.cache_gb else min_free_bytes // 2
        if config.tensor_parallel:  # the cache size decides the schedule, which must be equal on all ranks
            cache_bytes = min(all_gather_objects([cache_bytes]))
        # More sequences than the server has slots would evict each other's prompts at every token.
        slot_count = remote_base.slot_count if remote_base else None
        max_batch = (
            config.max_batch or slot_count or (_CPU_MAX_BATCH if base_device.type == "cpu" else _ACCELERATOR_MAX_BATCH)
        )
        engine = Engine(all_runners, cache_bytes, max_batch, ensemble.encoder.context_length, config.tensor_parallel)
        return cls(ensemble, runners, engine, config, runner_views)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the models' activations."""
        return self.runners[self.ensemble.base].dtype

    @property
    def device(self) -> torch.device:
        """The device of the base, where logits are combined."""
        return self.runners[self.ensemble.base].device

    @cached_property
    def precision(self) -> str:
        """The dtype and the quantization, as text."""
        return resolve_precision(self.config)

    def with_ensemble(self, ensemble: Ensemble) -> ProxyRuntime:
        """Return a runtime for another ensemble of the loaded models, on the same engine."""
        runners = dict(self.runners)
        for checkpoint, (aligned_runner, native_runner) in self.runner_views.items():
            runners[checkpoint] = native_runner if checkpoint is ensemble.base else aligned_runner
        return replace(self, ensemble=ensemble, runners=runners)

    def get_cache_key(self, prompt: EncodedPrompt, params: SamplingParams) -> str:
        """Return `get_cache_key` for this ensemble and precision."""
        return get_cache_key(self.ensemble, self.precision, prompt, params)

    def create_generation_request(
        self, prompt: EncodedPrompt, params: SamplingParams, sample_index: int = 0
    ) -> GenerationRequest:
        """Return a request that ends at the context at the latest. With one seed, each `sample_index` differs."""
        ensemble = self.ensemble
        ensemble.check_pairs(prompt)
        resolved_prompt, weights = ensemble.resolve_steering(prompt, params.alpha)
        max_new_tokens = int(min(params.max_new_tokens, ensemble.encoder.get_remaining_context(resolved_prompt)))
        params = _resolve_params(ensemble, params).model_copy(update={"max_new_tokens": max_new_tokens})
        if self.config.tensor_parallel and params.temperature and params.seed is None:
            params = params.model_copy(update={"seed": all_gather_objects([secrets.randbits(63)])[0]})
        base_token_ids = prompt.token_ids[0]  # without few-shot examples, which must not be penalized as repetition
        stop_strings = list(params.stop)
        if params.constraint_name in (None, "grammar"):  # the other constraints decide where the text ends
            stop_strings += _get_format_stop_strings(resolved_prompt, weights)
        detokenizer = IncrementalDetokenizer(
            ensemble.base.tokenizer,
            base_token_ids,
            stop_strings,
            prompt.is_reply,
            is_continuation=prompt.is_continuation,
            open_think_tags=prompt.open_think_tags,
            skip_special_tokens=params.grammar is None,  # a grammar allows only the special tokens that it names
        )
        processors = _create_processors(ensemble, prompt, params)
        needs_base_logits = bool(params.plausibility) or params.logprobs is not None
        inputs = _merge_inputs(self._create_inputs(resolved_prompt, weights), needs_base_logits)
        request = GenerationRequest(inputs, ensemble.vocabulary, params, detokenizer, processors, sample_index)
        self.engine.check_request(request)
        return request

    def create_scoring_request(
        self,
        prompt: EncodedPrompt,
        token_ids: list[int],
        alpha: Alpha | None = None,
        observer: LogitsObserver | None = None,
        *,
        top_logprob_count: int | None = None,
        generation_params: SamplingParams | None = None,
    ) -> ScoringRequest:
        """Return a request that scores `token_ids` after `prompt`.

        `observer` receives one tensor of logits for each model of the ensemble. With `generation_params`, the steered
        logits have the plausibility mask that generating with those parameters applied.
        """
        ensemble = self.ensemble
        ensemble.check_pairs(prompt)
        resolved_prompt, weights = ensemble.resolve_steering(prompt, alpha)
        ensemble.encoder.check_continuation(resolved_prompt, token_ids)
        processors = []
        if generation_params:
            params = _resolve_params(ensemble, generation_params)
            processors = _create_processors(ensemble, prompt, params)
        inputs = self._create_inputs(resolved_prompt, weights)
        if not observer:
            inputs = _merge_inputs(inputs, needs_base_logits=bool(processors) or top_logprob_count is not None)
        request = ScoringRequest(inputs, ensemble.vocabulary, token_ids, observer, processors, top_logprob_count)
        self.engine.check_request(request)
        return request

    def _create_inputs(self, prompt: EncodedPrompt, weights: list[float]) -> list[WeightedInput]:
        return [
            WeightedInput(self.runners[checkpoint], index, prompt.token_ids[index], weights[index])
            for index, checkpoint in enumerate(self.ensemble.checkpoints)
        ]


def resolve_precision(config: EngineConfig) -> str:
    """Return the dtype and the quantization that `config` selects on this machine, without loading a model."""
    base_device = parse_device_map(config.device, ROLES)["base"][0]
    return str(resolve_dtype(config.dtype, base_device)) + (", int8 base" if config.quantize else "")


def get_cache_key(ensemble: Ensemble, precision: str, prompt: EncodedPrompt, params: SamplingParams) -> str:
    """Return a key that is equal for two requests only if the same weights would do the same work."""
    resolved_prompt, weights = ensemble.resolve_steering(prompt, params.alpha)
    params = _resolve_params(ensemble, params)
    return hash_values(
        {
            "models": [checkpoint.fingerprint for checkpoint in ensemble.checkpoints],
            "precision": precision,
            "weights": weights,
            "prompt": resolved_prompt.cache_key,
            "max_new_tokens": params.max_new_tokens,
            "min_new_tokens": params.min_new_tokens,
            "stop": params.stop,
            "plausibility": params.plausibility,
            "temperature": params.temperature,
            "top_k": params.top_k,
            "top_p": params.top_p,
            "min_p": params.min_p,
            "repetition_penalty": params.repetition_penalty,
            "presence_penalty": params.presence_penalty,
            "frequency_penalty": params.frequency_penalty,
            "logit_bias": params.logit_bias,
            "json_schema": json.dumps(params.json_schema, default=repr),  # as text: the order of properties matters
            "regex": params.regex,
            "choices": params.choices,
            "grammar": params.grammar,
            "seed": params.seed,
            "logprobs": params.logprobs,
        }
    )


def _get_format_stop_strings(prompt: EncodedPrompt, weights: list[float]) -> list[str]:
    stop_strings = list(prompt.stop_strings)
    if not any(weights[1:]):
        stop_strings += prompt.base_stop_strings
    if prompt.shots:  # the base imitates the blank line between its examples
        stop_strings += [f"\n{stop_string}" for stop_string in prompt.stop_strings]
    return stop_strings


def _create_processors(ensemble: Ensemble, prompt: EncodedPrompt, params: SamplingParams) -> list[LogitsProcessor]:
    processors = create_processors(params, prompt.token_ids[0], ensemble.vocabulary)
    if params.constraint_name:
        processors.append(create_grammar_processor(params, prompt, ensemble.base.tokenizer, ensemble.vocabulary))
    return processors


def _resolve_params(ensemble: Ensemble, params: SamplingParams) -> SamplingParams:
    if params.plausibility is None:
        return params.model_copy(update={"plausibility": ensemble.plausibility})
    return params


def _create_runner_views(
    ensemble: Ensemble, runners: Mapping[Checkpoint, ModelRunner]
) -> dict[Checkpoint, tuple[ModelRunner, ModelRunner]]:
    views: dict[Checkpoint, tuple[ModelRunner, ModelRunner]] = {}
    projections: dict[Hashable, VocabularyProjection] = {}
    for checkpoint in dict.fromkeys(
        ensemble.checkpoints[index] for index in sorted(ensemble.vocabulary.byte_aligned_indices)
    ):
        logger.info("%s has another tokenizer than the base, so their tokens are aligned by bytes.", checkpoint.name)
        runner = runners[checkpoint]
        key = (checkpoint.vocabulary_fingerprint, checkpoint.vocab_size, checkpoint.eos_token_ids, runner.device)
        if key not in projections:
            projections[key] = VocabularyProjection(ensemble.base, checkpoint, runner.device)
        aligned_runner = ByteAlignedRunner(runner, projections[key], checkpoint.context_length)
        views[checkpoint] = (aligned_runner, NativeVocabularyRunner(runner))
    return views


def _check_memory(
    device_map: Mapping[Checkpoint, tuple[torch.device, ...]],
    dtype: torch.dtype,
    quantized: Checkpoint | None,
    sharded: Checkpoint | None,
) -> None:
    sizes = {
        checkpoint: checkpoint.estimate_weight_bytes(dtype, int8=checkpoint is quantized) for checkpoint in device_map
    }
    if sharded:
        sizes[sharded] //= get_world_size()
    advice = f"Use {'`dtype="bfloat16"`, ' if dtype == torch.float32 else ''}more devices, or smaller models."
    for devices in set(device_map.values()):
        required_bytes = sum(size for checkpoint, size in sizes.items() if set(device_map[checkpoint]) <= set(devices))
        require_memory(required_bytes, devices, "the models' weights", advice)


def _merge_inputs(inputs: list[WeightedInput], needs_base_logits: bool) -> list[WeightedInput]:
    """Sum the weights of inputs with the same model and prompt, and drop those whose logits have no effect."""
    merged: dict[tuple[ModelRunner, tuple[int, ...]], WeightedInput] = {}
    for model_input in inputs:
        key = (model_input.runner, tuple(model_input.prompt_token_ids))
        if key in merged:
            merged[key] = replace(merged[key], weight=merged[key].weight + model_input.weight)
        else:
            merged[key] = model_input
    base_input, *other_inputs = merged.values()
    other_inputs = [model_input for model_input in other_inputs if model_input.weight]
    needs_base_logits |= any(isinstance(model_input.runner, ByteAlignedRunner) for model_input in other_inputs)
    if base_input.weight or needs_base_logits or not other_inputs:
        return [base_input, *other_inputs]
    return other_inputs
