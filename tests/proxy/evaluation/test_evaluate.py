import csv
import re
from html.parser import HTMLParser

import pytest
import sacrebleu
from fixtures.tiny_models import ReferenceDecoder

from regraft import ProxyModel, RegraftError, evaluate
from regraft.proxy.dataset import read_examples
from regraft.proxy.evaluation.config import CalibrationConfig, CalibrationOptions, EvalConfig, EvalOptions
from regraft.proxy.evaluation.metrics import create_metric
from regraft.proxy.evaluation.task import apply_templates
from regraft.proxy.runtime import ProxyRuntime

NUMBER_ROWS = [{"question": f"What is {50 + index}?", "answer": value} for index, value in enumerate([5, 5, 5, 7] * 2)]
TEXT_ROWS = [{"question": f"What is {50 + index}?", "answer": f"So {index} it is, they say."} for index in range(8)]
SYSTEMS = ["base", "base_few_shot", "anti_expert", "expert", "proxy"]


@pytest.fixture
def steered_model(model_paths, expert):
    return ProxyModel.from_pretrained(model_paths[0], expert, dtype="float32")


def test_accuracy_report_and_cached_rerun_without_weights(expert, expert_flags, jsonl, cli, tmp_path, monkeypatch):
    command = ["proxy", "eval", jsonl(NUMBER_ROWS), *expert_flags, "--reference", expert, "--shots", 3]
    summary = cli(*command, "--json", "--output", tmp_path / "all.csv").json()
    assert list(summary["accuracy"]) == [*SYSTEMS, "reference"]
    assert summary["accuracy"]["proxy"] == summary["accuracy"]["expert"] == 0.75
    assert (summary["protocol"], summary["gap_closed"], summary["cut_off"]["proxy"]) == ("worked", 1, 0)
    assert summary["proxy_against"]["expert"] == {"wins": 0, "losses": 0, "p_value": 1}
    assert summary["proxy_against"]["base"] == {"wins": 6, "losses": 0, "p_value": pytest.approx(2 / 64)}
    with (tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["proxy_correct"] for row in rows] == ["True", "True", "True", "False"] * 2
    unanswered_rows = [int(row["row"]) for row in rows if not row["base_answer"]]
    assert unanswered_rows == [entry["row"] for entry in summary["no_answer"]["base"]]

    monkeypatch.setattr(ProxyRuntime, "load", lambda *_: pytest.fail("weights were loaded"))
    assert "closes 100% of the gap" in cli(*command).out


def test_chrf_json_and_page(expert_flags, jsonl, cli, tmp_path):
    rows = [*TEXT_ROWS, {"question": '<script src="x"></script>', "answer": "<img onerror=1> is what they say"}]
    command = ["proxy", "eval", jsonl(rows), *expert_flags, "--shots", 1]
    summary = cli(*command, "--json", "--html", tmp_path / "page.html").json()
    assert (summary["metric"], list(summary["score"]), "accuracy" in summary) == ("chrf", SYSTEMS, False)
    comparison = summary["proxy_against"]["base"]
    assert comparison["difference"] == pytest.approx(summary["score"]["proxy"] - summary["score"]["base"])
    assert 0 < comparison["interval"][0] < comparison["difference"] < comparison["interval"][1]
    assert comparison["p_value"] < 0.01

    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    names = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: names.update([tag, *(name for name, _ in attributes)])
    parser.feed(page)
    assert not names & {"script", "img", "src", "href", "onerror"}
    assert page.count('<div class="answer ') == len(rows) * len(SYSTEMS)
    assert "So 2 it is.\n#### 5" in page
    assert re.search(rf"proxy +{summary['score']['proxy']:.1f} ", cli(*command).out)


def test_chrf_with_several_references_equals_sacrebleu(steered_model):
    references = [["So 2 it is not at all.", "It is what it is."], ["Nothing in common here.", "So it is #### 5 then"]]
    rows = [{"question": "What is 60?", "answer": references[0]}]
    rows += [{"question": "What is 61?", "answer": reference} for reference in references[1]]
    result = evaluate(steered_model, rows, metric="chrf")
    assert len(result.examples) == 2
    for system, predictions in result.predictions.items():
        hypotheses = [prediction.completion for prediction in predictions]
        expected = sacrebleu.corpus_chrf(hypotheses, list(zip(*references, strict=True))).score
        assert result.score[system] == pytest.approx(expected)
    with pytest.raises(RegraftError, match="not an accuracy"):
        result.accuracy  # noqa: B018


def test_function_metric_receives_completion_and_references(steered_model):
    def count_shared_words(completion, references):
        return len(set(completion.split()) & set(references[0].split()))

    summary = evaluate(steered_model, TEXT_ROWS[1:3], metric=count_shared_words, max_new_tokens=16).summary()
    assert (summary["metric"], summary["score"]["proxy"]) == ("count_shared_words", 2.5)
    with pytest.raises(RegraftError, match="must return a finite number"):
        evaluate(steered_model, TEXT_ROWS[1:3], metric=lambda *_: None, max_new_tokens=16)


