import csv
import json
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from regraft import RegraftError
from regraft.data.columns import TEXT
from regraft.data.reader import read_records
from regraft.data.writer import make_unique_column_names, write_table

SUFFIXES = ["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "xlsx.gz", "jsonl.gz", "csv.zst"]
FORMULAS = ["=1+1", "-2+3", "@A1", "+A1*2", "@SUM(A1)", " =A1", "-cmd|' /C calc'!A0", '+"a b"&A1', "'=1"]
NON_FORMULAS = ["-5", "+1.5e3", "-", "- a list item", "@user hello", "'tis", "a=b"]


def read_fields(path):
    return [record.fields for record in read_records(path, [TEXT])]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_text_cells_round_trip(suffix, tmp_path):
    texts = ["a\r\nb\rc\nd", 'say "é"', "a\tb\nc", "007", " a ", "bell\x07\x00", "_x000D_", *FORMULAS, *NON_FORMULAS]
    rows = [{"text": "a", "note": text} for text in texts]
    write_table(tmp_path / f"a.{suffix}", lambda: rows)
    assert read_fields(tmp_path / f"a.{suffix}") == rows


@given(
    st.lists(st.lists(st.text("ab ,;\"'\n\r\t|é=-", min_size=1).filter(str.strip), min_size=2, max_size=2), min_size=1),
    st.sampled_from(["csv", "tsv"]),
)
def test_arbitrary_text_round_trips_as_delimited_text(tmp_path_factory, cells, suffix):
    path = tmp_path_factory.mktemp("round_trip") / f"a.{suffix}"
    rows = [{"text": text, "note": note} for text, note in cells]
    write_table(path, lambda: rows)
    assert read_fields(path) == rows


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_surrogate_and_empty_object_are_written(suffix, tmp_path):
    rows = [{"text": "a", "note\ud83d": "b\ud83d", "extra": {}, "nested": [{"inner": {}}]}]
    write_table(tmp_path / f"a.{suffix}", lambda: rows)
    [fields] = read_fields(tmp_path / f"a.{suffix}")
    _, note, extra, nested = fields.values()
    assert note in ("b\ud83d", r"b\ud83d")
    assert extra in ({}, "{}")
    assert nested in ([{"inner": {}}], '[{"inner": {}}]')


def test_csv_escapes_formulas_only(tmp_path):
    write_table(tmp_path / "a.csv", lambda: [{"text": text} for text in FORMULAS + NON_FORMULAS])
    with (tmp_path / "a.csv").open(newline="") as file:
        actual = [row["text"] for row in csv.DictReader(file)]
    assert actual == [f"'{text}" for text in FORMULAS] + NON_FORMULAS


def test_excel_cells_keep_exact_values(tmp_path):
    values = [1234567890123456789, 12, 0.1 + 0.2, float("nan"), "a\r\nb", "=1+1", datetime(2020, 1, 2), True]
    write_table(tmp_path / "a.xlsx", lambda: [{"value": value, "id": 1} for value in values])
    cells = [row[0] for row in openpyxl.load_workbook(tmp_path / "a.xlsx").active.iter_rows(min_row=2)]
    assert [cell.value for cell in cells] == ["1234567890123456789", 12, 0.1 + 0.2, None, *values[4:]]
    assert cells[5].data_type == "s"


def test_excel_rejects_cell_over_length_limit(tmp_path):
    with pytest.raises(RegraftError, match="row 1: Excel holds 32,767 characters in a cell, not 32,768"):
        write_table(tmp_path / "a.xlsx", lambda: [{"text": "😀" * 16_384}])


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_json_has_no_bare_nan(suffix, tmp_path):
    write_table(tmp_path / f"a.{suffix}", lambda: [{"a": float("nan"), "b": [{"c": float("-inf")}]}])
    content = json.loads((tmp_path / f"a.{suffix}").read_text())
    assert (content[0] if suffix == "json" else content) == {"a": None, "b": [{"c": None}]}


def test_parquet_input_columns_keep_types_and_values(tmp_path):
    table = pa.table(
        {
            "text": pa.array(["a", "b"], pa.large_string()),
            "small": pa.array([1, None], pa.int8()),
            "unsigned": pa.array([2**64 - 1, 0], pa.uint64()),
            "score": pa.array([0.1, 2], pa.float32()),
            "time": pa.array([1, 10**18 + 1], pa.timestamp("ns", "UTC")),
            "day": [date(2020, 1, 2), None],
            "price": pa.array([Decimal("1.50"), None], pa.decimal128(10, 2)),
            "category": pa.array(["x", "y"]).dictionary_encode(),
            "tags": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
            "empty": pa.array([None, None], pa.int16()),
        }
    )
    pq.write_table(pa.concat_tables([table] * 600), tmp_path / "input.parquet")
    write_table(tmp_path / "a.parquet", lambda: (row | {"new": 1} for row in read_fields(tmp_path / "input.parquet")))
    actual = pq.read_table(tmp_path / "a.parquet")
    assert actual.drop_columns("new").equals(pq.read_table(tmp_path / "input.parquet"))
    assert actual["new"].to_pylist() == [1] * 1200


def test_parquet_writes_mixed_types_as_text(tmp_path):
    write_table(tmp_path / "a.parquet", lambda: [{"id": 1, "n": 1}, {"id": "b", "n": 2.5, "late": [1]}])
    expected = [{"id": "1", "n": 1.0, "late": None}, {"id": "b", "n": 2.5, "late": [1]}]
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() == expected


def test_parquet_keeps_long_integer_when_later_batch_has_floats(tmp_path):
    write_table(tmp_path / "a.parquet", lambda: [{"id": 2**62 + 1}] * 4096 + [{"id": 0.5}])
    assert pq.read_table(tmp_path / "a.parquet")["id"].unique().to_pylist() == [str(2**62 + 1), "0.5"]


def test_interrupted_write_keeps_previous_file(tmp_path):
    def iter_rows():
        yield {"text": "a"}
        raise KeyboardInterrupt

    path = tmp_path / "a.jsonl"
    path.write_text("previous")
    with pytest.raises(KeyboardInterrupt):
        write_table(path, iter_rows)
    assert path.read_text() == "previous"
    assert list(tmp_path.iterdir()) == [path]


def test_new_column_names_avoid_existing_ones():
    actual = make_unique_column_names(["completion", "a", "A"], ["Completion", "completion_2"])
    assert actual == ["completion_3", "a", "A_2"]
