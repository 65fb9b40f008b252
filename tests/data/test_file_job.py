import json

import pytest

from regraft import RegraftError, Source
from regraft.data.file_job import open_file_job
from regraft.data.texts import read_texts
from regraft.storage.resumable import fill_cache

ROWS = [{"text": text, "length": "unknown"} for text in ("a", "bb", "ccc")]


def run_job(data, output, compute_length=len, overwrite=False, column_names=("length",)):
    with open_file_job(output, overwrite=overwrite, inputs=[data]) as job:
        texts = [record.values[0] for record in job.scan(read_texts(data, "test"))]
        job.add_columns(column_names)
        fill_cache(
            job.cache,
            zip(texts, texts, strict=True),
            lambda items: ((key, {"length": compute_length(text)}) for key, text in items),
        )
        job.finish(lambda: ((record, job.cache.get(record.values[0])) for record in read_texts(data, "test")), print)


def test_interrupted_job_resumes_and_removes_its_state(tmp_path):
    def interrupt_at_last_row(text):
        if text == "ccc":
            raise KeyboardInterrupt
        return len(text)

    output = tmp_path / "output.json"
    with pytest.raises(KeyboardInterrupt):
        run_job(ROWS, output, interrupt_at_last_row)
    assert not output.exists()
    run_job(ROWS, output, lambda text: -1)
    assert json.loads(output.read_text()) == [
        row | {"length_2": length} for row, length in zip(ROWS, [1, 2, -1], strict=True)
    ]
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize(
    ("rows", "column_count", "message"),
    [
        ([{"text": "a", "note": "b" * 40_000}], 1, "row 1: Excel holds 32,767 characters"),
        ([{"text": "a"}], 16_384, "16,384 columns, not 16,385"),
        ([{"text": "a"}] * 5, 1, "row 5: Excel holds at most 4 rows"),
    ],
)
def test_format_limits_are_checked_before_computing(rows, column_count, message, tmp_path, monkeypatch):
    monkeypatch.setattr("regraft.data.formats.excel.MAX_ROWS", 5)
    with pytest.raises(RegraftError, match=message):
        run_job(rows, tmp_path / "a.xlsx", pytest.fail, column_names=list(map(str, range(column_count))))
    assert not list(tmp_path.iterdir())


def test_output_equal_to_input_is_refused(jsonl):
    path = jsonl(ROWS)
    with pytest.raises(RegraftError, match="would replace the input"):
        run_job(Source(location=path, limit=1), path, overwrite=True)
    assert len(path.read_text().splitlines()) == 3
