import pandas as pd
import pytest
import torch
from fixtures.domain_task import TRAIN_ROWS, TRAIN_TEXTS, make_constant_overlay
from fixtures.tiny_encoders import VOCABULARY
from rich.console import Console

from regraft import Overlay, explain_overlay
from regraft.domain.overlay.compatibility import create_classifier_binding
from regraft.domain.overlay.model import EmbeddingDelta
from regraft.report.words import describe_explanation, render_words_page


@pytest.fixture(scope="module")
def overlay(trained_bert):
    """An overlay that replaces the embedding of "bad" with that of "good", and changes "w0" negligibly."""
    classifier = trained_bert.classifier
    embeddings = classifier.model.get_input_embeddings().weight
    bad_id, good_id, filler_id = map(VOCABULARY.index, ["bad", "good", "w0"])
    values = torch.stack([embeddings[good_id] - embeddings[bad_id], 1e-4 * embeddings[good_id]])
    embedding_delta = EmbeddingDelta(values, torch.tensor([bad_id, filler_id]))
    return Overlay(create_classifier_binding(classifier.checkpoint, "test"), embedding_delta)


def render_terminal_text(explanation):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(describe_explanation(explanation))
    return capture.get()


def test_words_are_ranked_by_effect(trained_bert, overlay):
    word, filler_word = explain_overlay(trained_bert.classifier, overlay, pd.DataFrame(TRAIN_ROWS)).words
    assert (word.word, word.toward, word.count) == ("bad", "positive", 80)
    assert word.effect > 0.5 > 1e-3 > filler_word.effect
    assert word.neighbours_after[0] == "good"
    assert all(example.text in TRAIN_TEXTS and example.after > example.before for example in word.examples)


def test_reports_show_only_new_nearest_words(trained_bert, overlay):
    explanation = explain_overlay(trained_bert.classifier, overlay)
    word = explanation.words[0]
    assert ", ".join(word.new_neighbours) in render_terminal_text(explanation)
    assert "new nearest words" in render_words_page(explanation)
    word.neighbours_before[:] = word.neighbours_after
    assert "nearest" not in render_terminal_text(explanation) + render_words_page(explanation)


def test_overlay_without_an_effect_lists_no_word(trained_bert, overlay):
    explanation = explain_overlay(trained_bert.classifier, overlay, ["w0 good good"])
    assert "No single word" in render_terminal_text(explanation)


def test_output_layer_deltas_appear_as_changed_predictions(trained_bert):
    overlay = make_constant_overlay(trained_bert.classifier)
    explanation = explain_overlay(trained_bert.classifier, overlay, TRAIN_TEXTS[:30])
    predictions = explanation.to_dict()["predictions"]
    assert (predictions["sentences"], predictions["changed"], explanation.words) == (30, 20, [])
    assert [example["toward"] for example in predictions["examples"]] == ["positive"] * 5
    assert "reclassifies 20 of 30" in render_terminal_text(explanation)
    assert predictions["examples"][0]["text"] in render_words_page(explanation)
