"""Reads the answer out of a model's reply, and runs it if it is code. A reply that cannot be read is wrong.

We find the words that state an answer, and math-verify reads their mathematics.
"""

import json
import logging
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from ccdd.common.errors import require

VERSION = 4  # recorded in results; raise it whenever a reply would get another grade
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A dash is a sign unless it joins two things.
PLAIN = re.compile(rf"(?:(?<![\w)])-)?(?:\d+ \d+/\d+|(?:{_DIGITS})(?:e-?\d\d?\b|/\d+)?)(?!\d)", re.ASCII)
MATH = re.compile(
    r"\$([^$\n]*\\[^$\n]*)\$|\\\((.+?)\\\)|\(-?[\d.]+, ?-?[\d.]+\)(?<!,\d{3}\))|" + PLAIN.pattern, re.ASCII
)
DENIED = re.compile(r"(?:\bnot|n't(?: be)?|\b(?:rather than|instead of|never))(?: equal to)? \$?-?[\d.,/]*\d")
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALED = re.compile(rf"({_DIGITS})(?:\\text\{{|[ ~]|\\[ ,])*({'|'.join(SCALES)})\b")
# Not part of the value: currency, a unit, a degree or percent sign, and typesetting between digits.
UNITS = re.compile(
    r"\\\$|\$(?=[\d.,]+(?![\d.,]*[ \\^][^$\n]*\$(?!\d)))|[£€¥]|\^\{?\\circ\}?|\\?%|(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})"
    r"|(?<=[\d}])(?:\\[,; ]|[ ~])*\\(?:text|math|mbox)[a-z]*\{(?:[^{}]|\{[^{}]*\})*\}(?:\^\{?-?\d\}?)?"
)
TOO_LARGE = re.compile(r"\^.*\^.*\^|\^\{?-?\d{3}|\^\{[^}]*\^|!|\\binom")

FENCED = re.compile(r"```[\w+-]*[ \t]*\n(.*?)(?:^[ \t]*```|```\s*\Z|\Z)", re.DOTALL | re.MULTILINE)
NOT_JSON = object()
BRACED = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"

# A base model writes on after its answer: under a label, or in the form of the prompt.
NEXT_QUESTION = re.compile(r"\n\s*(?:Question|Problem|Q)\s*\d*:")
_OPTION_LINE = r"(?:\(?[A-Z][.)] .*\n)"
POSSIBLE_QUESTION = re.compile(
    rf"^(?:[#* ]+(?:Question|Problem|Q) *\d*\**(?::|$)|(?:.*\? *\n{_OPTION_LINE}*|{_OPTION_LINE}{{2,}})(?:Answer|A):)",
    re.MULTILINE,
)
_DISOWNED = r"(?<!if the )(?<!whether the )(?<!wrong )(?<!incorrect )"
_ASKED = r"(?: to (?:the|this|your) (?:question|problem))?"
_ANSWER = rf"(?i:{_DISOWNED}\b(?:answer{_ASKED}|(?:correct|right|best) (?:option|choice)))\W{{0,3}}?"
_CHOSEN = r"<answer>|(?<![Ii]f )\bI(?: would| will|'d|'ll)? (?:choose|pick|select|go with)\b"
_IS = r"(?i: (?:is|(?:would|should|must) be)(?:,? (?:actually|therefore|indeed|thus|then|about|approximately))?)"
_NUMBER_AHEAD = r"(?![\s*]*\d+[.)] \w)(?=(?:\$|\\\()?(?:[a-z] *= *)?(?:- *|\+)?\(?-?(?:\.?\d|\\[a-z]))"  # no list item
STATED_NUMBER = re.compile(
    rf"\\(?:boxed|fbox) *(?!\{{\s*\}})(?=({BRACED}|.+))"
    rf"|(?:####[\s*]*(?i:(?:final )?answer[\s*:]*)?|{_ANSWER}{_IS}[\s*:]*){_NUMBER_AHEAD}(?=(.+))"
    rf"|{_ANSWER}:[\s*]*{_NUMBER_AHEAD}(?=((?:[^a-zA-Z\n]|\\[a-z]+)+(?:[a-zA-Z]+\b[^\w\n]*){{0,3}})$)",
    re.MULTILINE,
)
CLAUSE_END = re.compile(r"[.,;] | \((?=[a-z]{2})| (?:because|since|as)\b")
_HEARSAY = r"(?i:\b(?:some|many|others|one|people)(?: \w+)? (?:would|might|may|could) (?:say|think|argue|choose|pick))"
# Words that can follow the option A, and cannot follow the article.
_NO_NOUN = (
    "is|was|would|seems|because|since|as|and|or|but|so|for|which|that|this|it|the|with|due|given (?:that|the)|based"
    "|here|in|on|by|from|not|rather than|instead|though|although|while|whereas|therefore|thus|if|when|after|according"
    "|considering|again|too|then"
)

