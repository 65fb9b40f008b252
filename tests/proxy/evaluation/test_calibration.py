import json
import shutil

import pytest
import torch
from fixtures.tiny_models import ReferenceDecoder, make_model

from regraft import ProxyModel, calibrate, evaluate
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.evaluation import calibration
from regraft.proxy.evaluation.recipe_search import BASELINE_NAMES, Candidate, select_by_loss
from regraft.proxy.evaluation.weight_fitting import SAMPLE_SIZE, LogitSample
from regraft.proxy.model import get_runtime
from regraft.proxy.recipe import Recipe

ROWS = [{"question": f"Why {number}?", "answer": f"So {number} it is not."} for number in range(10)]
SHOTS = (("What is secret?", "It is hidden."),)


def sample_logits(logprobs, targets):
    """Return a `LogitSample` with independent noise at each position."""
    generator = torch.Generator().manual_seed(1)
    no_separator = torch.tensor([-1])
    samples = []
    for index in range(len(targets)):
        noise = 1 - torch.rand(logprobs.shape[1], generator=generator)
        samples.append(LogitSample.from_logprobs(logprobs[[index]], targets[[index]], no_separator, index, noise))
    return LogitSample.concatenate(samples)


def save_few_shot_recipe(ensemble, **options):
    winner = Candidate("three_weights_few_shot", (0.5, 0.7, -0.2), 1, 1.0)
    zero_shot_winner = Candidate("two_weights", (0.3, 0.9, 0.0), 0, 2.0)
    trial = calibration.Trial([0.4], None, 3.0)
    candidates = [winner, zero_shot_winner]
    result = calibration.Calibration("likelihood", "loss", 2, [trial], trial, candidates, *candidates, SHOTS)
    assert result.save(ensemble, **options)


def test_fit_recovers_known_weights_from_sampled_vocabulary():
    generator = torch.Generator().manual_seed(0)
    shape = (600, 4 * SAMPLE_SIZE)
    logits = 1.5 * torch.randn(*shape, 1, generator=generator) + 1.5 * torch.randn(*shape, 3, generator=generator)
    logits[:, 7] = -torch.inf  # a masked token
    true_weights = (0.4, 0.9, -0.3)
    true_logprobs = (logits.nan_to_num(neginf=-1e4) @ torch.tensor(true_weights)).log_softmax(1)
    targets = torch.multinomial(true_logprobs.exp(), 1, generator=generator)
    sample = sample_logits(logits.log_softmax(1), targets[:, 0])
    assert sample.logprobs.shape == (600, SAMPLE_SIZE, 3)
    exact_loss = -float(true_logprobs.gather(1, targets).sum())
    assert sample.compute_loss(true_weights, accepts_separator=False) == pytest.approx(exact_loss, rel=1e-3)
    assert sample.fit_weights((1.0, 0.5, -0.5), accepts_separator=False) == pytest.approx(true_weights, abs=0.08)
    assert sample.fit_weights((0.5, 0.5, 0.0), accepts_separator=False)[2] == 0


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ({"expert": 2.0, "base_few_shot": 1.5, "two_weights": 1.401, "three_weights": 1.4}, "two_weights"),
        ({"expert": 2.0, "base_few_shot": 1.5, "two_weights": 1.45, "three_weights": 1.4}, "three_weights"),
        ({"expert": 1.402, "base_few_shot": 1.401, "three_weights": 1.4}, "base_few_shot"),
    ],
)
def test_selection_prefers_fewer_models_but_never_loses_to_a_baseline(losses, expected):
    candidates = [Candidate(name, (1.0, 0.0, 0.0), 0, loss) for name, loss in losses.items()]
    assert select_by_loss(candidates).name == expected


