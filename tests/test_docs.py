"""The guides' commands and snippets run as written, with tiny models in place of the real ones."""

import io
import re
import shlex
import shutil
from pathlib import Path

import pytest
from fixtures.tiny_encoders import make_parent, make_rows

from regraft.data.writer import write_table

ROOT = Path(__file__).parents[1]
SKIPPED_COMMANDS = ("regraft serve", "regraft domain study")  # they have their own tests
GENERATING_COMMANDS = ("regraft proxy eval", "regraft proxy explain")
TEXTS = [row["text"] for row in make_rows(20)]


def write_input_files():
    questions = [
        {"question": f"What is {number}?", "answer": f"It is {number}.\n#### {number}"} for number in range(74)
    ]
    rows_by_file = {
        "train.jsonl": questions[4:],
        "test.jsonl": questions[:4],
        "questions.csv": questions[:2],
        "tweets.csv": make_rows(60),
        "kitchen-test.csv": make_rows(9),
    }
    for name, rows in rows_by_file.items():
        write_table(Path(name), rows.__iter__)
    Path("kitchen.txt").write_text("\n".join(TEXTS))


def replace_model_names(text, model_paths, directory):
    base, expert, anti_expert = model_paths
    instruct_directory = shutil.copytree(expert, directory / "instruct")
    (instruct_directory / "README.md").write_text(f"---\nbase_model: {anti_expert}\n---\n")
    paths_by_pattern = {
        r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct|\bEXPERT\b": instruct_directory,
        r"HuggingFaceTB/SmolLM2-1.7B|\$?\bBASE\b": base,
        "HuggingFaceTB/SmolLM2-135M": anti_expert,
        "distilbert/distilbert-base-uncased": make_parent(directory / "parent"),
    }
    for pattern, path in paths_by_pattern.items():
        text = re.sub(pattern, str(path), text)
    return text


@pytest.mark.parametrize("page", ["README.md", "docs/proxy.md", "docs/experts.md", "docs/domain.md"])
def test_page_examples_run(page, model_paths, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    write_input_files()
    text = (ROOT / page).read_text(encoding="utf-8").replace("\\\n", " ")
    text = replace_model_names(text, model_paths, tmp_path)

    example_count = 0
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            shutil.rmtree("runs/gsm", ignore_errors=True)  # the snippet trains it again
            exec(block, {"texts": TEXTS})
            example_count += 1
            continue
        for line in block.splitlines():
            if line.startswith("regraft ") and not line.startswith(SKIPPED_COMMANDS):
                token_limit = ["--max-new-tokens", 8] if line.startswith(GENERATING_COMMANDS) else []
                cli(*shlex.split(line, comments=True)[1:], *token_limit)
                example_count += 1
    assert example_count >= 4


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
