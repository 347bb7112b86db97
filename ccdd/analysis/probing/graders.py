"""Reads the answer out of a model's reply. A malformed reply is just wrong."""

import json
import re
from decimal import Decimal
from typing import Any

NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)", re.ASCII)
FENCED = re.compile(r"```[\w+-]*[ \t]*\n(.*?)(?:```|\Z)", re.DOTALL)
NOT_JSON = object()


def final_number(text: str) -> Decimal | None:
    """The first number after the first ####, or else the last in the text."""
    found = NUMBER.findall(text.partition("####")[2])[:1] or NUMBER.findall(text)[-1:]
    return Decimal(found[0].replace(",", "").replace("$", "")) if found else None


def chosen_letter(text: str, letters: str) -> str | None:
    """The letter that is named as the answer, or that opens the reply, or the last that is marked as an option."""
    letter = rf"([{letters}])(?!\w|'s)"
    not_the_article = rf"(?!A (?!is\b|because\b)[a-z]){letter}"
    named = "(?i:answer|(?:correct|right|best) (?:option|choice))"
    for pattern, place in (
        (rf"(?:####|{named}\W{{0,3}}(?i: is| would be)?)[\s:*(\[\"]*{not_the_article}", 0),
        (rf"\A[\s*(\[\"]*{not_the_article}", 0),
        (rf"(?<!\w)([{letters}])(?=[.):\]]|\s*\Z)", -1),
    ):
        if found := re.findall(pattern, text):
            return found[place]
    return None


def code_in(text: str) -> str:
    """What stands before a closing fence, or else in the first fenced block."""
    before = text.partition("```")[0]
    match = None if re.search(r"^\s*def \w+", before, re.MULTILINE) else FENCED.search(text)
    return (match[1] if match else before).strip("\n").lstrip(" ")


def json_in(text: str) -> Any:
    """NOT_JSON, unless the reply up to its closing fence is one JSON value."""
    match = FENCED.match(text.lstrip())
    try:
        return json.loads(match[1] if match else text.partition("```")[0])
    except (ValueError, RecursionError):
        return NOT_JSON


def same_json(first: Any, second: Any) -> bool:
    """Python's own comparison would take true for 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(value, second[key]) for key, value in first.items())
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_json, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and first == second
