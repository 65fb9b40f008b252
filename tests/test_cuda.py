"""Inference in bfloat16, training and self-training on a GPU, each compared with the CPU."""

import inspect

import numpy as np
import pytest
import torch
from fixtures.tiny_encoders import TRAINING_OPTIONS, make_parent, make_rows
from fixtures.tiny_models import PROMPTS, ReferenceDecoder, load_proxy_model, make_model

from regraft import Classifier, adapt, train_classifier, train_expert
from regraft.attention import varlen

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

CUDA_OPTIONS = {"device": "cuda", "dtype": "auto"}
ROWS = make_rows(330)
TEXTS = [row["text"] for row in ROWS]


@pytest.mark.parametrize("backend", ["triton", "varlen", "sdpa", "hf_cache"])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma3_text"])
def test_half_precision_logprobs_are_close_to_reference(architecture, backend, tmp_path):
    if backend == "varlen" and "enable_gqa" not in inspect.signature(varlen.varlen_attn).parameters:
        pytest.skip("this version of torch has no grouped heads in varlen_attn")
    path = make_model(tmp_path, architecture)
    model = load_proxy_model(path, device="cuda", dtype="float16", backend=backend)
    completions = model.generate(PROMPTS, max_new_tokens=20, min_new_tokens=20, logprobs=0)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        expected = ReferenceDecoder(path).compute_logprobs(prompt, completion.token_ids)
        assert completion.logprobs == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("uses_base", [False, True])
def test_expert_training_lowers_loss(uses_base, model_paths, tmp_path):
    base, _, parent = model_paths
    rows = [{"question": f"What is {number}?", "answer": f"It is {number}.\n#### {number}"} for number in range(60)]
    options = CUDA_OPTIONS | {"epochs": 4, "learning_rate": 0.003, "validation": 10}
    result = train_expert(rows, parent, tmp_path / "expert", base=base if uses_base else None, **options)
    assert result.loss_after < result.loss_before
    assert load_proxy_model(base, tmp_path / "expert", **CUDA_OPTIONS).chat("What is 7?", max_new_tokens=4).token_ids


@pytest.fixture(scope="module")
def classifier_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    options = TRAINING_OPTIONS | CUDA_OPTIONS | {"epochs": 1, "learning_rate": 0.003}
    train_classifier(ROWS, make_parent(directory / "parent"), directory / "classifier", **options)
    return directory / "classifier"


@pytest.mark.parametrize(
    "options",
    [{"method": "mlm-overlay", "learning_rate": 0.02}, {"teacher": "none", "class_prior": (0.86, 0.07, 0.07)}],
    ids=["mlm-overlay", "self-train"],
)
def test_overlay_trained_on_gpu_gives_same_probabilities_on_cpu(options, classifier_path):
    classifier = Classifier.from_pretrained(classifier_path, device="cuda")
    overlay = adapt(classifier, TEXTS, **CUDA_OPTIONS, **options)
    assert overlay.embedding_delta.values.abs().max() > 0
    expected = Classifier.from_pretrained(classifier_path, dtype="float32", device="cpu").predict_proba(TEXTS, overlay)
    assert np.abs(classifier.predict_proba(TEXTS, overlay) - expected).mean() < 0.02
