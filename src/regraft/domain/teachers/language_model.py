"""A causal language model or a trained expert as a teacher. It runs on the inference engine."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial

import numpy as np
from scipy.special import logsumexp

from regraft.devices.capabilities import get_free_memory, require_memory
from regraft.domain.teachers.base import (
    MAX_TEACHER_TOKENS,
    Precision,
    Teacher,
    TeacherOutputs,
    format_instruction,
    get_display_name,
    truncate_texts,
)
from regraft.domain.teachers.feature_cache import FeatureCache, FloatArray
from regraft.engine.engine import Engine
from regraft.engine.request import ScoringRequest, WeightedInput
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint
from regraft.models.loader import load_inference_model
from regraft.runners.selector import create_model_runner
from regraft.storage.hashing import hash_values
from regraft.storage.metadata import METADATA_FILE
from regraft.tokenization.alignment import VocabularyAlignment
from regraft.tokenization.chat_template import (
    PlainFormat,
    RenderOptions,
    encode_continuation,
    encode_text,
    select_prompt_format,
)

_MAX_BATCH = 64
_PROBE_TEXT_COUNT = 16
_REQUESTS_PER_CHUNK = 256
_RESERVED_TOKENS = 8  # truncation can change the tokenization at the cut
# The class must be the first thing in the answer, and a fixed date keeps the cache keys valid.
_RENDER_OPTIONS = RenderOptions(template_kwargs={"enable_thinking": False}, date=datetime(2026, 1, 1))


class LanguageModelTeacher(Teacher):
    """Scores a class by the log-probability of its description as the model's answer."""

    def __init__(self, checkpoint: Checkpoint, precision: Precision) -> None:
        self.name = get_display_name(checkpoint)
        self._checkpoint = checkpoint
        self._precision = precision
        metadata = checkpoint.read_json(METADATA_FILE)
        self._is_expert = metadata.get("format") == "regraft-expert"
        self._template = str(metadata.get("template") or "auto")
        self._prompt_format = select_prompt_format(self._template, checkpoint.tokenizer, checkpoint.tokenizer)

        weight_bytes = checkpoint.estimate_weight_bytes(precision.dtype)
        require_memory(weight_bytes, [precision.device], f"the teacher {self.name}", "Use a smaller `teacher`.")
        self._runner = create_model_runner(load_inference_model(checkpoint, precision.dtype, [precision.device]))
        self._vocabulary = VocabularyAlignment([checkpoint])

    def compute_outputs(
        self, texts: Sequence[str], class_descriptions: Sequence[str], cache: FeatureCache
    ) -> TeacherOutputs:
        """Return the log-probability of each description as the answer to a classification instruction.

        An expert may have been trained to answer a text with its class. It gets the text without the instruction if
        that gives the descriptions more probability.
        """
        cache_bytes = get_free_memory(self._precision.device) // 4
        engine = Engine([self._runner], cache_bytes, _MAX_BATCH, self._checkpoint.context_length)

        def get_scores(selected_texts: Sequence[str], use_instruction: bool) -> FloatArray:
            format_prompt = (
                partial(format_instruction, class_descriptions=class_descriptions) if use_instruction else str
            )
            model_key = hash_values(
                "language-model",
                self._checkpoint.fingerprint,
                self._precision.cache_key,
                self._template,
                use_instruction,
                list(class_descriptions),
            )
            compute_rows = partial(self._compute_scores, engine, format_prompt, class_descriptions)
            chunk_size = max(1, _REQUESTS_PER_CHUNK // len(class_descriptions))
            rows = cache.get_rows(model_key, selected_texts, compute_rows, f"Scoring with {self.name}", chunk_size)
            return rows.astype(float)

        def get_mean_answer_logprob(use_instruction: bool) -> float:
            return float(logsumexp(get_scores(texts[:_PROBE_TEXT_COUNT], use_instruction), axis=1).mean())

        use_instruction = max((True, False), key=get_mean_answer_logprob) if self._is_expert else True
        return TeacherOutputs(scores=get_scores(texts, use_instruction))

    def _compute_scores(
        self, engine: Engine, format_prompt: Callable[[str], str], class_descriptions: Sequence[str], texts: list[str]
    ) -> FloatArray:
        tokenizer = self._checkpoint.tokenizer
        empty_prompt = self._render_prompt(format_prompt("."))
        answers = [self._prompt_format.format_answer(description) for description in class_descriptions]
        answer_id_lists = [encode_continuation(empty_prompt, answer, tokenizer) for answer in answers]
        if not all(answer_id_lists):
            raise RegraftError(f"The teacher {self.name} has no tokens for a class name. Set `label_descriptions`.")
        overhead_tokens = len(self._encode_prompt(empty_prompt)) + max(map(len, answer_id_lists)) + _RESERVED_TOKENS
        context_length = self._checkpoint.context_length or overhead_tokens + MAX_TEACHER_TOKENS
        if context_length - overhead_tokens < 2:
            raise RegraftError(
                f"The prompt with the class descriptions has {overhead_tokens} tokens, and the context of the teacher "
                f"{self.name} has {context_length}. Shorten `label_descriptions`, or use another `teacher`."
            )
        truncated_texts, _ = truncate_texts(texts, tokenizer, min(MAX_TEACHER_TOKENS, context_length - overhead_tokens))
        prompt_id_lists = [self._encode_prompt(self._render_prompt(format_prompt(text))) for text in truncated_texts]
        # The requests of one text are adjacent, so that the prefix cache computes its prompt once.
        requests = [
            ScoringRequest([WeightedInput(self._runner, 0, prompt_ids, 1.0)], self._vocabulary, answer_ids)
            for prompt_ids in prompt_id_lists
            for answer_ids in answer_id_lists
        ]
        logprobs = [request.get_score().logprob for request in engine.run_requests(requests)]
        return np.reshape(logprobs, (len(texts), len(class_descriptions)))

    def _render_prompt(self, content: str) -> str:
        return self._prompt_format.render_prompt([{"role": "user", "content": content}], _RENDER_OPTIONS)

    def _encode_prompt(self, prompt: str) -> list[int]:
        is_plain = isinstance(self._prompt_format, PlainFormat)  # a chat template writes its own BOS token
        return encode_text(prompt, self._checkpoint.tokenizer, add_special_tokens=is_plain)
