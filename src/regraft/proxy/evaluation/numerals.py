"""Parses numbers written in ASCII, in LaTeX, in any Unicode digits, or with CJK numerals."""

import re
import unicodedata
from fractions import Fraction

_MAX_NUMBER_LENGTH = 100  # characters; longer digit strings are ignored
_CURRENCY_SIGNS = "$€£¥₹₩₽"

_CHARACTER_MAP = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2012\u2010\u2011\ufe63", "-")
    | dict.fromkeys("\u2044\u2215", "/")
    | dict.fromkeys("\u00a0\u2009", "\u202f")  # the spaces that group digits
    | dict.fromkeys("\u200e\u200f\u061c", "")  # bidirectional marks
    | {"\u066b": ".", "\u066c": ",", "\u066a": "%", "\uffe5": "¥"}  # Arabic separators, and the fullwidth yen sign
    | {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # fullwidth ASCII
)
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_SUPERSCRIPT_MAP = str.maketrans(_SUPERSCRIPTS, "0123456789-")
_VULGAR_FRACTION = re.compile(r"(?:(?<=\d) )?[¼-¾⅐-⅞]")

_FRACTION_ARGUMENT = r"\s*(?:\{\s*(-?[\d.,\u202f]+)\s*\}|(\d))"
_LATEX_FRACTION = re.compile(rf"(?:(?<=\d)[ \u202f])?\\(?:[cdt]|nice)?frac{_FRACTION_ARGUMENT}{_FRACTION_ARGUMENT}")
_LATEX_SUBSTITUTIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\!\s*|\\(?:left|right|displaystyle)\b|\\[()\[\]]", ""),
        (r"(?<=\d)(?:\{,\}|,\\[,; ])(?=\d{3}(?!\d))", ","),
        (r"(?<=\d)\{[,.]\}(?=\d)", "."),
        (r"\\[,;: ]|\\thinspace\s?", "\u202f"),
        (r"\\(?:text(?:bf|rm|it)?|math(?:bf|rm|it)|mbox|num)\s*\{([^{}]*)\}", r"\1"),
        (r"\\([$%])", r"\1"),
        (r"\^\s*(?:\\circ|\{\\circ\})", "°"),
        (r"\{\s*(-?\d+)\s*\\over\s*(\d+)\s*\}", r"\\frac{\1}{\2}"),
        (r"\^\{\s*([+-]?\d+)\s*\}", r"^\1"),
        (r"(?<=[^\W\d])\^[+-]?\d+", ""),  # the exponent of a unit or a variable, as in cm^2
    ]
]

_CJK_DIGITS = {
    character: value
    for value, characters in enumerate(["零〇", "一", "二两兩", "三", "四", "五", "六", "七", "八", "九"])
    for character in characters
}
_CJK_UNITS = {
    character: 10**exponent
    for exponent, characters in {1: "十", 2: "百백", 3: "千천", 4: "万萬만", 8: "亿億억"}.items()
    for character in characters
}
_CJK_DIGIT = f"[{''.join(_CJK_DIGITS)}]"
# 千 and 万 also start words such as 千克 (kilogram), and 만 words such as 만큼 (as much as).
_CJK_UNIT = f"[{''.join(_CJK_UNITS)}](?![克米瓦卡焦帕赫伏큼])"
_CJK_INTEGER = f"(?:{_CJK_DIGIT}|{_CJK_UNIT}){{1,30}}"
_CJK_NUMERAL = re.compile(
    rf"(?:(?P<denominator>{_CJK_INTEGER})分[之の])?(?P<integer>{_CJK_INTEGER})(?:[点點](?P<decimals>{_CJK_DIGIT}{{1,30}}))?"
)

_UNSIGNED = (
    r"\d{1,3}(?:[,'\u2019\u202f]\d{3})+(?!\d)(?:\.\d+)?"
    r"|\d{1,2}(?:,\d\d){1,8},\d{3}(?!\d)(?:\.\d+)?"  # Indian grouping
    r"|\d+(?:\.\d+)?|(?<![0-9A-Za-z.])\.\d+"
)
# After a digit, a bracket or a letter of a script that separates its words, "-" is a hyphen or a subtraction.
_SIGN = rf"(?:(?<![\d)\]}}%_A-Za-z\u00c0-\u052f])-|[负負]|マイナス)[{_CURRENCY_SIGNS}]?"
_NUMBER = re.compile(
    rf"(?P<sign>{_SIGN})?(?:"
    rf"(?:(?P<whole>\d+) ?)?<(?P<numerator>-?(?:{_UNSIGNED}))\u2044(?P<denominator>-?(?:{_UNSIGNED}))>"
    rf"|(?P<scaled>(?:\d+(?:,\d{{3}})*(?:\.\d+)?(?:{_CJK_UNIT})+)+\d*)"
    r"|(?:(?P<mixed>\d+) (?=\d/\d\d?(?!\d)))?"
    rf"(?P<digits>{_UNSIGNED})(?:/(?P<divisor>0*[1-9]\d*)"
    r"|(?:[eE]|\s?(?:[\u00d7x*·]|\\times|\\cdot)\s?10\^)(?P<exponent>[+-]?\d\d?)(?![0-9A-Za-z])"
    r"|\^(?P<power>-?\d\d?)(?!\d))?"
    r")"
)
_SPACE_GROUPED_DIGITS = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?(?![\d/])")
_DECORATION = f"{_CURRENCY_SIGNS}*_`{{}} \t\n\u202f"


