"""Runs a classifier over texts in length-sorted batches, and averages the logits of each text's windows."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from regraft.domain.classifier.tokenization import SegmentedWindow, WindowTokenizer
from regraft.domain.overlay.hooks import forward_with_overlays
from regraft.domain.overlay.model import Overlay
from regraft.errors import RegraftError
from regraft.models.checkpoint import Model
from regraft.training.batching import make_sorted_batches

_CPU_BATCH_TOKENS = 1024
_ACCELERATOR_BATCH_TOKENS = 16384


@torch.inference_mode()
def compute_text_logits(
    model: Model, window_tokenizer: WindowTokenizer, texts: Sequence[str], overlays: Sequence[Overlay | None]
) -> Tensor:
    """Return float32 logits of shape [texts, classes]. `texts` is not empty, and `overlays` has one entry for each."""
    encoded_texts = window_tokenizer.encode(texts)
    windows = [window for encoded in encoded_texts for window in encoded.windows]
    text_indices = [index for index, encoded in enumerate(encoded_texts) for _ in encoded.windows]
    window_logits = compute_window_logits(model, window_tokenizer, windows, [overlays[index] for index in text_indices])
    index_tensor = torch.tensor(text_indices)
    logit_sums = window_logits.new_zeros(len(texts), window_logits.shape[1]).index_add_(0, index_tensor, window_logits)
    return logit_sums / index_tensor.bincount()[:, None]


@torch.inference_mode()
def compute_window_logits(
    model: Model, window_tokenizer: WindowTokenizer, windows: Sequence[list[int]], overlays: Sequence[Overlay | None]
) -> Tensor:
    """Return float32 logits of shape [windows, classes] on the CPU. `overlays` has one entry for each window."""
    # Block deltas and the presence of token type ids apply to a whole batch.
    groups: dict[tuple[Overlay | None, bool], list[int]] = defaultdict(list)
    for window_index, overlay in enumerate(overlays):
        block_overlay = overlay if overlay and overlay.block_deltas else None
        groups[block_overlay, isinstance(windows[window_index], SegmentedWindow)].append(window_index)
    lengths = [len(window) for window in windows]
    batch_tokens = _CPU_BATCH_TOKENS if window_tokenizer.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
    batches = [batch for group in groups.values() for batch in make_sorted_batches(group, lengths, batch_tokens)]

    batch_logits = []
    for batch in batches:
        inputs = window_tokenizer.collate([windows[index] for index in batch])
        batch_logits.append(forward_with_overlays(model, inputs, [overlays[index] for index in batch]))
    sorted_logits = torch.cat(batch_logits).cpu()  # [windows, classes]
    if not sorted_logits.isfinite().all():
        raise RegraftError(
            "The classifier returned NaN or infinite logits. Set `dtype` to float32, or check its weights for damage."
        )
    sorted_indices = torch.tensor([index for batch in batches for index in batch])
    return sorted_logits[sorted_indices.argsort()]
