"""The Multi-Domain Sentiment reviews (Blitzer, Dredze and Pereira 2007), with the published filtering and split.

The files resemble XML, but have no root element, bare ampersands, control bytes and mixed encodings, so XML parsers
reject them.
"""

import html
import logging
import random
import re
from collections.abc import Iterator
from pathlib import Path

from regraft.data.normalization import normalize_text
from regraft.data.reader import Record
from regraft.errors import RegraftError

log = logging.getLogger(__name__)

_LABEL_BY_RATING = {1: "negative", 2: "negative", 4: "positive", 5: "positive"}
_MIN_TEXT_LENGTH = 11
_MAX_TEST_ROWS = 1000
_REVIEW = re.compile(r"<rating>\s*(\d)(?:\.0)?\s*</rating>.*?<review_text>(.*)</review_text>", re.DOTALL)
_ENTITY = re.compile(r"&(?:#\d+|#x[0-9a-fA-F]+|\w+);")  # html.unescape alone would also convert "R&copy"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")


def find_review_files(path: Path) -> list[Path]:
    """Return the .review files at or in `path`. all.review contains the others, so it is returned alone."""
    candidates = [path, *sorted(path.glob("*"))]
    files = [file for file in candidates if file.suffix.lower() == ".review" and file.is_file()]
    return [file for file in files if file.stem.lower() == "all"] or files


def read_blitzer(path: Path, split: str) -> list[Record]:
    """Return every distinct review for the split "all", or a seeded, class-balanced "train" or "test" split."""
    if split not in ("train", "test", "all"):
        raise RegraftError(f"The splits of {path} are train, test and all, not {split!r}.")
    records = _read_distinct_reviews(path)
    if split == "all":
        return list(records.values())
    sorted_records = [records[key] for key in sorted(records)]
    negative = [record for record in sorted_records if record.values[1] == "negative"]
    positive = [record for record in sorted_records if record.values[1] == "positive"]
    class_size = min(len(negative), len(positive))
    if not class_size:
        raise RegraftError(f'{path} lacks positive or negative reviews, so it can\'t be balanced. Use `split="all"`.')
    rng = random.Random(0)
    pairs = zip(rng.sample(negative, class_size), rng.sample(positive, class_size), strict=True)
    balanced = [record for pair in pairs for record in pair]
    test_size = min(_MAX_TEST_ROWS, len(balanced) // 4)
    return balanced[:test_size] if split == "test" else balanced[test_size:]


def _read_distinct_reviews(path: Path) -> dict[str, Record]:
    records: dict[str, Record] = {}
    review_count = 0
    for file in find_review_files(path):
        for text, rating, location in _iter_reviews(file):
            review_count += 1
            label = _LABEL_BY_RATING.get(rating)
            if label and len(text) >= _MIN_TEXT_LENGTH:
                records.setdefault(
                    normalize_text(text), Record([text, label], {"text": text, "label": label}, location)
                )
    log.info(
        "%s: %d of %d reviews remain after removing duplicate, three-star and very short ones.",
        path,
        len(records),
        review_count,
    )
    return records


def _iter_reviews(file: Path) -> Iterator[tuple[str, int, str]]:
    """Yield the text, the rating and the location of each review."""
    lines: list[str] = []
    location = None
    with file.open(encoding="latin-1") as stream:  # preserves the bytes, since the encoding varies between reviews
        for line_number, line in enumerate(stream, 1):
            lines.append(line)
            if line.strip() != "</review>":
                continue
            location = f"{file}, line {line_number - len(lines) + 1}"
            match = _REVIEW.search("".join(lines))
            if not match or "<rating>" in match[2]:
                raise RegraftError(f"{location}: this review lacks a rating, a text or its closing tag.")
            yield _decode_review_text(match[2].encode("latin-1")), int(match[1]), location
            lines = []
    if "<review>" in "".join(lines):
        raise RegraftError(f"{file} ends in the middle of a review. Download it again.")
    if location is None:
        raise RegraftError(f"{file} holds no <review>. Use the file as it is distributed.")


def _decode_review_text(content: bytes) -> str:
    try:
        text = content.decode()
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    text = _ENTITY.sub(lambda match: html.unescape(match[0]), text)
    return _CONTROL_CHARACTER.sub("", text).strip()
