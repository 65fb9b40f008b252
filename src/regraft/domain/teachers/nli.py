"""A natural language inference (NLI) model as a zero-shot teacher."""

from collections.abc import Sequence
from functools import partial

import torch
from transformers import AutoModelForSequenceClassification

from regraft.devices.capabilities import require_memory
from regraft.domain.teachers.base import (
    MAX_TEACHER_TOKENS,
    Precision,
    Teacher,
    TeacherOutputs,
    get_display_name,
    truncate_texts,
)
from regraft.domain.teachers.feature_cache import FeatureCache, FloatArray
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint
from regraft.models.loader import load_inference_model
from regraft.storage.hashing import hash_values
from regraft.training.batching import make_sorted_batches

_HYPOTHESIS_TEMPLATE = "This example is {}."  # the default of the transformers zero-shot pipeline
_RESERVED_TOKENS = 8  # for special tokens, and for RoBERTa's position offset
_PAIRS_PER_CHUNK = 256


class NLITeacher(Teacher):
    """Scores a class by the log-odds that the text entails its description. It runs once for each text and class."""

    def __init__(self, checkpoint: Checkpoint, precision: Precision) -> None:
        self.name = get_display_name(checkpoint)
        self._checkpoint = checkpoint
        self._precision = precision
        label_indices = {str(label).lower(): int(index) for index, label in checkpoint.config.id2label.items()}
        entailment_indices = [index for label, index in label_indices.items() if label.startswith("entail")]
        if len(entailment_indices) != 1 or len(label_indices) < 2:
            raise RegraftError(
                f"The teacher {checkpoint.name} is a classifier, but not an NLI model: none of its classes is named "
                '"entailment". Set `teacher` to a sentence encoder, an NLI model, a language model or a URL.'
            )
        self._entailment_index = entailment_indices[0]
        contradiction_indices = [index for label, index in label_indices.items() if label.startswith("contradict")]
        self._opposite_indices = contradiction_indices or sorted(set(label_indices.values()) - set(entailment_indices))

        model_class = AutoModelForSequenceClassification
        weight_bytes = checkpoint.estimate_weight_bytes(precision.dtype, model_class)
        require_memory(weight_bytes, [precision.device], f"the teacher {self.name}", "Use a smaller `teacher`.")
        self._model = load_inference_model(checkpoint, precision.dtype, [precision.device], model_class, precision.int8)

    def compute_outputs(
        self, texts: Sequence[str], class_descriptions: Sequence[str], cache: FeatureCache
    ) -> TeacherOutputs:
        """Return the log-odds of entailment against contradiction for "This example is {description}."."""
        hypotheses = [_HYPOTHESIS_TEMPLATE.format(description) for description in class_descriptions]
        model_key = hash_values("nli", self._checkpoint.fingerprint, self._precision.cache_key, hypotheses)
        chunk_size = max(1, _PAIRS_PER_CHUNK // len(hypotheses))
        compute_rows = partial(self._compute_scores, hypotheses=hypotheses)
        scores = cache.get_rows(model_key, texts, compute_rows, f"Scoring with {self.name}", chunk_size)
        return TeacherOutputs(scores=scores.astype(float))

    @torch.inference_mode()
    def _compute_scores(self, texts: list[str], hypotheses: list[str]) -> FloatArray:
        tokenizer = self._checkpoint.tokenizer
        max_tokens = min(MAX_TEACHER_TOKENS, self._checkpoint.context_length or MAX_TEACHER_TOKENS)
        hypotheses, hypothesis_lengths = truncate_texts(hypotheses, tokenizer, max_tokens // 4)
        max_premise_tokens = max_tokens - max(hypothesis_lengths) - _RESERVED_TOKENS
        # BART pools at the end-of-sequence token, and rejects a batch whose rows have different numbers of them.
        if tokenizer.eos_token:
            texts = [text.replace(tokenizer.eos_token, " ") for text in texts]
        premises, _ = truncate_texts(texts, tokenizer, max_premise_tokens)
        encoded_pairs = tokenizer(
            [premise for premise in premises for _ in hypotheses],
            hypotheses * len(premises),
            truncation=True,
            max_length=max_tokens - 2,
        )
        lengths = [len(token_ids) for token_ids in encoded_pairs["input_ids"]]
        scores = torch.zeros(len(lengths))
        for batch in make_sorted_batches(range(len(lengths)), lengths, self._precision.batch_tokens):
            columns = {name: [values[index] for index in batch] for name, values in encoded_pairs.items()}
            inputs = tokenizer.pad(columns, return_tensors="pt").to(self._precision.device)
            logits = self._model(**inputs).logits.float().cpu()  # [pairs, NLI labels]
            scores[batch] = logits[:, self._entailment_index] - logits[:, self._opposite_indices].logsumexp(1)
        return scores.view(len(texts), len(hypotheses)).numpy()