SECONDS = 15  # of CPU time, so that a busy machine changes no verdict. Waiting is given three times as long
MEMORY_BYTES = 2**30
OUTPUT_BYTES = 2**20  # for what it prints, and for each file that it writes

# Success is a secret written after the last test, so that code which exits early does not pass.
RUNNER = """
import os, resource, sys
def main():
    seconds, memory, output, report = map(int, sys.argv[1:])
    limits = {"CPU": seconds, "AS": memory, "FSIZE": output, "CORE": 0, "NPROC": 0}
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
    secret, _, program = sys.stdin.buffer.read().partition(b"\\n")
    exec(compile(program, "answer.py", "exec", optimize=0), {"__name__": "answer"})
    os.write(report, secret)
main()
"""


def _normalized(text: str) -> str:
    """Without units and denied numbers, and with words such as `million` and `negative` written out."""
    text = re.sub("[¼-¾⅐-⅞]", lambda one: " " + unicodedata.normalize("NFKC", one[0]).replace("\u2044", "/"), text)
    text = re.sub(r"(?:\u2212|\u2013|\b[Nn]egative )(?=\\?\$?[\d\\])", "-", text)
    text = SCALED.sub(lambda one: str(Fraction(one[1].replace(",", "")) * SCALES[one[2]]), text)
    return DENIED.sub("not", UNITS.sub("", text))


def _value(latex: str) -> Fraction | None:
    """None unless all of it is one rational number. Only small arithmetic is parsed, so none needs a time limit."""
    latex = re.sub(r"\\(?:text|math)[a-z]*\{\s*(-?[\d.,/]+)[^{}]*\}", r"\1", latex).rpartition("=")[2].strip()
    if len(latex) > 100 or TOO_LARGE.search(latex):
        return None
    if PLAIN.fullmatch(latex) and not re.search("[ /]", latex):
        return Fraction(latex.replace(",", ""))
    from math_verify import LatexExtractionConfig, parse  # slow to import, and seldom needed
    from sympy import Float, Rational

    latex = re.sub(r"(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", latex))
    latex = re.sub(r"(?<=\d)\(", r"\\times (", latex.replace("nicefrac", "frac"))  # or 2(3) would be a mixed number
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    try:
        (parsed,) = parse(f"${latex}$", [LatexExtractionConfig()], "no_fallback", parsing_timeout=None)
        exact = parsed.xreplace({number: Rational(str(number)) for number in parsed.atoms(Float)}).doit()
    except Exception:  # nothing was found, or sympy cannot evaluate it
        return None
    return Fraction(exact.p, exact.q) if getattr(exact, "is_Rational", False) else None


def _values_in(text: str) -> list[Fraction | None]:
    """Of each formula, pair and plain number in running text."""
    return [_value(found[1] or found[2] or found[0]) for found in MATH.finditer(text)]


def _own_reply(text: str, is_answered: Callable[[str], object]) -> str:
    """Up to the next question. What only may be one counts as one once an answer has been given."""
    text = NEXT_QUESTION.split(text)[0]
    starts = (found.start() for found in POSSIBLE_QUESTION.finditer(text))
    return text[: next((start for start in starts if is_answered(text[:start])), None)]


def only_number(text: str) -> Fraction | None:
    """The text's value, if it is one number and nothing else."""
    text = _normalized(text).strip()
    is_formula = MATH.fullmatch(text) or re.fullmatch(r"-?\d*\\[a-z]+[^a-zA-Z]*", text)
    return _value(text.strip("$")) if is_formula else None


def final_number(text: str) -> Fraction | None:
    """The last number that is stated as the answer (after ####, in a box or in words), else the last of all."""
    text = _own_reply(_normalized(text), lambda start: STATED_NUMBER.search(start) or only_number(start) is not None)
    if not (stated := STATED_NUMBER.findall(text)):
        return next(reversed(_values_in(text)), None)
    box, *words = stated[-1]
    if box:
        return _value(box[1:-1] if re.fullmatch(BRACED, box) else box.strip("{$"))
    if re.match(r"[-\d.]+(?:, | or )-?[\d.]+\W*$", statement := "".join(words)):  # two answers are none
        return None
    clause = CLAUSE_END.split(statement)[0].rpartition("=")[2].strip(" .*")
    is_formula = not re.search(r"(?<![\\a-z])[a-z]{2}", clause, re.IGNORECASE) and not re.search(r"\$|\\\(", clause)
    return _value(clause) if is_formula else next(iter(_values_in(clause)), None)


def same_answer(reply: str, reference: str) -> bool:
    """By the number if the reference is one or states one, and otherwise word for word."""
    if only_number(reference) is not None or STATED_NUMBER.search(reference):
        return final_number(reference) is not None and final_number(reply) == final_number(reference)
    return reply.split() == reference.split()


