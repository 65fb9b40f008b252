"""What a checkpoint reports before loading, and which architectures and files load."""

import shutil
from pathlib import Path

import pytest
import torch
from fixtures.checkpoints import CPU, TOKEN_IDS, WRAPPER_TYPES, assert_same_logits, save_wrapper, update_json
from fixtures.tiny_models import make_model, make_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification

from regraft import ProxyModel, RegraftError
from regraft.models.checkpoint import Checkpoint
from regraft.models.loader import load_inference_model


@pytest.fixture
def model_directory(model_paths, tmp_path):
    return Path(shutil.copytree(model_paths[0], tmp_path / "model"))


@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
def test_multimodal_wrapper_scores_text_like_transformers(model_type, tmp_path):
    wrapper = save_wrapper(tmp_path, model_type)
    score = ProxyModel.from_pretrained(tmp_path, dtype="float32", device="cpu").score("the quick", " brown fox")
    token_ids = torch.tensor(Checkpoint(tmp_path).tokenizer.encode("the quick brown fox"))
    with torch.no_grad():
        logprobs = wrapper(input_ids=token_ids[None]).logits[0, :-1].log_softmax(-1)
    expected = logprobs.gather(1, token_ids[1:, None])[-len(score.token_ids) :, 0]
    assert score.token_logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_extracted_language_model_drops_the_vision_encoder_and_survives_saving(tmp_path):
    wrapper = save_wrapper(tmp_path / "wrapper", "mistral3")
    model = Checkpoint(tmp_path / "wrapper").load(torch.float32, CPU)
    assert type(model).__name__ == "MistralForCausalLM"
    model.save_pretrained(tmp_path / "text")
    assert_same_logits(Checkpoint(tmp_path / "text").load(torch.float32, CPU), wrapper)


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("bart", {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}),
        ("t5", {"num_layers": 1, "d_ff": 32, "d_kv": 4, "decoder_start_token_id": 0}),
    ],
)
def test_encoder_decoder_loads_as_a_classifier_and_not_as_a_language_model(model_type, sizes, tmp_path):
    config = AutoConfig.for_model(model_type, vocab_size=300, d_model=32, eos_token_id=int(TOKEN_IDS[0, -1]), **sizes)
    expected = AutoModelForSequenceClassification.from_config(config)
    expected.save_pretrained(tmp_path)
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.count_parameters(AutoModelForSequenceClassification) == expected.num_parameters()
    actual = load_inference_model(checkpoint, torch.float32, [CPU], AutoModelForSequenceClassification)
    assert_same_logits(actual, expected)
    with pytest.raises(RegraftError, match=f"{model_type} model, which AutoModelForCausalLM can't load"):
        checkpoint.count_parameters()


@pytest.mark.parametrize(
    ("turn_suffix", "template_suffix", "expected_token"),
    [
        ("<end_of_turn>\n", "", "<end_of_turn>"),
        (" <end_of_turn>\n", "{{ eos_token }}", "<end_of_turn>"),
        ("\n\nUser:", "", "<|endoftext|>"),
        ("", "{{ raise_exception('unsupported') }}", "<|endoftext|>"),
    ],
)
def test_end_of_turn_token_comes_from_a_rendered_turn(turn_suffix, template_suffix, expected_token, model_directory):
    tokenizer = make_tokenizer(added=["<end_of_turn>"])
    loop = "{% for message in messages %}{{ message.content }}" + turn_suffix + "{% endfor %}"
    tokenizer.chat_template = loop + template_suffix
    tokenizer.save_pretrained(model_directory)
    checkpoint = Checkpoint(model_directory)
    expected_id = tokenizer.convert_tokens_to_ids(expected_token)
    assert checkpoint.end_of_turn_token_id == expected_id
    assert checkpoint.eos_token_ids == {expected_id, tokenizer.eos_token_id}


@pytest.mark.parametrize(("added_tokens", "is_end_of_turn"), [(["<|end|>"], True), (["<|end|>", "<|channel|>"], False)])
def test_token_that_closes_a_harmony_channel_does_not_end_the_turn(added_tokens, is_end_of_turn, model_directory):
    tokenizer = make_tokenizer(added=added_tokens)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    tokenizer.save_pretrained(model_directory)
    assert (tokenizer.convert_tokens_to_ids("<|end|>") in Checkpoint(model_directory).eos_token_ids) == is_end_of_turn


def test_non_integer_id2label_key_is_named(model_directory):
    update_json(model_directory / "config.json", id2label={"negative": 0, "positive": 1})
    with pytest.raises(RegraftError, match=r"id2label.*has the key 'negative'"):
        Checkpoint(model_directory).count_parameters()


def test_parent_is_read_from_the_model_card(model_directory):
    assert Checkpoint(model_directory).declared_parent is None
    (model_directory / "README.md").write_text("---\nbase_model: owner/parent\n---\n")
    assert Checkpoint(model_directory).declared_parent == "owner/parent"


def test_pickled_weights_are_refused(model_directory):
    (model_directory / "model.safetensors").rename(model_directory / "pytorch_model.bin")
    with pytest.raises(RegraftError, match="pickled"):
        ProxyModel.from_pretrained(model_directory)


def test_remote_code_is_refused(model_directory):
    update_json(model_directory / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(RegraftError, match="custom code"):
        ProxyModel.from_pretrained(model_directory)


def test_truncated_weights_are_refused(model_directory):
    (model_directory / "model.safetensors").write_bytes(b"partial download")
    with pytest.raises(RegraftError, match="Can't read the weights"):
        ProxyModel.from_pretrained(model_directory)


@pytest.mark.parametrize("config_values", [{"num_hidden_layers": 3}, {"intermediate_size": 48}])
def test_missing_or_mismatched_weights_are_named(config_values, model_directory):
    update_json(model_directory / "config.json", **config_values)
    with pytest.raises(RegraftError, match=r"such as model\.layers"):
        Checkpoint(model_directory).load(torch.float32, CPU)


def test_int8_size_estimate_counts_only_linear_weights_as_one_byte(tmp_path):
    checkpoint = Checkpoint(make_model(tmp_path))
    other_count = 300 * 32 + 5 * 32  # The input embeddings and five norms.
    linear_count = checkpoint.count_parameters() - other_count
    assert checkpoint.estimate_weight_bytes(torch.bfloat16) == 2 * (linear_count + other_count)
    assert checkpoint.estimate_weight_bytes(torch.float32, int8=True) == linear_count + 4 * other_count
