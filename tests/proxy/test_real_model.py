"""SmolLM2-135M and its instruct model. The first run downloads about 540 MB."""

import pytest
from fixtures.tiny_models import ReferenceDecoder

from regraft import ProxyModel

BASE = "HuggingFaceTB/SmolLM2-135M"
EXPERT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name a colour."]


@pytest.fixture(scope="module")
def smollm_model():
    return ProxyModel.from_pretrained(BASE, EXPERT, alpha=0.7, dtype="float32", device="cpu")


def test_chat_matches_reference_decoder(smollm_model):
    assert smollm_model.lineup.pairs[0].anti_expert.name == BASE
    reference_decoder = ReferenceDecoder(BASE, EXPERT, weights=(0.3, 0.7))
    base_tokenizer, expert_tokenizer = reference_decoder.tokenizers
    for question, actual in zip(QUESTIONS, smollm_model.chat(QUESTIONS, max_new_tokens=10), strict=True):
        messages = [{"role": "user", "content": question}]
        expert_ids = expert_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        base_ids = base_tokenizer.encode(f"User: {question}\nAssistant:")
        assert actual.token_ids == reference_decoder.generate([base_ids, expert_ids], 10)


def test_instruct_expert_answers_question(smollm_model):
    assert "Paris" in smollm_model.chat(QUESTIONS[0], max_new_tokens=20, alpha=1).text
