import zipfile

import pytest

from regraft import RegraftError, Source
from regraft.data.texts import read_texts

TWEET = '"{}","1467810369","Mon Apr 06 22:19:45 PDT 2009","NO_QUERY","user","{}"\n'
TWEETS = "".join(TWEET.format(label, f"café, {label} {index}") for label in (0, 2, 4) for index in range(20))


def read_values(path, labeled=True, split="train", **options):
    return [record.values for record in read_texts(Source(location=path, **options), split, labeled)]


def format_review(text, rating=5):
    prefix = f"<review>\n<product_name>\nSalt & pepper\n</product_name>\n<rating>\n{rating}.0\n</rating>\n"
    content = text if isinstance(text, bytes) else text.encode()
    return prefix.encode() + b"<review_text>\n" + content + b"\n</review_text>\n</review>\n"


@pytest.mark.parametrize("separator", [";", "\t"])
def test_sentiment140_exported_by_spreadsheet(separator, tmp_path):
    line = TWEET.format("4.0", "it\u2019s fine").replace('"', "").replace(",", separator)
    (tmp_path / "tweets.csv").write_text(line * 2, encoding="utf-8")
    assert read_values(tmp_path / "tweets.csv", encoding="utf-8") == [["it\u2019s fine", "positive"]] * 2


def test_sentiment140_file_and_zip_give_same_rows(tmp_path):
    path = tmp_path / "tweets.csv"
    path.write_text(TWEETS, encoding="latin-1")
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.write(path, "training.1600000.processed.noemoticon.csv")
        archive.writestr("testdata.manual.2009.06.14.csv", TWEET.format(4, "only"))
    rows = read_values(path)
    assert len(rows) == 40
    assert [rows[0], rows[-1]] == [["café, 0 0", "negative"], ["café, 4 19", "positive"]]
    assert read_values(tmp_path / "data.zip") == rows
    assert read_values(tmp_path / "data.zip", split="test") == [["only", "positive"]]
    assert len(read_values(path, labeled=False)) == 60
    assert {label for _, label in read_values(path, limit=10)} == {"negative", "positive"}


@pytest.mark.parametrize("header", ["target,ids,date,flag,user,text\n", "Tweets\n\nTarget,IDs,date,flag,user,text\n"])
def test_sentiment140_with_header(header, tmp_path):
    (tmp_path / "a.csv").write_text(header + TWEET.format(4, "café"), encoding="utf-8-sig")
    assert read_values(tmp_path / "a.csv") == [["café", "positive"]]


def test_blitzer_markup_is_decoded_and_filtered(tmp_path):
    texts = [
        "AT&T &amp; R&copy &quot;ok&quot; 1 < 2",
        "a control\x1a byte",
        "café in UTF-8",
        "café in Latin-1".encode("latin-1"),
    ]
    filtered = format_review("three stars, so-so", 3) + format_review("too short") + format_review("A CONTROL  byte")
    (tmp_path / "all.review").write_bytes(b"".join(format_review(text, 1) for text in texts) + filtered)
    (tmp_path / "positive.review").write_bytes(format_review("not read beside all.review"))
    expected = ['AT&T & R&copy "ok" 1 < 2', "a control byte", "café in UTF-8", "café in Latin-1"]
    assert read_values(tmp_path, split="all") == [[text, "negative"] for text in expected]


def test_blitzer_split_is_balanced_seeded_and_disjoint(tmp_path):
    positive_reviews = [format_review(f"a good one, {index % 60}") for index in range(90)]
    negative_reviews = [format_review(f"a bad one, {index}", 2) for index in range(40)]
    (tmp_path / "positive.review").write_bytes(b"".join(positive_reviews))
    (tmp_path / "negative.review").write_bytes(b"".join(negative_reviews))
    train_rows = read_values(tmp_path)
    test_rows = read_values(tmp_path, split="test")
    assert [[label for _, label in rows].count("positive") for rows in (train_rows, test_rows)] == [30, 10]
    assert len({text for text, _ in train_rows + test_rows}) == len(train_rows + test_rows) == 80
    assert read_values(tmp_path) == train_rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_review("a whole review") + format_review("half of one")[:-30], "middle of a review"),
        (format_review("the first review")[:-10] + format_review("the second review"), "closing tag"),
        (b"", "holds no"),
    ],
)
def test_corrupt_review_file_is_rejected(content, message, tmp_path):
    (tmp_path / "all.review").write_bytes(content)
    with pytest.raises(RegraftError, match=message):
        read_values(tmp_path)


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_review_file_with_other_line_ends_and_uppercase_name(line_end, tmp_path):
    (tmp_path / "ALL.REVIEW").write_bytes(format_review("one line\nand another").replace(b"\n", line_end))
    assert read_values(tmp_path / "ALL.REVIEW") == [["one line\nand another", "positive"]]
