import bz2
import csv
import gzip
import json
import lzma
import pickle
import time
import zipfile
from compression import zstd

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from regraft import RegraftError, Source
from regraft.data.columns import ANSWER, HISTORY, LABEL, PROMPT, SYSTEM, TEXT, TOOLS, TextPair
from regraft.data.reader import read_records
from regraft.data.texts import load_texts

EXPECTED_VALUES = [["One, two; three?", "6"], ['Say "é"\ntwice', "007"]]
ROWS = [{"question": question, "answer": answer} for question, answer in EXPECTED_VALUES]
BODY = '"One, two; three?"{0}6\n"Say ""é""\ntwice"{0}007\n'
CSV = "question,answer\n" + BODY.format(",")
TSV = "prompt\tcompletion\n" + BODY.format("\t")


def read_values(path, roles=(PROMPT, ANSWER), **options):
    return [record.values for record in read_records(Source(location=path, **options), roles)]


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", "Question;ANSWER\n" + BODY.format(";")),
        ("a.csv", "question, answer\n" + BODY.format(", ")),
        ("a.csv", "sep=|\n question | answer\n" + BODY.format("|")),
        ("a.csv", "My questions,\n\n" + CSV + ",\n\nquestion,answer\n"),
        ("a.csv", "Questions\nquestion,answer,\n" + BODY.format(",")),
        ("a.csv", "text,label\n" + BODY.format(",")),
        ("a.tsv", TSV),
        ("a.txt", TSV),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.csv.bz2", bz2.compress(CSV.encode())),
        ("a.csv.xz", lzma.compress(CSV.encode())),
        ("a.tsv.zst", zstd.compress(TSV.encode())),
    ],
)
def test_file_variant_gives_same_values(name, content, write_file):
    assert read_values(write_file(name, content)) == EXPECTED_VALUES


