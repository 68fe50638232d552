r"""A reply's final answer, read as people write it and put in a form that can be compared.

"$1,250.00", "1250" and "\frac{2500}{2}" are all "1250". The right answer only says what kind of
thing to look for, and never steers the reading towards itself, which would bias a vote.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,60}(?!\d))(?:\.\d{1,60})?|\.\d{1,60}"
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
# What makes a number part of a formula or a time, so that 2^10 is neither 2 nor 10.
_OPERATOR = r"[\^√π]|[:.](?=\d)| ?\\(?:sqrt|pi)| ?(?:[+*×]|\\times|\\cdot) ?(?=\d)|[ixyz]\b"
_NUMBER = re.compile(
    r"(?:(?<![\w)%])(?P<minus>-))?[$€£¥]?(?<![\d.])(?:(?P<whole>\d{1,9}) (?:and )?(?=\d{1,2}/\d))?"
    rf"(?P<value>(?:{_DIGITS})(?:[eE][-+]?\d{{1,2}}\b)?)(?: ?/ ?(?P<over>0*[1-9]\d{{0,20}}))?"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?(?P<formula>(?:(?:{_OPERATOR})[\d{{}}]*)+)?"
)
_BARE = rf"-?[$€£¥]?(?:{_DIGITS})(?:/\d+)?"
_SAME_UNIT = r"\1(?![\d%]|\.\d)"  # "25% or 1/4" says one thing twice.
_ALTERNATIVES = (
    rf"{_BARE}(%| [a-z]+|)(?:, {_BARE}\1,?){{0,9}} or (?:maybe |perhaps )?{_BARE}{_SAME_UNIT}"
    rf"|between {_BARE}%? and {_BARE}"
)
_RANGE_OR_LIST = rf"{_BARE}(%?)(?: to | and | ?- ?|,){_BARE}{_SAME_UNIT}"
_UNITS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_UNITS.split())}
_WORDS |= {word: 20 + 10 * place for place, word in enumerate(_TENS.split())}
_SPELLED = re.compile(
    rf"\W*((?:(?:{'|'.join(_TENS.split())})[- ])?(?:{'|'.join(_WORDS)})\b)"
    rf"(?!-| (?:{'|'.join([*_SCALES, *_WORDS])}|of)\b| or )"
)
_LETTER = re.compile(
    r"(?<!\) or )(?:\(([A-Ja-j])\)|\[([A-J])\]|\b(?i:option|choice|letter|choose) ([A-J])\b"
    r"|^\s*([A-J])(?=[.):,]|\s*$| [-(A-Z]| is\b| because\b)|\bis ([A-J])(?=[.):,]|\s*$))"
    r"(?!,? or \(?[A-J]\b)",
    re.MULTILINE,
)
_YES_OR_NO = re.compile(
    r"(?i)(?:^\W*|(?:,|\bis) (?=\w+(?:[.!]|$)))(yes|no(?! one)|true|false)\b(?! or )"
)
_STATED = re.compile(
    r"(?P<final>final.)?answer(?: to [^\n.:]{1,60}?)?"
    r"(?: (?:is|would be|will be)\b:?|(?P<label> ?[:=]))\s*",
    re.IGNORECASE,
)
_NOTATION: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(r'(?i)answer": ?("[^"\n]*"|[^,}\n]*)'), r"answer is \1\n"),  # JSON.
    (re.compile(r"(\\[dt]?frac) ?(\d)(\d)"), r"\1{\2}{\3}"),
    (re.compile(" ?([¼-¾⅐-⅞])"), lambda match: " " + unicodedata.normalize("NFKC", match[1])),
    (re.compile("⁄"), "/"),
    (re.compile(r"(?<=\d)(\\[dt]?frac)"), r" \1"),
    (re.compile(r"\\[dt]?frac\{(-?[\d.]+)\}\{(\d+)\}"), r"\1/\2"),
    (re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}"), r"\1"),
    (re.compile(r"\{,\}"), ","),
    (re.compile(r"(?<!\\)\\[ ,;]|[\u00a0\u2009\u202f]"), " "),
    (  # 1 250 and 1'250, but not "2 500-ml bottles".
        re.compile(r"(?<![\w.,/])\d{1,3}(?:[ '’]\d{3}){1,9}(?!\d|-[a-z])"),
        lambda match: re.sub(r"\D", ",", match[0]),
    ),
    (re.compile(r"(?<=\d or )[a-z] ?= ?"), ""),  # x = 2 or x = 3
    (re.compile(r"(\d *(?:[cmk]m|ft|in|units)|\d +m)(?:\^?[23]|\^\{[23]\})(?!\d)"), r"\1"),
    (re.compile(r"\\[()\[\]!]|\\(?=[$%])|\\(?:left|right)\b|\*\*|`|\^\{?\\circ\}?"), ""),
    (re.compile(r"−|(?:\N{EN DASH}|\bnegative )(?=\d)"), "-"),
]


def right_answers(expected: Any) -> list[str]:
    """The forms that count as right. `expected` may be a worked solution, or a list of answers."""
    if isinstance(expected, list | tuple):
        return [form for each in expected for form in right_answers(each)]
    return [canonical(next(_marked(_plain(str(expected))), expected))]


def final_answer(reply: str, like: str, cut_short: bool = False) -> str | None:
    """The answer that `reply` ends on, of the same kind as the right answer `like`, or None."""
    text, find = _plain(reply), _finder(like)
    for marked in _marked(text):
        readable = _is_quantity(marked) if find is _number else find is not _phrase
        found = find(marked) if readable else None
        if found := found or canonical(marked):
            return found
    for stated in reversed([*_STATED.finditer(text)]):
        rest = text[stated.end() : stated.end() + 500]
        if find is _number and stated["label"] and not stated["final"] and _is_working(rest):
            continue
        if found := find(_first_sentence(rest)):
            return found
    if find is _number and (numbers := list(_NUMBER.finditer(text))):
        # In a reply that was cut off, the last of several numbers is only a step on the way.
        if cut_short and len(set(map(_value, numbers))) > 1:
            return None
        return _hedge(numbers[-1], _ALTERNATIVES) or _value(numbers[-1])
    if find is _letter and len({"".join(each).upper() for each in _LETTER.findall(text)}) > 1:
        return None
    if find is _phrase:
        return _phrase(re.split(r"\b(?:is|are|was|were)\b", _first_sentence(text))[-1])
    return find(text)


def canonical(answer: object) -> str:
    """An answer that stands alone, without the differences that do not matter."""
    text = _plain(str(answer)).strip(" \t\r\n\"'“”$*:").rstrip(".!\"'”$ ")
    if number := _NUMBER.fullmatch(text.removesuffix("%").strip()):
        return _value(number)
    if spelled := _SPELLED.fullmatch(text.lower()):
        return _spelled_value(spelled)
    if re.fullmatch(r"\(?[A-Ja-j]\)?", text):
        return text.strip("()").upper()
    if re.search(r"[\\^=+]", text):  # A formula.
        return "".join(text.split())
    return re.sub(r"^(?:the|an?) ", "", " ".join(text.casefold().split()))


def _plain(text: str) -> str:
    for pattern, replacement in _NOTATION:
        text = pattern.sub(replacement, text)
    return text


def _marked(text: str) -> Iterator[str]:
    r"""What stands in \boxed{}, between answer tags or after ####, last first."""
    for mark in reversed([*re.finditer(r"\\boxed\s*\{|<answer>|(?<!#)####(?!#)", text)]):
        rest = text[mark.end() : mark.end() + 1000]
        if mark[0] == "<answer>":
            if "</answer>" in rest:
                yield rest.partition("</answer>")[0].strip()
        elif mark[0] == "####":
            line, _, after = rest.strip().partition("\n")
            # Markdown starts a heading in the same way.
            heading = re.match(r"(?i)step \d|\d+[.)] \w|.*(?:answer|:$)", line)
            without_unit = re.sub(r" [a-z]+$", "", line.rstrip(". "))
            if _NUMBER.fullmatch(without_unit) or not (heading or after):
                yield line
        else:
            depth = 1
            for index, character in enumerate(rest):
                depth += (character == "{") - (character == "}")
                if not depth:
                    yield rest[:index]
                    break


