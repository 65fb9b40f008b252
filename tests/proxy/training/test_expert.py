import shutil

import pytest
import torch
import torch.nn.functional as F
from fixtures.tiny_models import ReferenceDecoder, load_reference_model, make_model, make_tokenizer
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from regraft import ProxyModel, RegraftError, train_expert
from regraft.models.checkpoint import Checkpoint
from regraft.proxy.dataset import load_local_examples
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.training import expert as expert_module
from regraft.proxy.training.config import ExpertTrainingConfig, ExpertTrainingOptions
from regraft.proxy.training.logit_cache import TOP_K

ROWS = [
    {"question": f"What is {number} plus {number * 7}?", "answer": f"It is <<1+2=3>>three.\n#### {number % 2}"}
    for number in range(40)
]
OPTIONS = {
    "dtype": "float32",
    "device": "cpu",
    "batch_tokens": 160,
    "validation": 4,
    "learning_rate": 0.01,
    "epochs": 1,
}


def load_weights(directory):
    return load_file(next(directory.glob("*.safetensors")))


def compute_held_out_loss(decoder, expert_directory, protocol="worked", base_prefix=""):
    """Return the decoder's loss on the expert's held-out rows. Only its first model receives `base_prefix`."""
    tokenizer = decoder.tokenizers[0]
    losses = []
    for example in load_local_examples([Checkpoint(expert_directory)]).held_out:
        prompt = f"{'Question' if protocol == 'worked' else 'Problem'}: {example.question}\nAnswer:"
        answer = example.answer.replace("<<1+2=3>>", "") if protocol == "worked" else example.answer[-1]
        prompt_ids = [tokenizer.encode(text) for text in (base_prefix + prompt, prompt, prompt)]
        token_ids = [*tokenizer.encode(f" {answer}"), tokenizer.eos_token_id]
        for index, token_id in enumerate(token_ids):
            losses.append(
                F.cross_entropy(decoder.compute_logits(prompt_ids, token_ids[:index]), torch.tensor(token_id))
            )
    return float(torch.stack(losses).mean())


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "lfm2"])
def test_loss_covers_the_answer_and_its_end_token(architecture, tmp_path):
    parent = make_model(tmp_path / "parent", architecture)
    output = tmp_path / "expert"
    result = train_expert(ROWS, parent, output, **OPTIONS)
    assert result.loss_before == pytest.approx(compute_held_out_loss(ReferenceDecoder(parent), output), rel=1e-4)
    assert result.loss_after == pytest.approx(compute_held_out_loss(ReferenceDecoder(str(output)), output), rel=1e-4)
    assert result.loss_after < 0.8 * result.loss_before


@pytest.mark.parametrize(("dtype", "shot_count", "tolerance"), [("float32", 2, 2e-3), ("bfloat16", 0, 0.1)])
def test_loss_with_a_base_is_that_of_the_steered_few_shot_base(dtype, shot_count, tolerance, model_paths, tmp_path):
    base = make_model(tmp_path / "base", "gpt2", vocab_size=320)
    output = tmp_path / "expert"
    options = OPTIONS | {"epochs": 2, "dtype": dtype, "shots": shot_count, "calibrate": False}
    result = train_expert(ROWS, model_paths[2], output, base=base, **options)
    shots = [example.to_shot("worked") for example in load_local_examples([Checkpoint(output)]).shots]
    assert len(shots) == shot_count
    prefix = "".join(f"Question: {question}\nAnswer: {answer}\n\n" for question, answer in shots)
    base_loss = compute_held_out_loss(ReferenceDecoder(base), output, base_prefix=prefix)
    assert result.loss_before == pytest.approx(base_loss, abs=tolerance)
    steered_decoder = ReferenceDecoder(base, str(output), model_paths[2])
    steered_loss = compute_held_out_loss(steered_decoder, output, base_prefix=prefix)
    assert result.loss_after == pytest.approx(steered_loss, abs=0.1)  # tokens outside the top k are approximated
    assert steered_loss < 0.5 * base_loss


def test_training_with_a_base_ends_by_calibrating(model_paths, jsonl, tmp_path, cli):
    output = tmp_path / "expert"
    command = ["proxy", "train", jsonl(ROWS), "--model", model_paths[2], "--base", model_paths[0], "--output", output]
    report = cli(*command, "--epochs", 4, "--lr", 0.02, "--dtype", "float32", "--json").json()
    calibration = report["calibration"]
    losses = {candidate["name"]: candidate["value"] for candidate in calibration["candidates"]}
    assert calibration["rows"] == 8  # a fifth of the data
    assert calibration["recipe"]["value"] <= min(losses["base"], losses["base_few_shot"], losses["expert"])
    recipe = Ensemble.from_names(model_paths[0], output).recipe
    assert list(recipe.few_shot_weights or recipe.weights) == calibration["recipe"]["weights"]
    assert not any(b"plus" in path.read_bytes() for path in output.glob("*.json*") if "tokenizer" not in path.name)


def test_damaged_logit_cache_is_recomputed(model_paths, tmp_path, monkeypatch, caplog):
    options = OPTIONS | {"base": model_paths[0], "calibrate": False, "validation": 0}
    train_expert(ROWS[:6], model_paths[2], tmp_path / "expected", **options)
    with monkeypatch.context() as patch:
        patch.setattr(expert_module, "publish_on_all_ranks", lambda *_: pytest.fail("interrupted"))
        with pytest.raises(pytest.fail.Exception):
            train_expert(ROWS[:6], model_paths[2], tmp_path / "actual", **options)
    cache_files = list(tmp_path.glob(".actual*/offsets/*"))
    assert len(cache_files) == 6
    for path in cache_files:
        [entry] = load_file(path).values()
        assert entry.nbytes == 6 * TOP_K * len(entry)
        path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    train_expert(ROWS[:6], model_paths[2], tmp_path / "actual", **options)
    assert "damaged" in caplog.text
    torch.testing.assert_close(load_weights(tmp_path / "actual"), load_weights(tmp_path / "expected"), rtol=0, atol=0)