@pytest.mark.parametrize("encoding", ["utf-8", "UTF8", "utf-16-le"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.json", json.dumps(ROWS))])
def test_byte_order_mark_is_skipped_with_explicit_encoding(name, text, encoding, write_file):
    assert read_values(write_file(name, f"\ufeff{text}".encode(encoding)), encoding=encoding) == EXPECTED_VALUES


@pytest.mark.parametrize(
    "texts",
    [
        ['"Great film', "dull", 'a screen of 5"', "fine"],
        ['"Great" film', '"Quoted"', "dull"],
        ["dull", '"never closed', "fine"],
        ["dull"] * 40 + ['"Great film', 'a screen of 5"'],
    ],
)
@pytest.mark.parametrize("line_format", ["{text}\t{label}\n", "{label}\t{text}\n", "{text}\n"])
def test_unquoted_tsv_keeps_every_row(texts, line_format, write_file):
    lines = [line_format.format(text=text, label="label" if text == "text" else "x") for text in ["text", *texts]]
    assert read_values(write_file("a.tsv", "".join(lines)), [TEXT]) == [[text] for text in texts]


@pytest.mark.parametrize(
    "texts",
    [
        ["Hello, you", "a; b"],
        ["good", "Bad, comment", "fine"],
        ["Bad, comment", "good, very"],
        ["good", "bad,text", "fine"],
        ["good", "text", "review"],
        ["good", "", "comment", "fine"],
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_single_column_file_keeps_every_row(name, texts, write_file):
    path = write_file(name, "\n".join(["text", *texts]))
    assert read_values(path, [TEXT]) == [[text] for text in texts if text]


@pytest.mark.parametrize(
    "content", ["words\nhello\nquestion\nbye", "words\nhello, question\nbye", "words\n\nquery\n\nbye"]
)
def test_data_row_is_not_taken_for_header(content, write_file):
    with pytest.raises(RegraftError, match="no prompt column among 'words'"):
        read_values(write_file("a.csv", content), [PROMPT])


@pytest.mark.parametrize(
    "content", ["Questions\nquestion,id\nq,1\n", "Export of May\n\nquestion\nq\n", "sep=,\nquestion\nq"]
)
def test_title_above_header_is_skipped(content, write_file):
    assert read_values(write_file("a.csv", content), [PROMPT]) == [["q"]]


def test_plain_text_has_one_row_per_line(write_file):
    path = write_file("a.txt", 'question\n\n"Hello", you\ntab\tinside\n')
    assert read_values(path, [PROMPT]) == [["question"], ['"Hello", you'], ["tab\tinside"]]


def test_columns_are_selected_by_number_join_and_path(write_file):
    path = write_file("a.csv", "x,title,body\n")
    assert read_values(path, header=False, columns={"prompt": "2+3", "answer": "1"}) == [["title\n\nbody", "x"]]
    path = write_file("a.jsonl", '{"Body": "q", "gold": [{"text": 18.0}]}')
    assert read_values(path, columns={"prompt": "body", "answer": "gold.0.text"}) == [["q", "18"]]
    path = write_file("b.jsonl", '{"instruction": "Sort", "input": "b a", "output": "a b"}')
    assert read_values(path) == [["Sort\n\nb a", "a b"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"conversations": [{"from": "human", "value": "Hi"}]}'),
        ("a.csv", 'Messages\n"[{""Role"": ""User"", ""content"": ""Hi""}]"'),
    ],
)
def test_message_keys_and_roles_are_normalized(name, content, write_file):
    assert read_values(write_file(name, content), [PROMPT]) == [[[{"role": "user", "content": "Hi"}]]]


def test_messages_keep_every_field():
    messages = [
        {"role": "user", "name": "ann", "content": [{"type": "text", "text": "2+2?"}]},
        {"role": "assistant", "content": None, "weight": 0, "reasoning_content": "Add.", "tool_calls": [{"id": "1"}]},
        {"role": "tool", "content": "4", "tool_call_id": "1", "customField": 1},
    ]
    [record] = read_records([{"messages": messages}], [PROMPT])
    assert record.values == [messages]


def test_system_history_and_tools_are_optional():
    rows = [
        {"query": "q", "system": "Be brief.", "history": [["a", "b"]], "tools": '[{"name": "add"}]'},
        {"query": "r"},
    ]
    history = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    actual = [record.values for record in read_records(rows, [PROMPT, SYSTEM, HISTORY, TOOLS])]
    assert actual == [["q", "Be brief.", history, [{"name": "add"}]], ["r", None, None, None]]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"text": "a", "text_pair": "b"}, {}),
        ({"Premise": "a", "Hypothesis": "b"}, {}),
        ({"premise": "a", "hypothesis": "b"}, {"text": "premise+hypothesis"}),
        ({"premise": "a", "hypothesis": "b"}, {"text_pair": "hypothesis"}),
        ({"question": "a", "sentence": "b"}, {"text": "question", "text_pair": "sentence"}),
    ],
)
def test_sentence_pair_columns_give_text_pair(row, columns):
    [text] = pickle.loads(pickle.dumps(load_texts(Source(table=[row], columns=columns))))
    assert (text.first, text.second) == ("a", "b")


def test_other_joined_columns_are_not_a_pair():
    [text] = load_texts(Source(table=[{"title": "a", "body": "b"}], columns={"text": "title+body"}))
    assert text == "a\n\nb"
    assert not isinstance(text, TextPair)


@pytest.mark.parametrize(
    "convert",
    [
        list,
        iter,
        pd.DataFrame,
        pa.Table.from_pylist,
        lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
        lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    ],
)
def test_in_memory_table_gives_same_values_as_file(convert):
    assert [record.values for record in read_records(convert(ROWS), [PROMPT, ANSWER])] == EXPECTED_VALUES


def test_dataframe_keeps_large_integers_and_nested_values():
    messages = [{"role": "user", "content": "Hi"}]
    dataframe = pa.table({"messages": [messages], "id": [2**62 + 1], "score": [float("nan")]}).to_pandas()
    [record] = read_records(dataframe, [PROMPT])
    assert record.fields == {"messages": messages, "id": 2**62 + 1, "score": None}


def test_dataset_class_labels_become_names():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    [record] = read_records(datasets.Dataset.from_list([{"text": "a", "label": 1}], features), [TEXT, LABEL])
    assert record.values == ["a", "yes"]


