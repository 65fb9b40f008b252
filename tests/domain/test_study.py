import json
from pathlib import Path

import pytest
from fixtures.tiny_encoders import make_parent, make_rows

from regraft import adapt
from regraft.domain import study
from regraft.domain.self_training.config import AdaptConfig
from regraft.domain.study_config import StudyConfig

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
CONFIG_TEMPLATE = """
model = "{model}"
source = "source.json"
targets = "domains"
domains = {domains}
teacher = "none"
[training]
source = {{ learning_rate = 0.005, batch_rows = 8, epochs = 3 }}
in-domain = {{ epochs = 1 }}
"""


def fail_on_call(*arguments, **options):
    pytest.fail("the study did work that it should have skipped")


def test_study_fills_every_cell_and_reuses_cached_work(cli, tmp_path, monkeypatch):
    (tmp_path / "source.json").write_text(json.dumps(make_rows(200)))
    for seed, name in enumerate(["kitchen_&_<b>", "small"], 1):
        domain_directory = tmp_path / "domains" / name
        domain_directory.mkdir(parents=True)
        (domain_directory / "train.json").write_text(json.dumps(make_rows(60 // seed, seed)))
        (domain_directory / "test.json").write_text(json.dumps(make_rows(12, seed + 5)))
    (tmp_path / "domains" / "small" / "test.json").write_text(json.dumps(make_rows(12)))  # rows of the source
    parent = make_parent(tmp_path / "parent")
    config_path = tmp_path / "study.toml"
    config_path.write_text(CONFIG_TEMPLATE.format(model=parent, domains='["kitchen", "small"]'))
    output_directory = tmp_path / "output"
    command = ["domain", "study", config_path, "--output", output_directory, "--dtype", "float32"]

    teachers = set()

    def record_teacher(classifier, texts, **options):
        teachers.add((options["method"], options.get("teacher")))
        return adapt(classifier, texts, **options)

    monkeypatch.setattr(study, "adapt", record_teacher)
    result = cli(*command, "--json").json()
    assert teachers == {("mlm-embeddings", None), ("mlm-overlay", None), ("self-train", "none")}
    assert [len(by_domain) for cells in result["cells"].values() for by_domain in cells.values()] == [2] * 11
    assert result["cells"]["source"]["own"]["small"]["accuracy"] == 1
    assert result["cells"]["source"]["mlm-overlay"]["small"]["before"]["accuracy"] == 1
    assert result["cells"]["source"]["mlm-overlay"]["small"]["seen_labels"] == 12
    assert result["cells"]["source"]["mlm-overlay"]["small"]["paired"]["p_value"] is None
    assert result == json.loads((output_directory / "results.json").read_text())
    page = (output_directory / "report.html").read_text(encoding="utf-8")
    assert page.count("<circle") == 22
    assert "_<b>" not in page

    for function_name in ("train_classifier", "adapt", "map_across_ranks"):
        monkeypatch.setattr(study, function_name, fail_on_call)
    assert "frozen embeddings" in cli(*command, "--overwrite").out
    config_path.write_text(CONFIG_TEMPLATE.format(model=parent, domains=1))
    with monkeypatch.context() as patch:
        patch.setattr(study.Study, "run", fail_on_call)
        assert "--overwrite" in cli(*command, status=2).err
    assert cli(*command, "--json", "--overwrite").json()["domains"] == ["kitchen_&_<b>"]


@pytest.mark.parametrize("name", ["study-small", "study-published"])
def test_example_configs_are_valid(name):
    config = StudyConfig.from_file(EXAMPLES_DIRECTORY / f"{name}.toml")
    assert len(config.domains) == 5
    assert all(AdaptConfig(**options).epochs == 5 for options in config.training.values())
