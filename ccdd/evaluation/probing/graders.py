"""Reads the answer out of a model's reply. A malformed reply is just wrong."""

import json
import re
from fractions import Fraction
from typing import Any

DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
NUMBER = re.compile(rf"(?:(?<![\w)])-)?{DIGITS}(?:[eE][-+]?\d{{1,3}}\b|/[1-9]\d{{0,99}})?", re.ASCII)
FENCED = re.compile(r"```[\w+-]*[ \t]*\n(.*?)(?:^[ \t]*```|```\s*\Z|\Z)", re.DOTALL | re.MULTILINE)
NEXT_QUESTION = re.compile(r"\n\s*(?:Question|Problem|Q)\s*\d*:")  # a base model writes on after its answer
NOT_JSON = object()


def _value(number: str) -> Fraction | None:
    top, _, bottom = number.replace(",", "").partition("/")
    return Fraction(top) / int(bottom or 1) if len(top) < 200 else None


def only_number(text: str) -> Fraction | None:
    """The text's value, if it is one number and nothing else."""
    return _value(text) if NUMBER.fullmatch(text) else None


def final_number(text: str) -> Fraction | None:
    """From the first #### line that gives the result, else the last box, else the last number."""
    text = NEXT_QUESTION.split(text)[0].replace("\u2212", "-").replace("{,}", ",")
    text = re.sub(r"\\[!,]|\\?\$", "", text)
    results = re.findall(r"####[\s*]*(?:(?i:(?:final )?answer)\W*?)?(?![\s*]*\d+[.)] \w)([-.\d].*)", text)
    for line in [*results[:1], *re.findall(r"\\boxed\{(.*)", text)[-1:]]:
        if found := NUMBER.search(line.rpartition("=")[2]):
            return _value(found[0])
    numbers = NUMBER.findall(text)
    return _value(numbers[-1]) if numbers else None


def chosen_letter(text: str, letters: str) -> str | None:
    """A letter alone on the first line, else one named as the answer, else the only one that is marked as an option."""
    text = NEXT_QUESTION.split(text)[0]
    letter = rf"(?!A (?!is\b|because\b)[a-z\d])([{letters}])(?!\w|'s)"  # not the article
    named = r"(?i:answer|(?:correct|right|best) (?:option|choice))\W{0,3}?(?::|(?i: is| would be))"
    for pattern in (
        rf"\A[\s*(\[\"]*{letter}[^\w\n]*(?:\n|\Z)",
        rf"(?:####|\\boxed|{named})(?:\W|\\boxed|\\text|(?i:option|letter))*{letter}",
        rf"(?<!\w){letter}\W? is (?:the )?(?:correct|right|best|answer)",
    ):
        if found := re.search(pattern, text):
            return found[1]
    marked = re.findall(rf"(?:(?<!\w)(?=[{letters}](?:[.):\]]|\s*\Z))|\A\s*){letter}", text)
    return marked[0] if len(set(marked)) == 1 else None


def _before_fence(text: str) -> str:
    return re.split(r"^[ \t]*```|```\s*\Z", text, maxsplit=1, flags=re.MULTILINE)[0]


def code_in(text: str) -> str:
    """What stands before a closing fence, or else in the first fenced block."""
    before = _before_fence(text)
    match = None if re.search(r"^\s*(def \w|\w+ = lambda)", before, re.MULTILINE) else FENCED.search(text)
    return (match[1] if match else before).strip("\n").lstrip(" ")


def json_in(text: str) -> Any:
    """NOT_JSON, unless the reply is one JSON value, up to its closing fence."""
    text = re.sub(r"\A```\w*", "", text.strip()).strip()
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return NOT_JSON
    return value if text[end:].lstrip()[:3] in ("", "```") else NOT_JSON


def same_json(first: Any, second: Any) -> bool:
    """Python's own comparison would take true for 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(value, second[key]) for key, value in first.items())
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_json, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and first == second