def test_load_texts_returns_one_text_per_row():
    assert load_texts(pd.DataFrame({"id": [1, 2, 3], "review": ["a", "b", "c"]})) == ["a", "b", "c"]
    assert load_texts(pd.Series(["a", ""])) == ["a", ""]
    with pytest.raises(RegraftError, match="the DataFrame, row 2: the text is empty"):
        load_texts(pd.DataFrame({"text": ["a", None]}))


def test_excel_sheet_and_header_are_found(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Data")
    for row in (["Title"], [], ["Question", "Answer"], ["q", 18], [], ["r", 2.5]):
        sheet.append(row)
    workbook.save(path)
    assert read_values(path) == [["q", "18"], ["r", "2.5"]]
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(RegraftError, match="`sheet`"):
        read_values(path)


def test_zip_with_several_members_requires_a_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("one.csv", CSV)
        archive.writestr("two.csv", "")
    with pytest.raises(RegraftError, match="Name one"):
        read_values(tmp_path / "a.zip")
    assert read_values(tmp_path / "a.zip" / "one.csv") == EXPECTED_VALUES


def test_dataset_directory_is_read_by_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    directory = tmp_path / "dataset"
    directory.mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS), directory / "train.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS[1:]), directory / "test.parquet")
    assert read_values(directory) == EXPECTED_VALUES
    assert read_values(directory, split="test") == EXPECTED_VALUES[1:]
    with pytest.raises(RegraftError, match="`split`"):
        read_values(directory, split="dev")


def test_hub_name_is_loaded_with_datasets(monkeypatch):
    tables = {("owner/set", "main", "test"): datasets.Dataset.from_list(ROWS)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: tables[name, config, split])
    assert read_values("owner/set", config="main", split="test") == EXPECTED_VALUES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "q,1,200\n", "line 5: more cells"),
        ("a.csv", CSV + "q,\n", "line 5: the answer is empty"),
        ("a.csv", CSV + '"open,1\nq,2\n', "line 5: unexpected end"),
        ("a.tsv", TSV + '"open\t1\n', "line 3: .* mixes quoted cells"),
        ("a.txt", "x\ty\na\tb\n", "no prompt column among 'x', 'y'"),
        ("a.csv", "question,prompt,answer\na,b,c\n", "could each be the prompt"),
        ("a.csv", "question,answer,answer\na,b,c\n", "two columns"),
        ("a.csv", "x,y\na,b\n", "no prompt column among 'x', 'y'"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.json", "", "no rows"),
        ("a.jsonl", json.dumps(ROWS), "holds a JSON array"),
        ("a.tsv", 'question\tanswer\tnote\n"a\t1\nb"\t2\n', "line 2: 2 of 3 cells"),
        ("a.csv", CSV.encode("cp1252"), "`encoding="),
        ("a.csv", CSV.encode("utf-16-le"), "`encoding="),
        ("a.jsonl", json.dumps(ROWS[0]) + "\n{oops\n", "line 2: not JSON"),
        ("a.jsonl", '{"question": {"a": 1}, "answer": 1}', "line 1: 'question' holds a dict"),
        ("a.jsonl", '{"messages": [{"content": "a"}], "answer": 1}', "line 1: a message has no 'role'"),
        ("a.csv.gz", "not gzip", "Can't read"),
        ("a.pkl", "", "no known format"),
    ],
)
def test_invalid_file_error_names_cause(name, content, message, write_file):
    with pytest.raises(RegraftError, match=message):
        read_values(write_file(name, content))


def test_long_cell_leaves_csv_field_size_limit_unchanged(write_file):
    limit = csv.field_size_limit()
    text = "a" * (limit + 1)
    records = read_records(write_file("a.csv", f"text,id\n{text},1\nb,2\n"), [TEXT])
    assert next(records).values == [text]
    assert csv.field_size_limit() == limit


def test_wide_table_is_read_in_linear_time(write_file):
    names = ["text", *(f"column {index}" for index in range(2000))]
    path = write_file("a.csv", "".join(",".join(f"{name}{row or ''}" for name in names) + "\n" for row in range(51)))
    start_time = time.process_time()
    assert len(load_texts(path)) == 50
    assert time.process_time() - start_time < 3  # a quadratic header search takes over 10 s