def _finder(like: str) -> Callable[[str], str | None]:
    if _NUMBER.fullmatch(like):
        return _number
    if _LETTER.fullmatch(like):
        return _letter
    return _yes_or_no if _YES_OR_NO.fullmatch(like) else _phrase


def _is_quantity(text: str) -> bool:
    """Whether it is one number, perhaps after "x =" or before a unit."""
    shaped = re.fullmatch(r"(?:\w ?= ?)?[^\\^+*=(a-z]+[a-z %]*", text)
    return bool(shaped) and len(_NUMBER.findall(text)) == 1


def _is_working(text: str) -> bool:
    """Whether what follows "Answer:" is a whole solution, and not only its result."""
    first = _first_sentence(text)
    result = _NUMBER.match(first) and "=" not in first and not re.match(r"1\. .*\n+2\. ", text)
    return not result and bool(_NUMBER.search(text, len(first)))


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=[.!?])(?<!\b(?:St|Dr|Mr|Mt)\.)\s|\n", text.strip(), maxsplit=1)[0]


def _number(text: str) -> str | None:
    text = re.sub(r"^not \S+", "", text)
    clause = re.split(r", | because | since | \((?=[a-z])", text, maxsplit=1)[0]
    if number := _NUMBER.search(text, clause.rfind("=") + 1, len(clause)) or _NUMBER.search(text):
        return _hedge(number, _ALTERNATIVES) or _hedge(number, _RANGE_OR_LIST) or _value(number)
    return _spelled_value(spelled) if (spelled := _SPELLED.match(text.lower())) else None


def _hedge(number: re.Match[str], pattern: str) -> str | None:
    """The phrase in which `number` is only one of several, such as "5 or 6", if there is one."""
    for phrase in re.finditer(pattern, number.string):
        overlaps = phrase.start() < number.end() and number.start() < phrase.end()
        if overlaps and len(set(map(_value, _NUMBER.finditer(phrase[0])))) > 1:
            return canonical(phrase[0])
    return None


def _spelled_value(spelled: re.Match[str]) -> str:
    return str(sum(_WORDS[word] for word in re.split("[- ]", spelled[1])))


def _value(number: re.Match[str]) -> str:
    if number["formula"]:
        return "".join(number[0].lstrip("$").split())
    value = Fraction(number["value"].replace(",", "")) / int(number["over"] or 1)
    value = (value + int(number["whole"] or 0)) * (-1 if number["minus"] else 1)
    value *= _SCALES.get(number["scale"], 1)
    decimal = Decimal(value.numerator) / value.denominator
    return f"{decimal:f}" if value.denominator > 1 and decimal == value else str(value)


def _letter(text: str) -> str | None:
    if letter := _LETTER.search(text):
        return "".join(letter.groups("")).upper()
    return alone if _LETTER.fullmatch(alone := canonical(text)) else None


def _yes_or_no(text: str) -> str | None:
    return word[1].lower() if (word := _YES_OR_NO.search(text)) else None


def _phrase(text: str) -> str | None:
    return canonical(re.split(r",? (?:because|since) ", text)[0]) or None
