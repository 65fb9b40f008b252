"""`proxy generate`, `proxy chat`, `proxy explain` and the proxy demo, with one prompt."""

import io
import json
import shutil
import sys
from unittest.mock import Mock

import pytest
from fixtures.scripted_models import create_byte_level_tokenizer, save_scripted_model
from fixtures.tiny_models import CHATML

from regraft.models.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["  \n"], "empty"),
        (["0123456789" * 60], "600 tokens long"),
        (["a" * 100_000], "far past the context"),
        (["a", "--temperature", "-1"], "--temperature can't be -1"),
        (["a", "--logit-bias", "five"], "--logit-bias can't be 'five'"),
        (["a", "--alpha", "nan"], "--alpha"),
        (["a", "--alpha", "1", "--alpha", "2"], "2 alphas"),
        (["a", "--dtype", "int3"], "Unknown dtype"),
        (["a", "--template", "Q:"], "has no {prompt}"),
        (["a", "--chat-template-kwargs", "{a}"], "--chat-template-kwargs is not valid JSON"),
        (["a", "--stop", ""], "--stop"),
        (["a", "--output", "x.csv"], "--input"),
        (["--input", "missing.csv"], "missing.csv"),
        ([], "Give a prompt"),
    ],
)
def test_invalid_argument_is_one_line_before_loading(arguments, message, cli, flags, monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", Mock(side_effect=AssertionError("weights were loaded")))
    result = cli("proxy", "generate", *flags, *arguments, status=2)
    assert message in result.err
    assert (result.out, result.err.count("\n")) == ("", 1)


def test_generate_passes_sampling_and_engine_flags(cli, flags, model):
    arguments = ["--max-new-tokens", 6, "--logit-bias", "70=3", "--no-draft", "--backend", "hf_cache"]
    expected = model.generate("Hi", max_new_tokens=6, logit_bias={70: 3}).text
    assert cli("proxy", "generate", "Hi", *flags, *arguments).out == f"{expected}\n"


def test_constraint_flags_restrict_output(cli, flags, tmp_path):
    assert cli("proxy", "chat", "Hi", *flags, "--choice", "yes", "--choice", "no").out in ("yes\n", "no\n")
    schema_path = tmp_path / "schema.json"
    schema_path.write_text('{"enum": [{"answer": 4}]}')
    assert cli("proxy", "chat", "Hi", *flags, "--json-schema", schema_path).json() == {"answer": 4}


def test_interactive_chat_keeps_history_until_reset(cli, flags, model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nMore\n/reset\nHi\n/exit\nunread\n"))
    output = cli("proxy", "chat", *flags, "--max-new-tokens", 6, "--json").out
    first, second, third = (json.loads(line)["text"] for line in io.StringIO(output))
    turns = [("user", "Hi"), ("assistant", first), ("user", "More")]
    assert second == model.chat([{"role": role, "content": text} for role, text in turns], max_new_tokens=6).text
    assert first == third == model.chat("Hi", max_new_tokens=6).text


def test_chat_renders_options_and_prints_reasoning_to_stderr(cli, tmp_path):
    tokenizer = create_byte_level_tokenizer(chat_template="{{ tools[0].function.name }}{{ mode }}" + CHATML)
    prompt = "addfast<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>"
    base = save_scripted_model(tmp_path, tokenizer, prompt, "Sum them.</think>four")
    arguments = ["--tools", '[{"name": "add"}]', "--chat-template-kwargs", '{"mode": "fast"}', "--prefill", "<think>"]
    result = cli("proxy", "chat", "Hi", "--base", base, "--dtype", "float32", *arguments)
    assert result.out == "four\n"
    assert "Sum them.\n" in result.err


def test_explain_prints_report_and_writes_page(cli, flags, tmp_path):
    page_path = tmp_path / "page.html"
    assert "Most suppressed" in cli("proxy", "explain", "Hi", *flags, "--max-new-tokens", 4, "--html", page_path).out
    assert "Most promoted" in page_path.read_text(encoding="utf-8")


def test_demo_compares_base_with_steered_answer(cli, model, model_paths, tmp_path):
    expert = shutil.copytree(model_paths[1], tmp_path / "expert")
    (expert / "README.md").write_text(f"---\nbase_model: {model_paths[2]}\n---\n")
    command = ["demo", "Hi", "--base", model_paths[0], "--expert", expert, "--max-new-tokens", 6, "--dtype", "float32"]
    answers = cli(*command, "--device", "cpu", "--json").json()
    assert answers["proxy"]["text"] == model.chat("Hi", max_new_tokens=6).text
    assert answers["base"]["text"] == model.chat("Hi", max_new_tokens=6, alpha=0).text
    assert cli(*command).out.count("a second") == 2