def gsm8k_authors_answer(text: str) -> str | None:
    """The rule of Cobbe et al.: what follows the first `#### `, without commas. It is compared as a string."""
    found = re.search(r"#### (-?[\d.,]+)", text, re.ASCII)
    return found and found[1].replace(",", "")


def _with_options_as_letters(text: str, letters: str, options: Sequence[str]) -> str:
    """A letter beside its option's own text becomes that letter in brackets, whatever words the text holds."""
    for letter, option in sorted(zip(letters, options, strict=False), key=lambda pair: -len(pair[1])):
        own = rf"\**(?i:{re.escape(option.strip(' .'))})\**"
        pattern = rf"(?<!\w)(?:{own},? \((?:[Oo]ption )?{letter}\)|\(?{letter}[.):]?\**[ -]+{own}(?!\w))"
        text = re.sub(pattern, f"({letter})", text) if option.strip(" .") else text
    return text


def chosen_letter(text: str, letters: str, options: Sequence[str] = ()) -> str | None:
    """The last letter that is stated as the answer, else the option that opens the reply, else the only one marked.

    `options` are their texts. A letter that is denied, or put into others' mouths, is not chosen.
    """
    one = rf"(?i:option |choice )?[*(]*[{letters}]\b[*)]*"
    denied = rf"(?:\bnot|n't(?: be)?|\b(?:rather than|instead of|neither|nor|unlike)) {one}(?:,? (?:n?or )?{one})*"
    wrong = rf"{one} (?:is|would be) (?:not\b|wrong|incorrect)"
    text = re.sub(rf"{denied}|{wrong}|{_HEARSAY}[^.\n]*", "none", _with_options_as_letters(text, letters, options))
    article = rf"(?<!(?i:option|letter|choice) )[AI] (?!(?i:{_NO_NOUN})(?![\w-]))[*_\"]*(?:[a-z\d]|[A-Z][a-zA-Z])"
    letter = rf"(?!{article})([{letters}])(?!\w|'s)"
    named = (
        rf"(?:####(?!#)|\\boxed|{_CHOSEN}|{_ANSWER}(?::|{_IS}))"
        r"(?:\W|\\boxed|\\(?:text|math)[a-z]*|(?i:option|letter|choice))*"
    )
    statement = re.compile(
        rf"\A[\s*(\[\"]*{letter}[^\w\n]*$"
        rf"|{named}(?:{letter}(\W* or \W?[{letters}]\b)?|([{letters.lower()}])(?=\)|[.*}}]* *$))"
        rf"|(?<!\w){letter}\W? is (?:the )?(?:correct|right|best|answer)\b(?! (?:about|only|if|in|for|that|when)\b)",
        re.MULTILINE,
    )
    text = _own_reply(text, lambda start: statement.search(start) or re.match(rf"\s*\(?[{letters}][.)]", start))
    if stated := statement.findall(text):
        answer = "".join(stated[-1]).upper()
        return answer if len(answer) == 1 else None  # "A or B" is no answer
    marked = re.findall(rf"(?:(?<![\w°])(?<!not )(?=[{letters}](?:[.):\]]|\s*\Z))|\A\s*){letter}", text)
    opening = re.match(rf"[\s*]*(?:Option )?\(?([{letters}])[.):](?!\W*(?:or|and|is)\b)", text)
    if opening and marked[:2] != list(letters[:2]):  # A and then B begin a list of the options
        return opening[1]
    return marked[0] if len(set(marked)) == 1 else None


def code_in(text: str) -> str:
    """What stands before a closing fence, or else in the first fenced block."""
    before = re.split(r"^[ \t]*```|```\s*\Z", text, maxsplit=1, flags=re.MULTILINE)[0]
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


def json_structure(value: Any) -> Any:
    """Its keys, nesting and types, without its values."""
    if isinstance(value, dict):
        return {key: json_structure(part) for key, part in value.items()}
    if isinstance(value, list):
        return [json_structure(part) for part in value]
    return float if type(value) is int else type(value)


def passes(program: str, seconds: int = SECONDS) -> bool:
    """Whether the program runs to its end within the limits, which contain accidents and not malice."""
    require(sys.platform == "linux", "Generated code is run only on Linux, where its memory can be limited.")
    secret = secrets.token_hex(16).encode()
    with (
        tempfile.TemporaryDirectory(prefix="ccdd-code-", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as report,
        Path(scratch, ".output").open("wb") as output,
    ):
        limits = (seconds, MEMORY_BYTES, OUTPUT_BYTES, report.fileno())
        process = subprocess.Popen(
            [sys.executable, "-I", "-B", "-c", RUNNER, *map(str, limits)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=scratch,
            env={"HOME": scratch, "TMPDIR": scratch, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            pass_fds=[report.fileno()],
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(secret + b"\n" + program.encode(errors="replace"), 3 * seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # and whatever it started
            process.wait()
        report.seek(0)
        return process.returncode == 0 and report.read() == secret
