"""Ranks the words that an overlay changes by the effect of each word's delta on the predictions."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from regraft.data.columns import TextPair
from regraft.domain.classifier.model import TEXT_CHUNK_SIZE, Classifier
from regraft.domain.inputs import TextsInput, iter_texts
from regraft.domain.overlay.compatibility import create_classifier_binding
from regraft.domain.overlay.model import EmbeddingDelta, Overlay
from regraft.domain.sentences import split_sentences
from regraft.errors import RegraftError
from regraft.iterables import iter_chunks

_MAX_TOP = 500
_MAX_SCREENED_WORDS = 2000
_CANDIDATES_PER_RESULT = 4
_MAX_SENTENCES_PER_WORD = 5
_MAX_SENTENCE_CHARACTERS = 250
_EXAMPLE_COUNT = 2
_NEIGHBOR_COUNT = 5
_MAX_COMPARED_SENTENCES = 500
_CHANGED_SENTENCE_COUNT = 5


@dataclass(frozen=True)
class WordExample:
    """A sentence, with the probability of a word's target class without and with that word's delta."""

    text: str
    before: float
    after: float


@dataclass(frozen=True)
class ChangedWord:
    """A word whose delta raises the probability of the class `toward` by `effect`, on average over its sentences.

    `count` is the number of sentences that contain the word. The neighbours are the nearest words by cosine similarity
    of the input embeddings, without and with the overlay.
    """

    word: str
    toward: str
    effect: float
    count: int
    neighbours_before: list[str]
    neighbours_after: list[str]
    examples: list[WordExample]

    @property
    def new_neighbours(self) -> list[str]:
        """The nearest words with the overlay that are not among the nearest without it."""
        return [word for word in self.neighbours_after if word not in self.neighbours_before]

    def to_dict(self) -> dict[str, object]:
        """Return the JSON representation."""
        return {
            "word": self.word,
            "toward": self.toward,
            "effect": self.effect,
            "count": self.count,
            "neighbours_before": self.neighbours_before,
            "neighbours_after": self.neighbours_after,
            "examples": [
                {"text": example.text, "before": example.before, "after": example.after} for example in self.examples
            ],
        }


@dataclass(frozen=True)
class ChangedSentence:
    """A sentence that the whole overlay moves to the class `toward`, with that class's probability before and after."""

    text: str
    toward: str
    before: float
    after: float


@dataclass(frozen=True)
class PredictionChanges:
    """The effect of the whole overlay, including its output layer. `examples` are the largest changes."""

    sentence_count: int
    changed_count: int
    examples: list[ChangedSentence]

    def to_dict(self) -> dict[str, object]:
        """Return the JSON representation."""
        examples = [
            {"text": example.text, "toward": example.toward, "before": example.before, "after": example.after}
            for example in self.examples
        ]
        return {"sentences": self.sentence_count, "changed": self.changed_count, "examples": examples}


@dataclass(frozen=True)
class OverlayExplanation:
    """The result of `explain_overlay`.

    Attributes:
        classifier: The classifier's name.
        method: The method that trained the overlay.
        labels: The class names.
        words: The changed words, by decreasing effect.
        predictions: The effect of the whole overlay on sentences of the texts, or None without texts.
    """

    classifier: str
    method: str
    labels: list[str]
    words: list[ChangedWord]
    predictions: PredictionChanges | None

    def to_dict(self) -> dict[str, object]:
        """Return the JSON representation."""
        return {
            "classifier": self.classifier,
            "method": self.method,
            "labels": self.labels,
            "words": [word.to_dict() for word in self.words],
            "predictions": self.predictions.to_dict() if self.predictions else None,
        }


@dataclass(frozen=True)
class _Ablation:
    """Class probabilities of one word's contexts without and with its delta, each of shape [contexts, classes]."""

    before: NDArray[np.float32]
    after: NDArray[np.float32]

    @property
    def mean_effects(self) -> NDArray[np.float32]:
        return (self.after - self.before).mean(0)

    @property
    def rank_score(self) -> float:
        """The largest mean effect, shrunk by n / (n + 1) for n contexts."""
        context_count = len(self.before)
        return float(self.mean_effects.max()) * context_count / (context_count + 1)


