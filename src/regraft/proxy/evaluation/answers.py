"""Extracts the final answer from a reference solution or a completion."""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from typing import Literal

from regraft.data.normalization import normalize_text
from regraft.proxy.evaluation.numerals import find_numbers, parse_number, split_leading_number

AnswerProtocol = Literal["worked", "final"]

_GSM8K_MARKER = "####"
_GSM8K_ANSWER = re.compile(rf"{_GSM8K_MARKER}\s*+(?!\d+[.)] \S)(.+)")  # "#### 1. Setup" is a Markdown heading
_CALCULATOR_ANNOTATION = re.compile(r"<<[\d \t.,+\-*/()e%]*=[\d \t.,+\-*/()=e%]*>>")
_BOX_START = re.compile(r"\\(?:boxed|fbox)\s*\{")
_ANSWER_TAG = re.compile(r"<answer>([^<]*)</answer>")
_ANSWER_PHRASE = re.compile(
    r"(?:the (?:final |correct )?answer is\b|final answer(?: is\b|[* ]*:)"
    r"|答案[是为為:\uff1a]|答えは|정답은|ответ:|la respuesta es\b|la réponse est\b|die antwort (?:ist|lautet)\b)"
    r"[*:\uff1a\s]*(.+)",
    re.IGNORECASE,
)
_ANSWER_LABEL = re.compile(r"^[*# ]*(?:answer|答)[* ]*[:\uff1a][* ]*(.+)", re.IGNORECASE | re.MULTILINE)
_SENTENCE_END = re.compile(r"[.!?,;]\s|[。\uff01\uff1f\uff1b]")
_ASSIGNMENT = re.compile(r"^(?:[^=]*=)+")
_ARITHMETIC = re.compile(r"(?:[^A-Za-z=]|\\[a-z]++|\b[A-Za-z]\b)*+=")
_EXPRESSION_TAIL = re.compile(r"\s*(?:[\\^(+*/√π-]|,\s*-?\d|[a-z]\s*[-+^=])")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")


def remove_calculator_annotations(solution: str) -> str:
    """Remove GSM8K's annotations, as in `48/2 = <<48/2=24>>24`."""
    return _CALCULATOR_ANNOTATION.sub("", solution)


def find_marked_answer(solution: str) -> str | None:
    r"""Return the text after `####`, in `\boxed{}` or `<answer>`, or after a phrase such as "the answer is"."""
    if _GSM8K_MARKER in solution:
        return solution.rpartition(_GSM8K_MARKER)[2].strip()
    answers = _find_delimited_answers(solution) or _ANSWER_PHRASE.findall(solution)
    return answers[-1].strip().removesuffix(".").removesuffix("。") if answers else None


def extract_final_answer(solution: str) -> str:
    """Return the marked answer, or the whole solution if it marks none."""
    return find_marked_answer(solution) or solution.strip()


def extract_number(completion: str, protocol: AnswerProtocol) -> Fraction | None:
    """Return the marked number. Without one, return the last number of a worked answer or the first of a final one.

    A final answer can mark its number only on its first line.
    """
    text = _get_first_line(completion) if protocol == "final" else completion
    for marked_text in _GSM8K_ANSWER.findall(text):
        value = _parse_stated_number(marked_text)
        if value is not None:
            return value
    delimited_answers = _find_delimited_answers(text)
    if delimited_answers:
        return _parse_delimited_number(delimited_answers[-1])
    value = next((value for value in _iter_phrase_numbers(text) if value is not None), None)
    if value is not None:
        return value
    numbers = find_numbers(completion)
    if not numbers:
        return parse_number(text)  # CJK numerals
    return numbers[0] if protocol == "final" else numbers[-1]


def extract_text(completion: str, protocol: AnswerProtocol) -> str | None:
    """Return the normalized final answer for exact matching, or None if it is empty."""
    text = _get_first_line(completion) if protocol == "final" else completion
    return normalize_answer(_get_first_line(find_marked_answer(text) or "") or text) or None


def normalize_answer(text: str) -> str:
    r"""Remove differences in letter case, spacing, Unicode normalization, `\text{}` and a closing period."""
    text = _TEXT_COMMAND.sub(r"\1", unicodedata.normalize("NFC", text))
    return normalize_text(text).removesuffix(".").removesuffix("。")


def _get_first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _find_delimited_answers(text: str) -> list[str]:
    r"""Return the contents of the closed `\boxed{}` commands, or else of the `<answer>` tags, that are not blank."""
    box_starts = {match.end() for match in _BOX_START.finditer(text)}
    answers = []
    open_braces = []
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        if brace[0] == "{":
            open_braces.append(brace.end())
        elif open_braces:
            start = open_braces.pop()
            if start in box_starts:
                answers.append(text[start : brace.start()])
    return [answer for answer in answers or _ANSWER_TAG.findall(text) if answer.strip()]


def _parse_delimited_number(text: str) -> Fraction | None:
    r"""Parse `5`, `x = 5` or `5 \text{ cm}`. An expression such as `2\pi` has no value."""
    leading = split_leading_number(_ASSIGNMENT.sub("", text))
    if leading is None:
        numbers = find_numbers(text)
        is_sentence = len(numbers) == 1 and not re.search(r"[\\^√+]", _TEXT_COMMAND.sub(r"\1", text))
        return numbers[0] if is_sentence else None
    value, rest = leading
    return None if _EXPRESSION_TAIL.match(rest.strip("* ")) else value


def _parse_stated_number(text: str) -> Fraction | None:
    """Parse the number that `text` starts with, or the result if it starts with a calculation such as `3 + 4 = 7`."""
    sentence = _SENTENCE_END.split(text, maxsplit=1)[0]
    start = 0
    while calculation := _ARITHMETIC.match(sentence, start):
        start = calculation.end()
    leading = split_leading_number(sentence[start:])
    return leading[0] if leading else None


def _iter_phrase_numbers(text: str) -> Iterator[Fraction | None]:
    """Yield the number after each answer phrase, the last phrase first, and None where no number follows."""
    for marked_text in reversed(_ANSWER_PHRASE.findall(text)):
        yield _parse_stated_number(marked_text)
    # "Answer:" may also introduce the whole solution, so it marks only a number that stands alone.
    for marked_text in reversed(_ANSWER_LABEL.findall(text)):
        yield parse_number(marked_text)