def test_loss_equals_reference_decoder(steered_model, model_paths, expert):
    shot = {"question": "a", "answer": "b"}
    result = evaluate(steered_model, TEXT_ROWS[:1], metric="loss", shots=1, shots_from=[shot])
    tokenizer = steered_model.tokenizer
    token_ids = [*tokenizer.encode(f" {TEXT_ROWS[0]['answer']}"), tokenizer.eos_token_id]
    prompt = "Question: What is 50?\nAnswer:"

    def compute_loss(decoder, prompt, end_ids):
        logprobs = [decoder.compute_logits(prompt, token_ids[:index]).log_softmax(0) for index in range(len(token_ids))]
        total = sum(row[token_id] for row, token_id in zip(logprobs, token_ids[:-1], strict=False))
        return -float(total + logprobs[-1][end_ids].logsumexp(0)) / len(token_ids)

    steered_loss = compute_loss(ReferenceDecoder(model_paths[0], str(expert), model_paths[2]), prompt, token_ids[-1:])
    end_ids = [token_ids[-1], *tokenizer.encode("\n")]
    few_shot_loss = compute_loss(ReferenceDecoder(model_paths[0]), f"Question: a\nAnswer: b\n\n{prompt}", end_ids)
    assert [result.score["proxy"], result.score["base_few_shot"]] == pytest.approx([steered_loss, few_shot_loss], 1e-4)
    assert result.proxy_against["base"]["wins"] == (result.score["proxy"] < result.score["base"])


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["Work.\n#### 5", "1,200"], "number"),
        (["Paris", "New York City"], "exact"),
        (["A long derivation, step by step.\n#### x + 1"], "exact"),
        (["card has not arrived yet", "lost or stolen card"] * 5, "exact"),
        (["find / -mtime 50", "tr -s ' ' < file | cut -f4", "pwd"], "chrf"),
        (["这家餐厅位于河边并且价格便宜"], "chrf"),
    ],
)
def test_default_metric_follows_the_answers(answers, expected):
    examples = read_examples([{"question": "q", "answer": answer} for answer in answers], "test")
    assert create_metric(None, examples, "worked").name == expected


@pytest.mark.parametrize(("answer", "count"), [("five", 1), ("600,25", 20), ("(5)", 20), ("1.200", 1)])
def test_malformed_number_is_reported_with_its_line(answer, count, model, jsonl):
    with pytest.raises(RegraftError, match="line 9: the answer"):
        evaluate(model, jsonl([*NUMBER_ROWS, *[{"question": "q", "answer": answer}] * count]))


def test_final_protocol_reads_the_first_number(steered_model):
    result = evaluate(steered_model, [row | {"answer": [2, 3]} for row in NUMBER_ROWS], protocol="final")
    assert (result.accuracy["proxy"], result.settings["max_new_tokens"]) == (1, 10)


@pytest.mark.parametrize(
    ("protocol", "plain_prompt", "expert_prompt"),
    [
        ("worked", "Question: Q\nAnswer:", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"),
        ("final", "Problem: Q\nAnswer:", "Problem: Q\nAnswer:"),
    ],
)
def test_protocol_prompts_with_a_chat_expert(protocol, plain_prompt, expert_prompt, model):
    prompt = apply_templates(model.lineup, protocol).encoder.encode_chat("Q")
    assert model.tokenizer.batch_decode(prompt.token_ids) == [plain_prompt, expert_prompt, plain_prompt]


def test_shots_never_come_from_the_test(model):
    with pytest.raises(RegraftError, match="not in the test is 0"):
        evaluate(model, NUMBER_ROWS, shots=1, shots_from=NUMBER_ROWS)


@pytest.mark.parametrize("metric", ["number", "chrf"])
def test_training_rows_get_a_notice_and_no_significance(metric, expert_flags, jsonl, cli):
    rows = [{"question": f"what is  {number}?", "answer": 5} for number in range(10)]
    command = ["proxy", "eval", jsonl(rows), *expert_flags, "--metric", metric]
    summary = cli(*command, "--json").json()
    assert summary["seen_rows"] >= 2  # 8 rows were held out
    assert [(entry["p_value"], entry.get("interval")) for entry in summary["proxy_against"].values()] == [
        (None, None)
    ] * 3
    report = cli(*command).out
    assert f"trained on {summary['seen_rows']} of these 10 rows" in report
    assert " p " not in report


def test_outputs_never_replace_inputs(expert, expert_flags, jsonl, cli):
    data = jsonl(NUMBER_ROWS)
    shots = jsonl(TEXT_ROWS, "shots.jsonl")
    for flag, path in [("--output", data), ("--output", shots), ("--html", data), ("--html", expert / "config.json")]:
        content = path.read_bytes()
        command = ["proxy", "eval", data, *expert_flags, "--shots-from", shots, flag, path, "--overwrite"]
        assert "would replace the input" in cli(*command, status=2).err
        assert path.read_bytes() == content


@pytest.mark.parametrize(("options", "config"), [(EvalOptions, EvalConfig), (CalibrationOptions, CalibrationConfig)])
def test_typed_options_match_config_fields(options, config):
    assert options.__optional_keys__ == config.model_fields.keys()
