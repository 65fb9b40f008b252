"""The fallback teacher, which needs no second model but only works on texts of several sentences."""

from collections.abc import Sequence

import numpy as np

from regraft.data.columns import TextPair
from regraft.domain.classifier.model import Classifier
from regraft.domain.sentences import split_sentences
from regraft.domain.teachers.base import Teacher, TeacherOutputs
from regraft.domain.teachers.feature_cache import FeatureCache
from regraft.domain.teachers.ridge import RidgeRegression, compute_column_scales

_MAX_SENTENCES_PER_TEXT = 24
_RIDGE_PENALTY = 0.6
_PRIOR_SENTENCE_COUNT = 3  # shrinks the mean of a text with few sentences toward the mean of all texts


class SentenceConsistencyTeacher(Teacher):
    """Regresses the mean logits of the other sentences in a text on a sentence's head features.

    The sentences of a text share its class but not the classifier's errors, so the regression drops the features
    that change the classifier's logits without predicting those of neighboring sentences.
    """

    name = "sentence-consistency"

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier

    @staticmethod
    def supports_texts(texts: Sequence[str]) -> bool:
        """Return whether most of `texts` have several sentences. Sentence pairs don't count."""
        supported_count = sum(not isinstance(text, TextPair) and len(split_sentences(text)) > 1 for text in texts)
        return 2 * supported_count > len(texts)

    def compute_outputs(
        self, texts: Sequence[str], class_descriptions: Sequence[str], cache: FeatureCache
    ) -> TeacherOutputs:
        """Return the shrunken mean of the regression's predictions over each text's sentences, as scores."""
        sentence_lists = [_sample_sentences(text) for text in texts]
        sentences = [sentence for sentence_list in sentence_lists for sentence in sentence_list]
        rows = cache.get_rows(
            self._classifier.fingerprint, sentences, self._classifier.compute_features, "Classifying sentences"
        ).astype(np.float32)
        rows -= rows.mean(0)
        logits, features = np.hsplit(rows, [len(class_descriptions)])
        features /= compute_column_scales(features)

        sentence_counts = np.array([len(sentence_list) for sentence_list in sentence_lists])
        start_indices = sentence_counts.cumsum() - sentence_counts
        neighbor_counts = (sentence_counts - 1).repeat(sentence_counts).astype(np.float32)
        neighbor_logit_sums = np.add.reduceat(logits, start_indices).repeat(sentence_counts, axis=0) - logits
        neighbor_logits = neighbor_logit_sums / neighbor_counts.clip(min=1)[:, None]
        # A target from few neighbors is noisy, and a long text must not outweigh the others.
        reliabilities = neighbor_counts / (neighbor_counts + _PRIOR_SENTENCE_COUNT)
        row_weights = reliabilities / (neighbor_counts + 1 + _PRIOR_SENTENCE_COUNT)
        coefficients = RidgeRegression(features, _RIDGE_PENALTY, row_weights).fit_coefficients(neighbor_logits)
        score_sums = np.add.reduceat(features @ coefficients, start_indices)
        return TeacherOutputs(scores=score_sums / (sentence_counts + _PRIOR_SENTENCE_COUNT)[:, None])


def _sample_sentences(text: str) -> list[str]:
    sentences = split_sentences(text)
    stride = -(-len(sentences) // _MAX_SENTENCES_PER_TEXT)
    return sentences[::stride]