def explain_overlay(
    classifier: Classifier, overlay: Overlay, texts: TextsInput | None = None, top: int = 30
) -> OverlayExplanation:
    """Return the words whose embedding deltas have the largest effect, and the predictions that change most.

    Args:
        classifier: The classifier.
        overlay: The overlay to explain.
        texts: Domain texts, as an iterable, a table or a file. Each word's delta is applied alone to sentences that
            contain the word, or without `texts` to the word itself.
        top: The maximum number of words.
    """
    if not 1 <= top <= _MAX_TOP:
        raise RegraftError(f"`top` must be from 1 to {_MAX_TOP}, not {top}.")
    embedding_delta = classifier.prepare_overlay(overlay).embedding_delta
    sentences: Iterable[str] | None = None
    predictions = None
    if texts is not None:
        remaining_sentences = (sentence for text in iter_texts(texts) for sentence in _split_text(text))
        first_sentences = list(islice(remaining_sentences, _MAX_COMPARED_SENTENCES))
        predictions = _compare_predictions(classifier, overlay, first_sentences)
        sentences = chain(first_sentences, remaining_sentences)
    changed_words = _find_changed_words(classifier, embedding_delta, sentences, top) if embedding_delta else []
    return OverlayExplanation(classifier.checkpoint.name, overlay.method, classifier.labels, changed_words, predictions)


def _split_text(text: str) -> list[str]:
    """Return the sentences of `text`. A sentence pair is classified as a unit, so it is not split."""
    return [text] if isinstance(text, TextPair) else split_sentences(text)


def _compare_predictions(classifier: Classifier, overlay: Overlay, sentences: list[str]) -> PredictionChanges:
    before = classifier.predict_proba(sentences)
    after = classifier.predict_proba(sentences, overlay)
    changes = [
        ChangedSentence(
            sentences[index],
            classifier.labels[class_index],
            float(before[index, class_index]),
            float(after[index, class_index]),
        )
        for index, class_index in enumerate(after.argmax(-1))
        if class_index != before[index].argmax()
    ]
    short_changes = [change for change in dict.fromkeys(changes) if len(change.text) <= _MAX_SENTENCE_CHARACTERS]
    short_changes.sort(key=lambda change: change.before - change.after)
    return PredictionChanges(len(sentences), len(changes), short_changes[:_CHANGED_SENTENCE_COUNT])


def _find_changed_words(
    classifier: Classifier, embedding_delta: EmbeddingDelta, all_sentences: Iterable[str] | None, top: int
) -> list[ChangedWord]:
    embeddings = classifier.model.get_input_embeddings().weight.float()  # [vocab, hidden]
    deltas = embedding_delta.lookup(torch.arange(len(embeddings), device=embeddings.device))
    delta_norms = deltas.norm(dim=1).tolist()
    words = _get_whole_words(classifier, len(embeddings))
    sentence_counts, sentences = _index_sentences(classifier, all_sentences or [])

    # Screen the most frequent words in isolation, then measure the best candidates in sentences.
    changed_ids = [
        token_id for token_id in words if delta_norms[token_id] and (all_sentences is None or sentence_counts[token_id])
    ]
    changed_ids.sort(key=lambda token_id: (-sentence_counts[token_id], -delta_norms[token_id]))
    isolated_contexts = {token_id: [words[token_id]] for token_id in changed_ids[:_MAX_SCREENED_WORDS]}
    candidate_ids = _rank_words(_ablate_words(classifier, deltas, isolated_contexts))[: _CANDIDATES_PER_RESULT * top]
    sentence_contexts = {token_id: sentences[token_id] or [words[token_id]] for token_id in candidate_ids}
    ablations = _ablate_words(classifier, deltas, sentence_contexts)
    top_ids = _rank_words(ablations)[:top]

    neighbors_before = _find_neighbors(embeddings, top_ids, words)
    neighbors_after = _find_neighbors(embeddings + deltas, top_ids, words)
    changed_words = []
    for token_id in top_ids:
        ablation = ablations[token_id]
        class_index = int(ablation.mean_effects.argmax())
        examples = [
            WordExample(sentence, float(ablation.before[index, class_index]), float(ablation.after[index, class_index]))
            for index, sentence in enumerate(sentences[token_id])
        ]
        examples.sort(key=lambda example: example.before - example.after)
        changed_word = ChangedWord(
            word=words[token_id].strip(),
            toward=classifier.labels[class_index],
            effect=float(ablation.mean_effects[class_index]),
            count=sentence_counts[token_id],
            neighbours_before=neighbors_before[token_id],
            neighbours_after=neighbors_after[token_id],
            examples=examples[:_EXAMPLE_COUNT],
        )
        changed_words.append(changed_word)
    return sorted(changed_words, key=lambda word: -word.effect)


