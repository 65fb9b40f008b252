import pytest
from hypothesis import given
from hypothesis import strategies as st

from regraft.data.columns import TextPair
from regraft.domain.sentences import remove_boilerplate, split_sentences


@pytest.mark.parametrize("terminator", [". ", '!" ', "?! ", *"。！？।॥۔؟።։။។།\n\u2029"])  # noqa: RUF001
def test_unicode_terminators_end_sentences(terminator):
    sentences = [f"The first sentence{terminator}", f"The second sentence{terminator}"]
    assert split_sentences("".join(sentences)) == [sentence.strip() for sentence in sentences]


@pytest.mark.parametrize("text", ["It costs 3.50 at example.com?a=b today", "Dr. Smith came ...", "", " "])
def test_numbers_urls_and_fragments_do_not_split(text):
    assert split_sentences(text) == [text]


def test_long_run_of_terminators_takes_linear_time():
    assert len(split_sentences("." * 500_000 + "a")) == 1


@given(st.text('ab .!?\n"。।', max_size=80), st.booleans())
def test_splitting_loses_only_whitespace(text, merge_fragments):
    assert "".join("".join(split_sentences(text, merge_fragments)).split()) == "".join(text.split())


def test_only_frequently_repeated_sentences_are_boilerplate():
    letters = [f"Dear team,\nItem {index} broke. Thanks!" for index in range(30)]
    others = ["Thanks!", "Good. Item 3 broke.", TextPair("It broke.", "Thanks!")]
    assert remove_boilerplate(letters + others) == [f"Item {index} broke." for index in range(30)] + others