def test_trials_equal_reference_decoder_on_the_prompts_of_eval(model_paths):
    model = ProxyModel.from_pretrained(model_paths[0], model_paths[2], model_paths[0], dtype="float32")
    result = calibrate(model, [{"question": "Why?", "answer": "the lazy dog"}], alphas=[0, 0.5, 2])
    token_ids = [*model.tokenizer.encode(" the lazy dog"), model.tokenizer.eos_token_id]
    for trial in result.trials:
        decoder = ReferenceDecoder(model_paths[0], model_paths[2], weights=(1 - trial.alpha[0], trial.alpha[0]))
        losses = [
            -decoder.compute_logits("Question: Why?\nAnswer:", token_ids[:index]).log_softmax(0)[token_id]
            for index, token_id in enumerate(token_ids)
        ]
        assert trial.value == pytest.approx(float(torch.stack(losses).mean()), abs=1e-3)
    assert result.best.value == min(trial.value for trial in result.trials)


def test_baselines_equal_eval_loss_and_the_saved_recipe_is_no_worse(model_paths, expert):
    model = ProxyModel.from_pretrained(model_paths[0], expert, dtype="float32")
    result = calibrate(model, ROWS, shots=2)
    assert result.save(model.lineup)
    calibrated_model = ProxyModel.from_pretrained(model_paths[0], expert, dtype="float32")
    assert calibrated_model.lineup.recipe == result.recipe
    scores = evaluate(calibrated_model, ROWS, metric="loss", shots=2).score
    losses = {candidate.name: candidate.value for candidate in result.candidates}
    for name in BASELINE_NAMES:
        assert losses[name] == pytest.approx(scores[name], rel=1e-4)
    # `scores` is in sample, and the cross-validated loss is not.
    assert scores["proxy"] < result.winner.value < min(losses[name] for name in BASELINE_NAMES)


def test_recipe_always_has_a_positive_weight(model):
    # Random models are worse than the uniform distribution, so their maximum-likelihood weights are 0.
    rows = [
        {"question": f"What is {number}?", "answer": f"the dog runs home {number % 3} times"} for number in range(12)
    ]
    result = calibrate(model, rows)
    assert all(max(candidate.weights) > 0 for candidate in result.candidates)
    assert all(candidate.weights[0] > 0 for candidate in result.candidates if candidate.shots)
    assert "base_scaled" not in [candidate.name for candidate in result.candidates]


def test_drafting_is_exact_and_saves_steps_with_a_few_shot_recipe(model_paths, expert):
    save_few_shot_recipe(Ensemble.from_names(model_paths[0], expert))
    model = ProxyModel.from_pretrained(model_paths[0], expert, dtype="float32")
    scheduler = get_runtime(model).engine.scheduler
    drafted = model.chat("What is 70?", max_new_tokens=20)
    drafted_step_count = scheduler.step_count
    assert model.chat("What is 70?", max_new_tokens=20, draft=False) == drafted
    assert drafted_step_count < scheduler.step_count - drafted_step_count


def test_development_rows_that_become_shots_score_no_candidate(model):
    result = calibrate(model, ROWS)
    shot_questions = {question for question, _ in result.shots}
    assert (result.rows, len(shot_questions)) == (10, 2)
    other_rows = [row for row in ROWS if row["question"] not in shot_questions]
    expected = {candidate.name: candidate.value for candidate in calibrate(model, other_rows, shots=0).candidates}
    actual = {candidate.name: candidate.value for candidate in result.candidates}
    assert actual["published"] == pytest.approx(expected["published"], rel=1e-5)


@pytest.mark.parametrize("by", ["likelihood", "accuracy"])
def test_alphas_selects_and_saves_the_published_formula(by, model_paths, expert, expert_flags, cli):
    save_few_shot_recipe(Ensemble.from_names(model_paths[0], expert))
    command = ["proxy", "calibrate", *expert_flags, "--by", by, "--alphas", "0,1.25"]
    assert "not saved" in cli(*command, "--no-save").out
    output = cli(*command, "--json", "--limit", 3).json()
    assert (output["alpha"], output["rows"], output["saved"]) == (1.25, 3, True)
    ensemble = Ensemble.from_names(model_paths[0], expert)
    assert (ensemble.alpha, ensemble.recipe) == ([1.25], Recipe((1, 1.25, -1.25)))


