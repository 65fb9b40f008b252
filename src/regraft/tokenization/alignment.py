"""The vocabulary that all models of an ensemble share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint

type _TokenTable = dict[int, str]  # token by id

_MAX_LISTED_MISMATCHES = 3


class VocabularyAlignment:
    """Projects each model's logits onto the tokens that have the same id and text in every tokenizer.

    Other tokens are masked. The probability of an end token that only some models have is added to a shared end token.
    A model with another tokenizer than the base's runs in a `ByteAlignedRunner`, and counts as having the base's.

    Attributes:
        shared_token_ids: The ids that every model knows by the same text.
        eos_token_ids: The ids that end generation.
        vocab_size: The last dimension of aligned logits.
        masked_token_ids: The ids below `vocab_size` that are never generated.
        byte_aligned_indices: The indices of the models with another tokenizer.
    """

    def __init__(self, checkpoints: Sequence[Checkpoint]) -> None:
        tables = [_get_token_table(checkpoint) for checkpoint in checkpoints]
        self.byte_aligned_indices = frozenset(
            index
            for index in range(1, len(checkpoints))
            if _find_mismatched_ids(checkpoints[0], tables[0], checkpoints[index], tables[index])
        )
        tables = [tables[0] if index in self.byte_aligned_indices else table for index, table in enumerate(tables)]
        shared_entries = set.intersection(*(set(table.items()) for table in tables))
        self.shared_token_ids = frozenset(token_id for token_id, _ in shared_entries)

        eos_ids_by_model = [
            frozenset(() if index in self.byte_aligned_indices else checkpoint.eos_token_ids & tables[index].keys())
            for index, checkpoint in enumerate(checkpoints)
        ]
        all_eos_ids = frozenset[int]().union(*eos_ids_by_model)
        base_eos_ids = eos_ids_by_model[0]
        self.eos_token_ids = all_eos_ids & self.shared_token_ids
        candidate_ids = base_eos_ids & self.shared_token_ids or self.eos_token_ids or base_eos_ids or all_eos_ids
        self._pooled_eos_id = min(candidate_ids, default=None)
        if self._pooled_eos_id is not None:
            self.eos_token_ids |= {self._pooled_eos_id}
        self._ids_to_pool_by_model = [self._select_ids_to_pool(eos_ids) for eos_ids in eos_ids_by_model]

        allowed_ids = self.shared_token_ids | self.eos_token_ids
        self.vocab_size = max(allowed_ids) + 1
        self.masked_token_ids = torch.tensor(sorted(set(range(self.vocab_size)) - allowed_ids), dtype=torch.long)

    def align_logits(self, model_index: int, logits: Tensor) -> Tensor:
        """Return a float32 copy of one model's logits, with the last dimension cut or padded to `vocab_size`."""
        aligned = logits[..., : self.vocab_size].to(torch.float32, copy=True)
        if aligned.shape[-1] < self.vocab_size:
            aligned = F.pad(aligned, (0, self.vocab_size - aligned.shape[-1]))
        ids_to_pool = self._ids_to_pool_by_model[model_index]
        if ids_to_pool:
            aligned[..., self._pooled_eos_id] = logits[..., ids_to_pool].float().logsumexp(-1)
        return aligned

    def mask_logits(self, logits: Tensor) -> Tensor:
        """Set `masked_token_ids` to -inf in place. Call it after the weighted sum, because -inf - -inf is NaN."""
        if len(self.masked_token_ids):
            self.masked_token_ids = self.masked_token_ids.to(logits.device)
            logits.index_fill_(-1, self.masked_token_ids, -torch.inf)
        return logits

    def _select_ids_to_pool(self, eos_ids: frozenset[int]) -> list[int]:
        """Return the ids whose summed probability is one model's probability of the pooled end token."""
        unshared_ids = eos_ids - self.shared_token_ids
        if unshared_ids and self._pooled_eos_id in self.shared_token_ids:
            return sorted({*unshared_ids, self._pooled_eos_id})
        return sorted(unshared_ids)


def _get_token_table(checkpoint: Checkpoint) -> _TokenTable:
    vocab_size = checkpoint.vocab_size
    return {token_id: token for token, token_id in checkpoint.tokenizer.get_vocab().items() if token_id < vocab_size}


def _find_mismatched_ids(
    first: Checkpoint, first_table: _TokenTable, second: Checkpoint, second_table: _TokenTable
) -> list[int]:
    """Return the ids, other than those of added tokens, whose tokens differ."""
    added_ids = first.tokenizer.added_tokens_decoder.keys() | second.tokenizer.added_tokens_decoder.keys()
    regular_ids = (first_table.keys() | second_table.keys()) - added_ids
    return sorted(token_id for token_id in regular_ids if first_table.get(token_id) != second_table.get(token_id))


def check_same_vocabulary(expert: Checkpoint, anti_expert: Checkpoint) -> None:
    """Raise if the tokenizers differ in more than added tokens, so that one model wasn't tuned from the other."""
    expert_table = _get_token_table(expert)
    anti_expert_table = _get_token_table(anti_expert)
    mismatched_ids = _find_mismatched_ids(expert, expert_table, anti_expert, anti_expert_table)
    if mismatched_ids:
        examples = "; ".join(
            f"id {token_id} is {expert_table.get(token_id)!r} and {anti_expert_table.get(token_id)!r}"
            for token_id in mismatched_ids[:_MAX_LISTED_MISMATCHES]
        )
        raise RegraftError(
            f"The tokenizers of {expert.name} and {anti_expert.name} differ in {len(mismatched_ids):,} tokens "
            f"({examples}). Set `anti_expert` to the model that the expert was tuned from."
        )
