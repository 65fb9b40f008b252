"""`proxy generate` and `proxy chat` with --input."""

import io
import json
from datetime import datetime
from types import SimpleNamespace

import pytest
from fixtures.tiny_models import PROMPTS, make_model, make_tokenizer
from transformers.utils import chat_template_utils

from regraft.proxy.runtime import ProxyRuntime
from regraft.storage.result_cache import ResultCache

ROWS = [
    {"id": index, "prompt": f"{index} {prompt}", "completion": "existing"} for index, prompt in enumerate(PROMPTS * 2)
]


@pytest.fixture
def requested_prompts(monkeypatch):
    """The prompt of each generation request that is created."""
    prompts = []
    create_request = ProxyRuntime.create_generation_request

    def record_request(runtime, prompt, *arguments):
        prompts.append(prompt)
        return create_request(runtime, prompt, *arguments)

    monkeypatch.setattr(ProxyRuntime, "create_generation_request", record_request)
    return prompts


def interrupt_after(result_count, monkeypatch):
    put = ResultCache.put
    stored_keys = []

    def put_or_interrupt(cache, key, value):
        if len(stored_keys) == result_count:
            monkeypatch.setattr(ResultCache, "put", put)
            raise KeyboardInterrupt
        stored_keys.append(key)
        put(cache, key, value)

    monkeypatch.setattr(ResultCache, "put", put_or_interrupt)


def test_rows_keep_their_order_and_columns(cli, flags, jsonl, model, tmp_path):
    output_path = tmp_path / "out.jsonl"
    command = ["proxy", "generate", *flags, "--input", jsonl(ROWS), "--max-new-tokens", 9, "--max-batch", 3]
    cli(*command, "--output", output_path)
    output_text = output_path.read_text(encoding="utf-8")
    expected = [
        row | {"completion_2": completion.text, "finish_reason": completion.finish_reason}
        for row, completion in zip(ROWS, model.generate(ROWS, max_new_tokens=9), strict=True)
    ]
    assert [json.loads(line) for line in io.StringIO(output_text)] == expected
    assert cli(*command).out == output_text
    assert "exists" in cli(*command, "--output", output_path, status=2).err
    assert {path.name for path in tmp_path.iterdir()} - {"cache"} == {"data.jsonl", "out.jsonl"}


def test_output_never_replaces_input(cli, flags, jsonl):
    path = jsonl(ROWS)
    original_text = path.read_text()
    result = cli("proxy", "chat", *flags, "--input", path, "--output", path, "--overwrite", "--limit", 1, status=2)
    assert "input" in result.err
    assert path.read_text() == original_text


@pytest.mark.parametrize(("changed_flags", "request_count"), [([], 6), (["--alpha", 0.5], 10)])
def test_resume_reuses_only_equal_requests(
    changed_flags, request_count, cli, flags, jsonl, tmp_path, monkeypatch, requested_prompts
):
    output_path = tmp_path / "out.jsonl"
    command = ["proxy", "generate", *flags, "--input", jsonl(ROWS), "--max-new-tokens", 5]
    interrupt_after(4, monkeypatch)
    cli(*command, "--output", output_path, status=130)
    assert not output_path.exists()
    requested_prompts.clear()
    cli(*command, *changed_flags, "--output", output_path)
    assert len(requested_prompts) == request_count
    assert output_path.read_text(encoding="utf-8") == cli(*command, *changed_flags).out


def test_resume_recomputes_changed_row(cli, flags, jsonl, tmp_path, monkeypatch, requested_prompts):
    command = ["proxy", "generate", *flags, "--max-new-tokens", 5, "--max-batch", 1, "--output", tmp_path / "out.jsonl"]
    interrupt_after(4, monkeypatch)
    cli(*command, "--input", jsonl(ROWS), status=130)
    requested_prompts.clear()
    cli(*command, "--input", jsonl([{"prompt": "new"}, *ROWS[1:]]))
    assert len(requested_prompts) == 7


def test_date_in_template_does_not_change_resume_keys(cli, jsonl, tmp_path, monkeypatch, requested_prompts):
    tokenizer = make_tokenizer(chat=True)
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + tokenizer.chat_template
    base = make_model(tmp_path / "base", tokenizer=tokenizer)
    dates = (datetime.fromordinal(ordinal) for ordinal in range(740_000, 741_000))  # each call is a day later
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: next(dates)))
    output_path = tmp_path / "out.jsonl"
    command = ["proxy", "chat", "--base", base, "--input", jsonl(ROWS), "--max-new-tokens", 2, "--output", output_path]
    interrupt_after(4, monkeypatch)
    cli(*command, status=130)
    requested_prompts.clear()
    cli(*command)
    assert len(requested_prompts) == 6
    assert "2027" in tokenizer.decode(requested_prompts[0].token_ids[0])
    assert len(output_path.read_bytes().splitlines()) == len(ROWS)


def test_repeated_prompt_is_an_independent_sample(cli, flags, jsonl, model):
    arguments = ["--temperature", 1, "--seed", 3, "--max-new-tokens", 9]
    output = cli("proxy", "chat", *flags, "--input", jsonl([{"question": "a"}] * 2), *arguments).out
    first, second = (json.loads(line)["completion"] for line in io.StringIO(output))
    assert second != first == model.chat("a", temperature=1, seed=3, max_new_tokens=9).text


def test_invalid_row_is_named_before_generation(cli, flags, tmp_path, requested_prompts):
    input_path = tmp_path / "in.csv"
    input_path.write_text(f"prompt\nvalid\n{'0123456789' * 60}\n")
    assert "in.csv, line 3" in cli("proxy", "generate", *flags, "--input", input_path, status=2).err
    assert not requested_prompts