@pytest.mark.parametrize("lora_flags", [[], ["--lora", 8]])
def test_expert_has_no_rows_or_paths_and_moves_with_its_parent(lora_flags, model_paths, jsonl, tmp_path, cli):
    parent = shutil.copytree(model_paths[2], tmp_path / "before" / "parent")
    data = jsonl([row | {"answer": "Work.\n#### 5"} for row in ROWS])
    flags = ["--learn", "final", "--epochs", 8, "--lr", 0.02, "--batch-tokens", 160, "--dtype", "float32", *lora_flags]
    output = tmp_path / "before" / "expert"
    report = cli("proxy", "train", data, "--model", parent, "--output", output, "--json", *flags).json()
    for path in output.iterdir():
        assert b"What is" not in path.read_bytes()
        assert str(tmp_path).encode() not in path.read_bytes()

    output = (tmp_path / "before").rename(tmp_path / "after") / "expert"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(output)  # PEFT resolves a relative parent from the working directory
        stock_model = AutoPeftModelForCausalLM.from_pretrained(output) if lora_flags else load_reference_model(output)
    decoder = ReferenceDecoder(model_paths[0], stock_model, weights=(0, 1))
    assert report["loss_after"] == pytest.approx(compute_held_out_loss(decoder, output, "final"), abs=1e-3)
    assert ProxyModel.from_pretrained(model_paths[0], output, dtype="float32").chat("What is 2 plus 9?").text == "5"
    model_flags = ["--base", model_paths[0], "--expert", output]
    summary = cli("proxy", "eval", data, *model_flags, "--limit", 2, "--shots", 1, "--json").json()
    assert (summary["protocol"], summary["accuracy"]["proxy"], summary["accuracy"]["base"]) == ("final", 1, 0)


def test_lora_on_mamba_trains_and_loads(tmp_path):
    parent = make_model(tmp_path / "parent", "mamba")
    output = tmp_path / "expert"
    result = train_expert(ROWS[:12], parent, output, lora=4, **OPTIONS | {"validation": 1})
    assert result.loss_after < result.loss_before
    assert all(weight.any() for weight in load_weights(output).values())
    [example] = load_local_examples([Checkpoint(output)]).held_out
    model = ProxyModel.from_pretrained(output, dtype="float32")
    logprobs = model.score(example.messages, f"{example.get_target_text('worked')}<|endoftext|>").token_logprobs
    assert -sum(logprobs) / len(logprobs) == pytest.approx(result.loss_after, rel=1e-3)


def test_every_assistant_turn_is_trained_with_stored_template_kwargs(tmp_path):
    tokenizer = make_tokenizer(chat=True)
    tokenizer.chat_template = "{{ style or raise_exception('no style') }}" + tokenizer.chat_template
    parent = make_model(tmp_path / "parent", tokenizer=tokenizer)
    roles = ["system", "user", "assistant", "user", "assistant"]
    rows = [{"messages": [{"role": role, "content": f"{number} {role}"} for role in roles]} for number in range(10)]
    result = train_expert(rows, parent, tmp_path / "expert", chat_template_kwargs={"style": "terse"}, **OPTIONS)
    assert (result.train_rows, result.validation_rows) == (12, 8)
    assert Ensemble.from_names(parent, tmp_path / "expert").encoder.chat_template_kwargs == {"style": "terse"}


def test_output_replaces_only_an_earlier_expert_and_never_an_input(model_paths, jsonl, tmp_path):
    data = jsonl(ROWS[:6])
    output = tmp_path / "expert"
    with pytest.raises(RegraftError, match="regraft didn't write"):
        train_expert(data, model_paths[2], tmp_path, overwrite=True, **OPTIONS)
    train_expert(data, model_paths[2], output, **OPTIONS)
    with pytest.raises(RegraftError, match="overwrite=True"):
        train_expert(data, model_paths[2], output, **OPTIONS)
    for models in ({"model": output}, {"model": model_paths[2], "base": output}):
        with pytest.raises(RegraftError, match="would replace the input"):
            train_expert(data, output=output, overwrite=True, **models, **OPTIONS)
    data = data.rename(output / data.name)
    train_expert(data, model_paths[2], output, overwrite=True, **OPTIONS)
    assert data.exists()


def test_row_beyond_the_context_is_reported_with_its_line(model_paths, jsonl, tmp_path):
    data = jsonl([*ROWS, {"question": "q", "answer": "x" * 600}])
    with pytest.raises(RegraftError, match=r"line 41: The answer has 6\d\d tokens"):
        train_expert(data, model_paths[2], tmp_path / "expert", **OPTIONS)


def test_changed_parent_is_refused(model_paths, tmp_path):
    parent = shutil.copytree(model_paths[2], tmp_path / "parent")
    train_expert(ROWS[:6], parent, tmp_path / "expert", **OPTIONS)
    make_model(parent, seed=5)
    with pytest.raises(RegraftError, match="have changed"):
        ProxyModel.from_pretrained(model_paths[0], tmp_path / "expert")


def test_typed_options_match_config_fields():
    assert ExpertTrainingOptions.__optional_keys__ == ExpertTrainingConfig.model_fields.keys()
