from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from regraft.proxy.evaluation.answers import (
    extract_number,
    extract_text,
    find_marked_answer,
    remove_calculator_annotations,
)
from regraft.proxy.evaluation.numerals import parse_number

UNMARKED_NUMBERS = {
    "It is -5.": -5,
    "It is \u22125": -5,
    "a loss of -$5": -5,
    "a loss of $-5": -5,
    "pages 3-5": 5,
    "COVID-19": 19,
    "so 10 - 5": 5,
    "$1,200.": 1200,
    "1,234,567.5": "1234567.5",
    "1,2,3": 3,
    "2.5 hours": "2.5",
    "18.00": 18,
    "about .5": "1/2",
    "3/4 of it": "3/4",
    "2 1/2 cups": "5/2",
    "1/0": 0,
    "1.3E+01": 13,
    "#### Step 1\nSo it is 7": 7,
    "#### 1. First step\nSo it is 7": 7,
    "The answer is found by adding 3 and 4.\nThat gives 7.": 7,
    "Answer: 3 cats and 4 dogs make 7": 7,
    r"Put it in \boxed{}: 7": 7,
    "no idea": None,
    "一起想一想": None,
}
LATEX_NUMBERS = {
    r"\frac{1}{2}": "1/2",
    r"\frac12": "1/2",
    r"\dfrac 3{4}": "3/4",
    r"\frac{-1}{2}": "-1/2",
    r"\frac{1}{-2}": "-1/2",
    r"-\tfrac{3}{4}": "-3/4",
    r"\frac{1{,}000}{2.5}": 400,
    r"2\frac{1}{2}": "5/2",
    r"-2 \frac12": "-5/2",
    r"{3 \over 4}": "3/4",
    r"1{,}000": 1000,
    r"10,\!000": 10000,
    r"10\,000": 10000,
    r"1\;000\;000": 10**6,
    r"3{,}5": "3.5",
    r"\$1,\!200.50": "1200.5",
    r"-\$5": -5,
    r"25\%": 25,
    r"90^{\circ}": 90,
    r"12\text{ cm}^2": 12,
    r"12\,\mathrm{m}^{3}": 12,
    r"\textbf{42}": 42,
    r"1.5 \times 10^{3}": 1500,
    r"2\cdot10^{-2}": "0.02",
    r"2^{10}": 1024,
}
NON_LATIN_NUMBERS = {
    "答案是-5。": -5,
    "温度为-5度": -5,
    "結果は\uff0d\uff11\uff12\uff0e\uff15です": "-12.5",
    "결과는-3입니다": -3,
    "得到负8": -8,
    "一共3万5千元": 35000,
    "约1.2亿人": 120_000_000,
    "重5千克": 5,
    "모두 3만 원": 30000,
    "答案是一百零五。": 105,
    "答案是负三点五": "-3.5",
    "答案是三分之二": "2/3",
    "答案是两亿三千万": 230_000_000,
    "二十五": 25,
    "الناتج \u0661\u066c\u0662\u0660\u0660\u066b\u0665": "1200.5",
    "उत्तर \u0967,\u0966\u0966,\u0966\u0966\u0966 है": 100_000,
    "คำตอบคือ-\u0e55": -5,
    "\u0663/\u0664": "3/4",
    "2½ cups": "5/2",
    "3\u00d710⁸ m/s": 3 * 10**8,
    "12 m²": 12,
    "CHF 1'250": 1250,
}
MARKED_NUMBERS = {
    "2 and 3\n#### 72\nNext, 9": 72,
    "2 and 3\n#### 72 apples\nNext, 9": 72,
    "#### 10 000": 10000,
    r"So \boxed{18}. Check: 9 * 2 = 18, over 2 days.": 18,
    r"First \boxed{3}, no: \boxed{x = \frac{1}{4}} in 2 steps": "1/4",
    r"\boxed{\text{Tom has 4 cats}} after 2 days": 4,
    r"\boxed{2\pi} or about 6": None,
    r"\boxed{\sqrt{2}}": None,
    "<answer>5</answer> in 3 steps": 5,
    "The answer is 18 dollars for 2 days.": 18,
    "The answer is 3 + 4 = 7. That took 2 steps.": 7,
    "The answer is 7, since 14 / 2 = 7 in step 1": 7,
    "The final answer is **$1,200** (see step 2)": 1200,
    "**Final Answer:**\n42\nChecked 3 times": 42,
    "Work.\nAnswer: 42\nChecked 3 times": 42,
    "答案是12。共3步。": 12,
    "Ответ: 12. Шагов было 3": 12,
}


@pytest.mark.parametrize(("text", "expected"), (UNMARKED_NUMBERS | NON_LATIN_NUMBERS | MARKED_NUMBERS).items())
def test_extract_number_from_worked_answer(text, expected):
    assert extract_number(text, "worked") == (None if expected is None else Fraction(expected))


@pytest.mark.parametrize(("text", "expected"), LATEX_NUMBERS.items())
def test_latex_number_is_parsed_with_and_without_a_box(text, expected):
    assert extract_number(rf"So $\boxed{{{text}}}$, in 7 steps.", "worked") == Fraction(expected)
    assert extract_number(f"In 7 steps we get ${text}$.", "worked") == Fraction(expected)


@pytest.mark.parametrize(
    ("text", "expected"), [(" $1,200.50, because 3 + 4", "1200.5"), (r"2 + 3 = \boxed{5}", 5), ("2\n#### 5", 2)]
)
def test_final_protocol_uses_first_number_unless_first_line_marks_one(text, expected):
    assert extract_number(text, "final") == Fraction(expected)


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "{:,}.00", "${:,}", "{}%", "{}."]))
def test_integer_formats_round_trip(number, number_format):
    text = number_format.format(number)
    assert parse_number(text) == extract_number(f"So it is {text}", "worked") == number


@given(
    st.lists(st.sampled_from([*"0129,./- $^{}\n=万千零点½", "####", r"\frac", r"\boxed{", "答案是", "分之"])).map(
        "".join
    )
)
def test_arbitrary_text_raises_no_error(text):
    assert isinstance(extract_number(text, "worked"), Fraction | None)


def test_extract_text_normalizes_the_final_answer():
    assert extract_text(" Paris.\nIt is big", "final") == "paris"
    assert extract_text("It is big\n#### PARIS\nNext: Rome", "worked") == "paris"
    assert extract_text(r"So \boxed{\text{Paris}}, not Rome", "worked") == "paris"
    assert extract_text(" \n", "final") is None


def test_boxed_answer_may_nest_braces():
    assert find_marked_answer(r"So \boxed{\frac{\sqrt{3}}{2}}.") == r"\frac{\sqrt{3}}{2}"


def test_only_calculator_annotations_are_removed():
    assert remove_calculator_annotations("48/2 = <<48/2=24>>24, cout << a=b >> c") == "48/2 = 24, cout << a=b >> c"