def test_expert_alone_wins_by_accuracy_and_the_base_is_not_run(model_paths, expert, expert_flags, cli, monkeypatch):
    assert "The expert alone wins on 8 rows" in cli("proxy", "calibrate", *expert_flags, "--by", "accuracy").out
    model = ProxyModel.from_pretrained(model_paths[0], expert, dtype="float32")
    base_runner = get_runtime(model).runners[model.lineup.base]
    monkeypatch.setattr(base_runner, "execute_model", lambda _: pytest.fail("the base ran"))
    assert model.chat("What is 70?").text == "So 2 it is.\n#### 5"


def test_tie_saves_nothing(expert, expert_flags, jsonl, cli):
    metadata = (expert / "regraft.json").read_bytes()
    data = jsonl([{"question": "What is 70?", "answer": 987654}])
    output = cli("proxy", "calibrate", data, *expert_flags, "--by", "accuracy", "--json").json()
    assert (output["tie"], output["saved"]) == (True, False)
    assert (expert / "regraft.json").read_bytes() == metadata


def test_shots_stay_on_this_machine_unless_saved(model_paths, expert, tmp_path):
    base = model_paths[0]
    few_shot_recipe = Recipe((0.3, 0.9, 0.0), (0.5, 0.7, -0.2), SHOTS)
    save_few_shot_recipe(Ensemble.from_names(base, expert))
    assert "secret" not in (expert / "regraft.json").read_text()
    assert Ensemble.from_names(base, expert).recipe == few_shot_recipe
    assert Ensemble.from_names(base, expert, alpha=1).recipe is None

    (tmp_path / "cache" / "training-rows.sqlite").unlink()
    assert Ensemble.from_names(base, expert).recipe == Recipe((0.3, 0.9, 0.0))
    save_few_shot_recipe(Ensemble.from_names(base, expert), save_shots=True)
    assert Ensemble.from_names(base, expert).recipe == few_shot_recipe


def test_eval_uses_the_recipe_shots_unless_shots_is_zero(model_paths, expert):
    save_few_shot_recipe(Ensemble.from_names(model_paths[0], expert))
    model = ProxyModel.from_pretrained(model_paths[0], expert, dtype="float32")
    summary = evaluate(model, ROWS[:1], metric="loss").summary()
    assert (summary["shots"], summary["proxy_shots"], summary["weights"]) == (1, 1, [0.5, 0.7, -0.2])
    summary = evaluate(model, ROWS[:1], metric="loss", shots=0).summary()
    assert (summary["shots"], summary["proxy_shots"], summary["weights"]) == (0, 0, [0.3, 0.9, 0])


def test_each_base_keeps_its_recipe_wherever_it_moves(model_paths, expert, tmp_path):
    save_few_shot_recipe(Ensemble.from_names(model_paths[0], expert))
    other_base = make_model(tmp_path / "other", seed=3)
    ensemble = Ensemble.from_names(other_base, expert)
    assert ensemble.recipe is None
    calibrate(ensemble, alphas=[2]).save(ensemble)
    moved_base = shutil.copytree(model_paths[0], tmp_path / "moved" / "base")
    assert Ensemble.from_names(moved_base, expert).recipe.shots == SHOTS
    assert Ensemble.from_names(other_base, expert).recipe.weights == (1, 2, -2)
    assert str(tmp_path) not in (expert / "regraft.json").read_text()
    assert json.loads((expert / "regraft.json").read_text())["version"] == 2


def test_saving_converts_an_absolute_parent_path(model_paths, expert):
    path = expert / "regraft.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 1, "parent": model_paths[2]}))
    save_few_shot_recipe(Ensemble.from_names(model_paths[0], expert))
    assert json.loads(path.read_text())["parent"].startswith("../")
    assert Ensemble.from_names(model_paths[0], expert).pairs[0].anti_expert.directory.samefile(model_paths[2])
