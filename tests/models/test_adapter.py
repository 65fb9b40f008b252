"""A merged adapter gives the logits of the unmerged PEFT model, or is refused with the cause."""

import pytest
import torch
from fixtures.checkpoints import CPU, assert_same_logits, compute_logits, save_adapter, save_wrapper, update_json
from fixtures.tiny_models import make_model, make_tokenizer
from peft import PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from regraft import RegraftError
from regraft.models.checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def create_parent(directory, model_type="llama", **options):
    return AutoModelForCausalLM.from_pretrained(make_model(directory, model_type, **options))


def load_model(directory, *arguments):
    return Checkpoint(directory).load(torch.float32, CPU, *arguments)


def rewrite_tensors(adapter_directory, rename_key):
    """Rename each tensor of an adapter, and drop those for which `rename_key` returns None."""
    path = adapter_directory / "adapter_model.safetensors"
    save_file({rename_key(key): tensor.clone() for key, tensor in load_file(path).items() if rename_key(key)}, path)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj", "lm_head"], "use_dora": True},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [11, 37]},
    ],
    ids=str,
)
def test_adapter_on_tied_embeddings_matches_peft_and_survives_saving(options, tmp_path):
    parent = create_parent(tmp_path / "parent", tie_word_embeddings=True)
    expected = save_adapter(tmp_path / "adapter", parent, **options)
    model = load_model(tmp_path / "adapter")
    assert_same_logits(model, expected)
    model.save_pretrained(tmp_path / "merged")
    assert_same_logits(load_model(tmp_path / "merged"), expected)


def test_embeddings_stay_tied_and_rng_is_unchanged_for_an_attention_adapter(tmp_path):
    save_adapter(tmp_path / "adapter", create_parent(tmp_path / "parent", tie_word_embeddings=True))
    rng_state = torch.get_rng_state()
    model = load_model(tmp_path / "adapter")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("vocab_size", "is_tied", "options"),
    [
        (304, False, {}),
        (320, True, {}),
        (280, False, {}),
        (320, False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (320, True, {"modules_to_save": ["embed_tokens"]}),
        (280, True, {"target_modules": ["embed_tokens", "lm_head"], "save_embedding_layers": False}),
        (302, True, {"trainable_token_indices": [300, 301], "save_embedding_layers": False}),
    ],
    ids=str,
)
def test_adapter_with_resized_vocabulary_matches_peft(vocab_size, is_tied, options, tmp_path):
    parent = create_parent(tmp_path / "parent", tie_word_embeddings=is_tied)
    parent.resize_token_embeddings(vocab_size, mean_resizing=False)
    expected = save_adapter(tmp_path / "adapter", parent, **options)
    make_tokenizer(added=["<a>", "<b>"]).save_pretrained(tmp_path / "adapter")
    assert Checkpoint(tmp_path / "adapter").vocab_size == vocab_size
    assert_same_logits(load_model(tmp_path / "adapter"), expected, torch.tensor([[11, vocab_size - 1, 37]]))


def test_larger_tokenizer_adds_no_random_embedding_rows(tmp_path):
    expected = save_adapter(tmp_path / "adapter", create_parent(tmp_path / "parent"))
    make_tokenizer(added=["<a>"]).save_pretrained(tmp_path / "adapter")
    assert Checkpoint(tmp_path / "adapter").vocab_size == 300
    assert_same_logits(load_model(tmp_path / "adapter"), expected)


def test_grown_vocabulary_without_stored_rows_is_refused(tmp_path):
    parent = create_parent(tmp_path / "parent")
    parent.resize_token_embeddings(304, mean_resizing=False)
    save_adapter(tmp_path / "adapter", parent, save_embedding_layers=False, modules_to_save=["embed_tokens"])
    with pytest.raises(RegraftError, match=r"from 300 to 304 tokens.*save_embedding_layers=True"):
        load_model(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("rename_key", "message"),
    [
        (lambda key: key.replace("model.layers", "model.decoder.layers"), "8 of its keys match no layer"),
        (lambda key: None if "layers.1" in key else key, "lacks 4 tensors"),
    ],
)
def test_unmatched_keys_are_refused(rename_key, message, tmp_path):
    save_adapter(tmp_path / "adapter", create_parent(tmp_path / "parent"))
    rewrite_tensors(tmp_path / "adapter", rename_key)
    with pytest.raises(RegraftError, match=message):
        load_model(tmp_path / "adapter")


def test_parent_of_another_width_is_refused(tmp_path):
    save_adapter(tmp_path / "adapter", create_parent(tmp_path / "parent"))
    other_parent = Checkpoint(make_model(tmp_path / "other", hidden_size=64))
    with pytest.raises(RegraftError, match=r"sizes differ for model\.layers\.0.*\[4, 32\].*\[4, 64\]"):
        Checkpoint(tmp_path / "adapter", other_parent).load(torch.float32, CPU)


@pytest.mark.parametrize("model_type", ["mistral3", "gemma3", "qwen3_5"])
def test_adapter_trained_on_a_multimodal_wrapper_matches_peft(model_type, tmp_path):
    wrapper = save_wrapper(tmp_path / "parent", model_type)
    expected = save_adapter(tmp_path / "adapter", wrapper, target_modules="all-linear")
    assert_same_logits(load_model(tmp_path / "adapter"), expected)


