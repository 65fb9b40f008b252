"""Retrains a language model's embeddings on domain text, with all other weights frozen."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.data.normalization import normalize_text
from regraft.domain.classifier.embeddings import INPUT_EMBEDDINGS, get_embedding_block
from regraft.domain.classifier.parent import is_masked_lm
from regraft.domain.classifier.tokenization import WindowTokenizer
from regraft.domain.overlay.compatibility import create_parent_binding, sample_embedding_rows
from regraft.domain.overlay.hooks import apply_embedding_deltas
from regraft.domain.overlay.model import EmbeddingDelta, Overlay
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint, Model
from regraft.storage.hashing import hash_values
from regraft.training.batching import split_validation
from regraft.training.config import TrainingConfig
from regraft.training.frozen_layers import disable_dropout
from regraft.training.output_head import restrict_head_to_positions
from regraft.training.trainer import TrainingTask, TrainResult, run_training

_MASK_PROBABILITY = 0.15
_LEARNING_RATE_PER_EMBEDDING_STD = 0.006


def mask_tokens(input_ids: Tensor, is_maskable: Tensor, mask_token_id: int, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Apply BERT's masking, and return the corrupted token ids and the loss mask.

    Of the selected tokens, 80% become `mask_token_id`, 10% become a random token and 10% are unchanged. Every row with
    a maskable token has at least one selected, so that a batch of short texts has a defined mean loss.
    """
    device = input_ids.device
    selection_draws = torch.rand(input_ids.shape).to(device).masked_fill_(~is_maskable, 2)
    is_row_minimum = selection_draws == selection_draws.amin(1, keepdim=True)
    loss_mask = ((selection_draws < _MASK_PROBABILITY) | is_row_minimum) & is_maskable
    replacement_draws = torch.rand(input_ids.shape).to(device)
    random_ids = torch.randint(vocab_size, input_ids.shape).to(device)
    replacement_ids = torch.where(replacement_draws < 0.8, mask_token_id, random_ids)
    return torch.where(loss_mask & (replacement_draws < 0.9), replacement_ids, input_ids), loss_mask


@dataclass
class LanguageModelingTask(TrainingTask[list[int]]):
    """Masked or causal language modelling. It trains `embedding_delta`, or the model's own weights if that is None."""

    window_tokenizer: WindowTokenizer
    is_masked: bool
    embedding_delta: EmbeddingDelta | None

    allows_int8_frozen_layers = True

    def compute_loss(self, examples: list[list[int]]) -> tuple[Tensor, int]:
        """Return the summed cross-entropy and the number of predicted tokens."""
        inputs = self.window_tokenizer.collate(examples)
        input_ids = inputs["input_ids"]
        attention_mask = inputs["attention_mask"].bool()
        if self.is_masked:
            tokenizer = self.window_tokenizer.tokenizer
            is_maskable = attention_mask & ~torch.isin(input_ids, input_ids.new_tensor(tokenizer.all_special_ids))
            inputs["input_ids"], loss_mask = mask_tokens(
                input_ids, is_maskable, tokenizer.mask_token_id, len(tokenizer)
            )
            targets = input_ids[loss_mask]
        else:
            loss_mask = F.pad(attention_mask[:, 1:], (0, 1))
            targets = input_ids.roll(-1, 1)[loss_mask]

        head = self.model.get_output_embeddings()
        with restrict_head_to_positions(head, loss_mask), ExitStack() as hooks:
            if self.embedding_delta:
                hooks.enter_context(apply_embedding_deltas(self.model, [self.embedding_delta] * len(examples)))
                if head.weight is self.model.get_input_embeddings().weight:
                    hooks.enter_context(head.register_forward_hook(self._add_delta_to_tied_head))
            logits = self.model(**inputs).logits[0]  # [targets, vocab]
        return F.cross_entropy(logits.float(), targets, reduction="sum"), len(targets)

    def _add_delta_to_tied_head(self, head: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        delta = self.embedding_delta
        assert delta is not None and delta.ids is not None
        return logits.index_add(-1, delta.ids, F.linear(inputs[0], delta.values).to(logits.dtype))


def train_embeddings(
    parent: Checkpoint,
    model: Model,
    texts: list[str],
    method: str,
    config: TrainingConfig,
    work_directory: Path,
    log_directory: Path,
) -> tuple[Overlay, TrainResult]:
    """Train an overlay on `texts` by the `method` "mlm-overlay" or "mlm-embeddings".

    `model` is the loaded `parent`. It is modified in place, so the caller must discard it afterwards.
    """
    model.requires_grad_(False)
    window_tokenizer = WindowTokenizer(model, parent.tokenizer)
    group_keys = [normalize_text(text) for text in texts]
    train_texts, validation_texts = split_validation(
        window_tokenizer.encode(texts), group_keys, config.validation, config.seed
    )
    train_windows = [window for encoded in train_texts for window in encoded.windows]
    validation_windows = [window for encoded in validation_texts for window in encoded.windows]
    if not validation_windows:
        raise RegraftError("Perplexity needs a validation split. Pass two or more texts, and `validation` above 0.")
    disable_dropout(model)

    block = get_embedding_block(model)
    input_embeddings = block[INPUT_EMBEDDINGS]
    parent_sample = sample_embedding_rows(model)
    initial_weights: dict[str, Tensor] = {}
    sparse_delta = None
    if method == "mlm-embeddings":
        for name, weight in block.items():
            weight.requires_grad_(True)
            initial_weights[name] = weight.detach().clone()
    else:
        # Train only the tokens that occur. A tied head gives every row a gradient, and Adam would move them all.
        token_ids = sorted({token_id for window in train_windows for token_id in window})
        model.embedding_delta = nn.Parameter(input_embeddings.new_zeros(len(token_ids), input_embeddings.shape[1]))
        sparse_delta = EmbeddingDelta(model.embedding_delta, torch.tensor(token_ids, device=model.device))

    unrounded_learning_rate = _LEARNING_RATE_PER_EMBEDDING_STD * float(input_embeddings.detach().std())
    task = LanguageModelingTask(
        model,
        train_windows,
        validation_windows,
        hash_values(parent.fingerprint, method, [train_windows, validation_windows]),
        float(f"{unrounded_learning_rate:.1g}"),
        window_tokenizer,
        is_masked_lm(parent),
        sparse_delta,
    )
    result = run_training(task, config, work_directory, log_directory)

    block_deltas = {name: block[name].detach() - initial for name, initial in initial_weights.items()}
    if sparse_delta:
        embedding_delta = replace(sparse_delta, values=sparse_delta.values.detach())
    else:
        embedding_delta = EmbeddingDelta(block_deltas.pop(INPUT_EMBEDDINGS))
    perplexity = {"before": math.exp(result.loss_before or 0), "after": math.exp(result.loss_after or 0)}
    metadata = create_parent_binding(parent, method).model_copy(update={"perplexity": perplexity})
    overlay = Overlay(metadata, embedding_delta, block_deltas, parent_sample=parent_sample)
    return overlay.to(torch.device("cpu")), result
