"""Each local teacher gives what stock transformers gives."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures.tiny_encoders import compute_reference_logits, make_classifier, make_pair_classifier, make_parent
from fixtures.tiny_models import make_model
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from regraft import RegraftError
from regraft.domain.teachers import language_model
from regraft.domain.teachers.base import Precision, format_instruction
from regraft.domain.teachers.feature_cache import FeatureCache
from regraft.domain.teachers.loading import load_teacher
from regraft.storage.result_cache import open_result_cache

PRECISION = Precision(torch.device("cpu"), torch.float32)
TEXTS = ["w1 good w2", "bad"]
DESCRIPTIONS = ["bad", "good", "plain w3"]


@pytest.fixture
def cache():
    with open_result_cache(None) as result_cache:
        yield FeatureCache(result_cache)


def test_encoder_gives_mean_pooled_embeddings_and_keeps_the_end_of_long_texts(cache, tmp_path):
    directory = make_parent(tmp_path / "encoder")
    teacher = load_teacher(directory, PRECISION)
    long_texts = ["w1 " * 200 + "good", "w1 " * 200 + "bad"]
    outputs = teacher.compute_outputs([*TEXTS, *long_texts], DESCRIPTIONS, cache)
    inputs = AutoTokenizer.from_pretrained(directory)(TEXTS[0], return_tensors="pt")
    expected = AutoModel.from_pretrained(directory)(**inputs).last_hidden_state[0].mean(0).detach()
    np.testing.assert_allclose(outputs.features[0], expected / expected.norm(), atol=1e-3)
    assert not np.allclose(outputs.features[2], outputs.features[3])
    assert outputs.scores.shape == (4, 3)
    assert teacher.name == "encoder"


def test_nli_model_gives_entailment_log_odds(cache, tmp_path):
    id2label = {0: "contradiction", 1: "neutral", 2: "ENTAILMENT"}
    directory = make_pair_classifier(tmp_path / "nli", make_parent(tmp_path / "parent"), id2label=id2label)
    scores = load_teacher(directory, PRECISION).compute_outputs([*TEXTS, "w1 " * 200], DESCRIPTIONS, cache).scores
    pairs = [(text, f"This example is {description}.") for text in TEXTS for description in DESCRIPTIONS]
    logits = compute_reference_logits(directory, pairs)
    np.testing.assert_allclose(scores[:2].ravel(), logits[:, 2] - logits[:, 0], atol=1e-3)


def test_classifier_without_entailment_class_is_rejected(tmp_path):
    with pytest.raises(RegraftError, match="not an NLI model"):
        load_teacher(make_classifier(tmp_path / "classifier", make_parent(tmp_path / "parent")), PRECISION)


@torch.no_grad()
def compute_reference_logprob(directory, prompt, answer):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    prompt_length = len(tokenizer.encode(prompt))
    token_ids = torch.tensor(tokenizer.encode(prompt + answer))
    logprobs = AutoModelForCausalLM.from_pretrained(directory)(token_ids[None]).logits[0, :-1].log_softmax(-1)
    return float(logprobs.gather(1, token_ids[1:, None])[prompt_length - 1 :].sum())


def test_language_model_gives_answer_logprobs(cache, tmp_path):
    directory = make_model(tmp_path / "model", max_position_embeddings=256)
    scores = load_teacher(directory, PRECISION).compute_outputs([TEXTS[0], "a " * 999], DESCRIPTIONS, cache).scores
    prompt = f"User: {format_instruction(TEXTS[0], DESCRIPTIONS)}\nAssistant:"
    expected = [compute_reference_logprob(directory, prompt, f" {description}") for description in DESCRIPTIONS]
    np.testing.assert_allclose(scores[0], expected, rtol=2e-3)


@pytest.mark.parametrize("preferred_prompt", ["Text", "Classify"])
def test_expert_uses_its_template_and_the_more_probable_prompt(preferred_prompt, cache, tmp_path, monkeypatch):
    directory = make_model(tmp_path / "expert")
    metadata = {"format": "regraft-expert", "version": 1, "template": "Review: {prompt}\nLabel:"}
    Path(directory, "regraft.json").write_text(json.dumps(metadata))

    def score_by_prompt(teacher, engine, format_prompt, class_descriptions, texts):
        prompts = [teacher._render_prompt(format_prompt(text)) for text in texts]
        return np.array(
            [[-1.0 if prompt.startswith(f"Review: {preferred_prompt}") else -9.0] * 3 for prompt in prompts]
        )

    monkeypatch.setattr(language_model.LanguageModelTeacher, "_compute_scores", score_by_prompt)
    assert (load_teacher(directory, PRECISION).compute_outputs(["Text"], DESCRIPTIONS, cache).scores == -1).all()