@pytest.mark.parametrize("model_type", ["mistral3", "gemma3"])
def test_wrapper_adapter_with_the_keys_of_transformers_4_matches_peft(model_type, tmp_path):
    expected = save_adapter(tmp_path / "adapter", save_wrapper(tmp_path / "parent", model_type))
    rewrite_tensors(
        tmp_path / "adapter",
        lambda key: key.replace("model.model.language_model", "model.language_model.model").replace(
            "model.model.vision_tower", "model.vision_tower"
        ),
    )
    assert_same_logits(load_model(tmp_path / "adapter"), expected)


@pytest.mark.parametrize("model_type", ["mistral3", "qwen3_5"])
def test_adapter_trained_on_the_text_decoder_of_a_wrapper_matches_peft(model_type, tmp_path):
    save_wrapper(tmp_path / "parent", model_type)
    expected = save_adapter(tmp_path / "adapter", load_model(tmp_path / "parent"))
    checkpoint = Checkpoint(tmp_path / "adapter", Checkpoint(tmp_path / "parent"))
    assert_same_logits(checkpoint.load(torch.float32, CPU), expected)


def test_adapter_of_only_the_vision_encoder_is_refused(tmp_path):
    wrapper = save_wrapper(tmp_path / "parent", "mistral3")
    save_adapter(tmp_path / "adapter", wrapper, target_modules=".*vision_tower.*q_proj")
    with pytest.raises(RegraftError, match="no layer that processes text"):
        load_model(tmp_path / "adapter")


def test_pickled_adapter_is_refused_despite_other_safetensors_files(tmp_path):
    directory = tmp_path / "adapter"
    save_adapter(directory, create_parent(tmp_path / "parent"))
    torch.save(load_file(directory / "adapter_model.safetensors"), directory / "adapter_model.bin")
    (directory / "adapter_model.safetensors").rename(directory / "model.safetensors")
    with pytest.raises(RegraftError, match=r"pickled.*PEFT"):
        load_model(directory)


def test_prompt_tuning_is_refused(tmp_path):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(create_parent(tmp_path / "parent"), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(RegraftError, match="PROMPT_TUNING, which can't be merged"):
        load_model(tmp_path / "adapter")


def test_adapter_that_records_itself_is_refused(tmp_path):
    save_adapter(tmp_path / "adapter", create_parent(tmp_path / "parent"))
    update_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(tmp_path / "adapter"))
    with pytest.raises(RegraftError, match="records itself"):
        Checkpoint(tmp_path / "adapter")


def test_given_parent_replaces_the_recorded_one_unless_it_is_a_sibling_adapter(tmp_path):
    save_adapter(tmp_path / "adapter", create_parent(tmp_path / "parent"))
    save_adapter(tmp_path / "sibling", create_parent(tmp_path / "parent"), r=2)
    other_parent = Checkpoint(make_model(tmp_path / "other", noise_std=0.1))
    assert Checkpoint(tmp_path / "adapter", other_parent).adapter_parent is other_parent
    checkpoint = Checkpoint(tmp_path / "adapter", Checkpoint(tmp_path / "sibling"))
    assert checkpoint.adapter_parent.directory == tmp_path / "parent"


def save_classifier_adapter(directory, model_type, target_module):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(model_type, vocab_size=300, **sizes)
    AutoModelForMaskedLM.from_config(config).save_pretrained(directory / "parent")
    make_tokenizer().save_pretrained(directory / "parent")
    parent = AutoModelForSequenceClassification.from_pretrained(directory / "parent", num_labels=3)
    return save_adapter(directory / "adapter", parent, task_type="SEQ_CLS", target_modules=[target_module])


@pytest.mark.parametrize(("model_type", "target_module"), [("roberta", "query"), ("distilbert", "q_lin")])
def test_sequence_classification_adapter_matches_peft(model_type, target_module, tmp_path):
    expected = save_classifier_adapter(tmp_path, model_type, target_module)
    config = Checkpoint(tmp_path / "adapter").config
    assert config.architectures[0].endswith("ForSequenceClassification")
    assert config.id2label == {0: "LABEL_0", 1: "LABEL_1", 2: "LABEL_2"}
    assert_same_logits(load_model(tmp_path / "adapter", AutoModelForSequenceClassification), expected)


def test_classifier_adapter_takes_class_names_from_a_saved_config_and_accepts_a_new_head(tmp_path):
    config = save_classifier_adapter(tmp_path, "roberta", "query").config
    config.id2label = {0: "bad", 1: "fair", 2: "good"}
    config.save_pretrained(tmp_path / "adapter")
    assert load_model(tmp_path / "adapter", AutoModelForSequenceClassification).config.id2label[2] == "good"
    new_head = {"id2label": {0: "no", 1: "yes"}}
    assert compute_logits(load_model(tmp_path / "adapter", AutoModelForSequenceClassification, new_head)).shape == (
        1,
        2,
    )


def test_classifier_adapter_without_its_random_pooler_is_refused(tmp_path):
    save_classifier_adapter(tmp_path, "bert", "query")
    with pytest.raises(RegraftError, match=r"bert\.pooler"):
        load_model(tmp_path / "adapter", AutoModelForSequenceClassification)


def test_new_classifier_head_on_a_language_model_adapter_keeps_the_merged_backbone(tmp_path):
    parent = create_parent(tmp_path / "parent")
    expected = save_adapter(tmp_path / "adapter", parent, target_modules=["q_proj", "lm_head"]).merge_and_unload()
    classifier = load_model(tmp_path / "adapter", AutoModelForSequenceClassification, {"id2label": {0: "a", 1: "b"}})
    torch.testing.assert_close(classifier.model.state_dict(), expected.model.state_dict())
