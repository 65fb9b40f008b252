"""Splits texts into sentences, and removes sentences that many texts repeat."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import regex

from regraft.data.columns import TextPair
from regraft.data.normalization import normalize_text

_CLOSERS = r"""[\p{Close_Punctuation}\p{Final_Punctuation}"']*+"""
# ".", "!" and "?" also occur inside numbers and URLs, so they need whitespace after them. The other Unicode sentence
# terminators don't. The Tibetan shad lacks that property, and the Greek question mark is normalized to a semicolon.
_TERMINATORS = r"[\p{Sentence_Terminal}\N{TIBETAN MARK SHAD}\N{GREEK QUESTION MARK}]"
_BOUNDARY = regex.compile(
    rf"(?<!{_TERMINATORS}){_TERMINATORS}++(?:(?<![.!?\N{{FULLWIDTH FULL STOP}}]){_CLOSERS}|{_CLOSERS}(?=\s))"
    r"|\N{FULLWIDTH FULL STOP}(?!\d)|[\n\r\x85\u2028\u2029]"
)
_MIN_SENTENCE_BYTES = 12  # in UTF-8, so that a short sentence of ideographs counts as one
_MIN_BOILERPLATE_FRACTION = 0.02
_MIN_BOILERPLATE_COUNT = 10


def split_sentences(text: str, merge_fragments: bool = True) -> list[str]:
    """Return at least one sentence. Sentences end at Unicode's sentence terminators and at line breaks.

    If `merge_fragments` is true, a very short segment such as an abbreviation is joined to the next one, and a
    segment without letters or digits to the previous one.
    """
    boundaries = [0, *(match.end() for match in _BOUNDARY.finditer(text)), len(text)]
    sentences: list[list[str]] = []
    byte_count = 0
    for start, end in pairwise(boundaries):
        segment = text[start:end].strip()
        if not segment:
            continue
        is_continuation = byte_count < _MIN_SENTENCE_BYTES or not any(map(str.isalnum, segment))
        if not (merge_fragments and sentences and is_continuation):
            sentences.append([])
            byte_count = 0
        sentences[-1].append(segment)
        byte_count += len(segment.encode(errors="replace"))
    return [" ".join(segments) for segments in sentences] or [text]


def remove_boilerplate(texts: Sequence[str]) -> list[str]:
    """Return `texts` without the sentences that at least 2% of them repeat, such as greetings and signatures.

    Sentence pairs, and texts that consist only of such sentences, are returned unchanged.
    """
    sentence_lists = [split_sentences(text, merge_fragments=False) for text in texts]
    counts = Counter(key for sentences in sentence_lists for key in set(map(normalize_text, sentences)))
    min_count = max(_MIN_BOILERPLATE_COUNT, _MIN_BOILERPLATE_FRACTION * len(texts))
    boilerplate = {key for key, count in counts.items() if count >= min_count and any(map(str.isalpha, key))}
    cleaned_texts = []
    for text, sentences in zip(texts, sentence_lists, strict=True):
        remaining = [sentence for sentence in sentences if normalize_text(sentence) not in boilerplate]
        has_boilerplate = 0 < len(remaining) < len(sentences) and not isinstance(text, TextPair)
        cleaned_texts.append(" ".join(remaining) if has_boilerplate else text)
    return cleaned_texts