def find_numbers(text: str) -> list[Fraction]:
    """Return the values of the numbers in `text`, in order. CJK numerals count only after a digit, as in 3万."""
    values = (_evaluate_match(match) for match in _NUMBER.finditer(_normalize_notation(text)))
    return [value for value in values if value is not None]


def split_leading_number(text: str) -> tuple[Fraction, str] | None:
    """If `text` starts with a number, return its value and the rest. Currency signs and markup may precede it."""
    text = _normalize_notation(text).lstrip(_DECORATION)
    text = re.sub(r"^(?:\+\s*|(-)\s+)", lambda match: match[1] or "", text)
    grouped = _SPACE_GROUPED_DIGITS.match(text)
    if grouped:
        text = grouped[0].replace(" ", ",") + text[grouped.end() :]
    match = _NUMBER.match(text)
    if match:
        value = _evaluate_match(match)
        return None if value is None else (value, text[match.end() :])
    sign = re.match(_SIGN, text)
    match = _CJK_NUMERAL.match(text, sign.end() if sign else 0)
    if not match:
        return None
    value = _parse_cjk_units(match["integer"])
    if match["decimals"]:
        value += _parse_cjk_units(match["decimals"]) / 10 ** len(match["decimals"])
    if match["denominator"]:
        value /= _parse_cjk_units(match["denominator"]) or 1
    return -value if sign else value, text[match.end() :]


def parse_number(text: str) -> Fraction | None:
    """Return the value of a text that is one number, apart from markup and a currency, percent or degree sign."""
    leading = split_leading_number(text)
    if leading is None or leading[1].strip(f"{_DECORATION}.。%°"):
        return None
    return leading[0]


def _normalize_notation(text: str) -> str:
    """Rewrite `text` in the notation of `_NUMBER`. A LaTeX or Unicode fraction becomes `<1\u20442>`."""
    text = text.translate(_CHARACTER_MAP)
    text = re.sub(r"(?![0-9])\d", lambda match: str(unicodedata.decimal(match[0])), text)
    text = re.sub(f"(?<=[0-9])[{_SUPERSCRIPTS}]+", lambda match: f"^{match[0].translate(_SUPERSCRIPT_MAP)}", text)
    for pattern, replacement in _LATEX_SUBSTITUTIONS:
        text = pattern.sub(replacement, text)
    text = _VULGAR_FRACTION.sub(lambda match: f"<{unicodedata.normalize('NFKC', match[0].strip())}>", text)
    return _LATEX_FRACTION.sub(lambda match: f"<{match[1] or match[2]}\u2044{match[3] or match[4]}>", text)


def _evaluate_match(match: re.Match[str]) -> Fraction | None:
    """Return None if the number is too long or has no value."""
    if len(match[0]) > _MAX_NUMBER_LENGTH:
        return None
    try:
        if match["numerator"]:
            value = _parse_decimal(match["numerator"]) / _parse_decimal(match["denominator"])
        elif match["scaled"]:
            value = _parse_cjk_units(match["scaled"].replace(",", ""))
        else:
            value = _parse_decimal(match["digits"]) ** int(match["power"] or 1) / int(match["divisor"] or 1)
            value *= Fraction(10) ** int(match["exponent"] or 0)
    except ZeroDivisionError:
        return None
    value += int(match["whole"] or match["mixed"] or 0)
    return -value if match["sign"] else value


def _parse_decimal(text: str) -> Fraction:
    return Fraction(re.sub(r"[^\d.-]", "", text))


def _parse_cjk_units(text: str) -> Fraction:
    """Parse digits that alternate with CJK units, such as 一百零五, 二〇二四 or 3万5千."""
    total = Fraction(0)  # the groups that a unit of 10,000 or more has closed
    group = Fraction(0)
    digits = Fraction(0)
    for token in re.findall(r"[\d.]+|\D", text):
        unit = _CJK_UNITS.get(token)
        if unit is None:
            digits = digits * 10 + _CJK_DIGITS[token] if token in _CJK_DIGITS else Fraction(token)
            continue
        if unit < 10_000:
            group += (digits or 1) * unit
        elif total < unit:
            total = (total + group + digits or Fraction(1)) * unit
            group = Fraction(0)
        else:
            total += (group + digits) * unit
            group = Fraction(0)
        digits = Fraction(0)
    return total + group + digits
