"""Selects the fastest runner whose logits match the stock forward pass."""

import logging
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from regraft.attention.base import AttentionBackend
from regraft.attention.hf_interface import PAGED_ATTENTION
from regraft.attention.sdpa import SDPABackend
from regraft.attention.triton_paged import TritonPagedBackend, supports_triton
from regraft.attention.varlen import VarlenBackend, supports_varlen
from regraft.errors import RegraftError, get_first_line
from regraft.models.checkpoint import Model
from regraft.models.hf_internals import (
    can_set_attention_implementation,
    get_attention_implementation,
    has_device_hooks,
    is_stateful,
    is_tensor_parallel,
)
from regraft.models.prepack import is_quantized, supports_fused_forward
from regraft.runners.base import LocalModelRunner, ScheduledSequence, SequenceState
from regraft.runners.fused_llama import FusedLlamaRunner
from regraft.runners.hf_cache import HFCacheModelRunner, get_rope_switch_length
from regraft.runners.paged import PagedModelRunner
from regraft.runners.triton_llama import TritonLlamaRunner

logger = logging.getLogger(__name__)

# The largest standard deviation of the logits' error, relative to that of the logits.
_FLOAT32_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 0.15


def create_model_runner(model: Model, backend: str = "auto") -> LocalModelRunner:
    """Return a runner for `model`, which afterwards only the runner can call. `backend` forces one backend."""
    model_name = type(model).__name__
    if backend != "hf_cache":
        unsupported_reason = _find_unsupported_reason(model)
        if not unsupported_reason:
            stock_attention = get_attention_implementation(model)
            unsupported_reason = "the device or dtype does not support it"
            for description, create_runner in _iter_paged_candidates(model, backend):
                try:
                    return _verify_runner(create_runner(), partial(_compute_eager_logits, model))
                except Exception as error:  # a model may fail in any way on a batch layout that it doesn't support
                    unsupported_reason = get_first_line(error)
                    logger.info("%s cannot use %s: %s.", model_name, description, unsupported_reason)
            model.set_attn_implementation(stock_attention)
        if backend != "auto":
            raise RegraftError(f"{model_name} cannot use `backend` {backend}: {unsupported_reason}.")
        logger.info("%s runs on its own cache, without drafting: %s.", model_name, unsupported_reason)
    if get_rope_switch_length(model) is None:
        try:
            runner = HFCacheModelRunner(model, uses_static_batches=True)
            return _verify_runner(runner, partial(_compute_stock_logits, model))
        except Exception as error:
            logger.info("%s runs one sequence at a time: %s.", model_name, get_first_line(error))
    return HFCacheModelRunner(model, uses_static_batches=False)


def _iter_paged_candidates(model: Model, backend: str) -> Iterator[tuple[str, Callable[[], PagedModelRunner]]]:
    """Yield a description and a constructor of each paged runner that may work, fastest first."""
    embeddings = model.get_input_embeddings().weight
    backend_classes: list[type[AttentionBackend]] = []
    is_on_one_device = not has_device_hooks(model) and not is_tensor_parallel(model)
    if is_on_one_device and supports_triton(embeddings.device, allow_interpreter=backend == "triton"):
        backend_classes.append(TritonPagedBackend)
    if supports_varlen(embeddings.device, embeddings.dtype):
        backend_classes.append(VarlenBackend)
    backend_classes.append(SDPABackend)
    for backend_class in backend_classes:
        if backend not in ("auto", backend_class.name):
            continue
        fused_class = TritonLlamaRunner if backend_class is TritonPagedBackend else FusedLlamaRunner
        runner_classes: list[Callable[..., PagedModelRunner]] = [fused_class] if supports_fused_forward(model) else []
        for runner_class in [*runner_classes, PagedModelRunner]:
            description = f"{runner_class.__name__} with {backend_class.name} attention"
            yield description, partial(runner_class, model, backend_class(embeddings.device))


def _find_unsupported_reason(model: Model) -> str | None:
    """Return why the paged runner cannot run `model`, for the causes that a short verification could miss."""
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or [])
    unsupported_layer_types = layer_types - {"full_attention", "sliding_attention"}
    if not can_set_attention_implementation(model):
        return "it bypasses the attention interface"
    if unsupported_layer_types:
        return f"it has {', '.join(sorted(unsupported_layer_types))} layers"
    if is_stateful(model):
        return "it keeps a recurrent state"
    if get_rope_switch_length(model) is not None:
        return "its position encoding depends on the longest sequence in the batch"
    return None


def _compute_stock_logits(model: Model, token_ids: Tensor) -> Tensor:
    return model(input_ids=token_ids[None], use_cache=False).logits[0].float()


def _compute_eager_logits(model: Model, token_ids: Tensor) -> Tensor:
    """Return the logits with transformers' eager attention, and leave the model on paged attention."""
    model.set_attn_implementation("eager")
    logits = _compute_stock_logits(model, token_ids)
    model.set_attn_implementation(PAGED_ATTENTION)
    return logits


@torch.inference_mode()
def _verify_runner[R: LocalModelRunner](runner: R, compute_reference: Callable[[Tensor], Tensor]) -> R:
    """Return `runner` if it matches the reference on a prefill beside a longer sequence, followed by a decode."""
    vocab_size = runner.model.get_input_embeddings().num_embeddings
    token_ids = torch.randint(vocab_size // 8, vocab_size // 2, (21,), generator=torch.Generator().manual_seed(0))
    prompt_length = 4
    length = 6 if runner.supports_rollback else 5  # several tokens at once, as in drafting, or one
    expected = compute_reference(token_ids[:length].to(runner.device))[prompt_length - 1 :]

    runner.reset(num_blocks=2)
    sequence = SequenceState(runner, token_ids[:prompt_length].tolist(), prompt_length, length)
    longer_sequence = SequenceState(runner, token_ids[6:].tolist(), prompt_length=15, max_length=15)
    runner.match_prefix(longer_sequence)
    runner.match_prefix(sequence)
    prefill_logits = _execute_pending_tokens([longer_sequence, sequence])
    runner.free(longer_sequence)
    sequence.token_ids += token_ids[prompt_length:length].tolist()
    decode_logits = _execute_pending_tokens([sequence])
    runner.reset(num_blocks=2)

    actual = torch.cat([prefill_logits, decode_logits]).float()
    error = float((actual - expected).std(1).mean() / expected.std(1).mean())
    is_exact = runner.dtype == torch.float32 and not is_quantized(runner.model)
    if not error < (_FLOAT32_TOLERANCE if is_exact else _LOW_PRECISION_TOLERANCE):
        raise NotImplementedError(f"its logits differ from the stock forward pass, with relative error {error:.2g}")
    return runner


def _execute_pending_tokens(sequences: list[SequenceState]) -> Tensor:
    """Run one forward pass, and return the logits of the last sequence."""
    runner = sequences[0].runner
    batch = []
    for sequence in sequences:
        runner.allocate(sequence, len(sequence.token_ids))
        batch.append(ScheduledSequence(sequence, sequence.num_computed_tokens, len(sequence.token_ids)))
    output = runner.execute_model(batch)
    for sequence in sequences:
        sequence.num_computed_tokens = len(sequence.token_ids)
    return output.logits.narrow(0, output.first_rows[sequences[-1]], batch[-1].logits_count)