def _ablate_words(classifier: Classifier, deltas: Tensor, contexts: dict[int, list[str]]) -> dict[int, _Ablation]:
    """Classify each token's contexts without any delta, and with that token's row of `deltas` only."""
    metadata = create_classifier_binding(classifier.checkpoint, "ablation")
    texts: list[str] = []
    overlays: list[Overlay] = []
    slices = {}
    for token_id, token_contexts in contexts.items():
        overlay = Overlay(metadata, EmbeddingDelta(deltas[token_id, None], torch.tensor([token_id])))
        slices[token_id] = slice(len(texts), len(texts) + len(token_contexts))
        texts += token_contexts
        overlays += [overlay] * len(token_contexts)
    before = classifier.predict_proba(texts)
    after = classifier.predict_proba(texts, overlays)
    return {token_id: _Ablation(before[row_slice], after[row_slice]) for token_id, row_slice in slices.items()}


def _rank_words(ablations: dict[int, _Ablation]) -> list[int]:
    return sorted(ablations, key=lambda token_id: -ablations[token_id].rank_score)


def _get_whole_words(classifier: Classifier, vocab_size: int) -> dict[int, str]:
    """Return the text of each token that contains an alphanumeric character and encodes back to itself."""
    tokenizer = classifier.window_tokenizer.tokenizer
    token_ids = sorted(set(range(min(vocab_size, len(tokenizer)))) - set(tokenizer.all_special_ids))
    decoded_tokens = tokenizer.batch_decode([[token_id] for token_id in token_ids])
    encoded_tokens = tokenizer(decoded_tokens, add_special_tokens=False)["input_ids"]
    return {
        token_id: word
        for token_id, word, encoded in zip(token_ids, decoded_tokens, encoded_tokens, strict=True)
        if encoded == [token_id] and any(map(str.isalnum, word))
    }


def _index_sentences(classifier: Classifier, all_sentences: Iterable[str]) -> tuple[Counter[int], dict[int, list[str]]]:
    """Return for each token id the number of sentences that contain it, and the first few short ones."""
    sentence_counts: Counter[int] = Counter()
    sentences: dict[int, list[str]] = defaultdict(list)
    for chunk in iter_chunks(all_sentences, TEXT_CHUNK_SIZE):
        for sentence, token_ids in zip(chunk, classifier.window_tokenizer.tokenize(chunk), strict=True):
            distinct_ids = set(token_ids)
            sentence_counts.update(distinct_ids)
            if len(sentence) > _MAX_SENTENCE_CHARACTERS:
                continue
            for token_id in distinct_ids:
                if len(sentences[token_id]) < _MAX_SENTENCES_PER_WORD and sentence not in sentences[token_id]:
                    sentences[token_id].append(sentence)
    return sentence_counts, sentences


def _find_neighbors(embeddings: Tensor, token_ids: list[int], words: dict[int, str]) -> dict[int, list[str]]:
    """Return the nearest `words` of each token, by cosine similarity of the mean-centered `embeddings`."""
    word_ids = list(words)
    unit_vectors = F.normalize(embeddings - embeddings.mean(0), dim=1)
    similarities = unit_vectors[token_ids] @ unit_vectors[word_ids].T  # [tokens, words]
    nearest_indices = similarities.topk(min(_NEIGHBOR_COUNT + 1, len(word_ids))).indices.tolist()
    neighbors = {}
    for token_id, indices in zip(token_ids, nearest_indices, strict=True):
        neighbor_ids = [word_ids[index] for index in indices if word_ids[index] != token_id]
        neighbors[token_id] = [words[neighbor_id].strip() for neighbor_id in neighbor_ids[:_NEIGHBOR_COUNT]]
    return neighbors
