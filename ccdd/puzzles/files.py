"""The problems in a file: JSON lines, a table, a puzzle on each line, or a DIMACS formula.

A prompt may hold commas and spaces itself, so the rules help to divide the lines of a text file into fields.
"""

import csv
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any

from ccdd.common.errors import UserError, located, require
from ccdd.data.sources.columns import Columns, Row
from ccdd.data.sources.files import SUFFIXES, FileOptions, find_files, suffix_of
from ccdd.data.sources.reader import advising, read_whole
from ccdd.puzzles.base import Problem, Puzzle
from ccdd.puzzles.sat import LITERALS, Sat

logger = logging.getLogger(__name__)
LONGEST_LINE = 2**16
PROMPT_NAMES = ("input", "prompt", "puzzle", "quiz", "quizzes", "question", "problem")
ANSWER_NAMES = ("output", "answer", "solution", "response")
GAP = re.compile(r"(?<=[\w.])\s+(?=[\w.])")  # whitespace that is not beside a separator
WORD = re.compile(r"[^\W\d_]{3}")
DATE_OR_TIME = re.compile(r"\b(\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4}|\d\d?:\d\d(:\d\d)?)\b")
SHORTEST_DATA = 12  # a run of this many of a puzzle's characters is not part of a title
BY_POSITION = ("prompt", "answer")
DIMACS = re.compile(r"\s*p\s+cnf\s+(\d{1,18})\s+(\d{1,18})\s*", re.ASCII)
LITERAL = re.compile(r"[-+]?\d{1,18}", re.ASCII)


def read_problems(location: str | Path, rules: Puzzle, size: int, need_answers: bool) -> list[Problem]:
    """Every problem of a file, a folder or a glob, normalised and checked. The first that is malformed is refused.

    Without `need_answers`, an answer that does not solve its problem is dropped, since the rules do the grading.
    """
    problems, wrong = [], []
    for path in find_files([str(location)], "data.train" if need_answers else "data.test"):
        for row in _rows(path, rules, size, need_answers):
            with located(row.place):
                prompt, answer = _texts(row, need_answers)
                problems.append(_checked(prompt, answer, rules, size, need_answers))
            if answer.strip() and not problems[-1].answer:
                wrong.append(row.place)
    require(problems, f"{location} holds no puzzles. Give a file with one on each line.")
    if wrong:
        logger.warning("Ignored %d answers that do not solve their puzzles, the first at %s", len(wrong), wrong[0])
    if missing := sum(not problem.answer for problem in problems):
        logger.warning("%d of the %d puzzles in %s have no reference answer", missing, len(problems), location)
    return problems


def _rows(path: Path, rules: Puzzle, size: int, need_answers: bool) -> Iterator[Row]:
    """A DIMACS formula has no answer, so for training it is solved."""
    kind = SUFFIXES.get(suffix_of(path))
    binary = kind in ("parquet", "arrow")
    # Puzzles are ASCII, so a title or another column may be in any encoding.
    options = FileOptions(format=kind if binary else "txt", document="line", encoding="latin-1")
    with advising({}):
        rows = list(read_whole(path, options, Columns({}, LONGEST_LINE)))
    if binary:
        yield from rows
    elif suffix_of(path) == ".cnf" or any(DIMACS.fullmatch(row.values["text"]) for row in rows[:1000]):
        require(isinstance(rules, Sat), f"{path} is a DIMACS formula. Use data=sat5, sat7 or sat9.")
        with located(str(path)):
            prompt = _formula(rows, size)
            answer = rules.solution(prompt) if need_answers and isinstance(rules, Sat) else ""
        yield Row({"prompt": prompt, "answer": answer}, str(path))
    else:
        yield from _split_lines(rows, rules)


def _split_lines(lines: list[Row], rules: Puzzle) -> Iterator[Row]:
    names: Sequence[str] = BY_POSITION
    delimiter, started = None, False
    for row in lines:
        line = row.values["text"]
        if not line.strip().strip(',;|"\t '):
            continue
        with located(row.place):
            if line.lstrip().startswith(("{", "[")):
                values = _json_object(line)
            elif WORD.search(line) and (header := _table_header(line)):
                names, delimiter = header
                continue
            elif not started and names is BY_POSITION and _is_title(line, rules):
                logger.warning("%s is taken for a title and skipped: %r", row.place, line.strip()[:60])
                continue
            else:
                fields = _fields(line, delimiter or _delimiter(line, "," not in rules.alphabet or '"' in line))
                require(
                    not any(fields[len(names) :]),
                    f"The row has {len(fields)} fields, not {len(names)}. Put quotes around a field that holds "
                    "commas, and name further columns in a header such as puzzle,solution,rating.",
                )
                values = dict(zip_longest(names, fields[: len(names)], fillvalue=""))
        started = True
        yield Row(values, row.place)


def _column(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    """The first with one of the wanted names, in any case, singular or plural."""
    spellings = {*wanted, *(f"{name}s" for name in wanted)}
    return next((name for name in names if name.strip().lower() in spellings), None)


def _texts(row: Row, need_answer: bool) -> tuple[str, str]:
    prompt, answer = (_column(list(row.values), names) for names in (PROMPT_NAMES, ANSWER_NAMES))
    require(prompt, f"No key names the puzzle ({', '.join(PROMPT_NAMES)}). Give it one of these names.")
    given = "" if answer is None or row.values[answer] is None else row.values[answer]
    texts = row.values[str(prompt)], given if need_answer else str(given)
    require(all(isinstance(text, str) for text in texts), "The puzzle and its answer must be strings. Quote them.")
    return texts


def _checked(prompt: str, answer: str, rules: Puzzle, size: int, need_answer: bool) -> Problem:
    prompt, answer = rules.normalise(prompt), rules.normalise_answer(answer)
    found = rules.size_of(prompt)
    require(found == size, f"The puzzle has size {found}, but data.size is {size}. Choose the data of that size.")
    if answer and rules.solves(prompt, answer):
        return Problem(prompt, answer)
    require(not (need_answer and answer), "The answer does not solve the puzzle. Correct or remove the line.")
    reason = rules.contradiction(prompt)
    require(reason is None, f"The puzzle has no solution: {reason}. Correct or remove it.")
    require(not need_answer, "The puzzle has no answer, which training needs. Add it or remove the line.")
    return Problem(prompt, "")


def _json_object(line: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(item := json.loads(line), dict):
            return item
    raise UserError('The line is not valid JSON, or not an object. Write each like {"input": "...", "output": "..."}.')


def _delimiter(line: str, commas: bool) -> str | None:
    """The one outside quotes. None stands for whitespace."""
    bare = re.sub('"[^"]*"', "", line)
    return next((mark for mark in ("\t;|," if commas else "\t;|") if mark in bare), None)


def _fields(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None and '"' not in line:
        return GAP.split(line.strip())
    try:
        return [field.strip() for field in next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True))]
    except csv.Error as error:
        raise UserError(f"The row cannot be split into fields ({error}). Check its quotes.") from error


def _table_header(line: str) -> tuple[Sequence[str], str | None] | None:
    """The names of the columns, and their delimiter."""
    delimiter = _delimiter(line, commas=True)
    names = _fields(line, delimiter)
    prompt, answer = _column(names, PROMPT_NAMES), _column(names, ANSWER_NAMES)
    is_title = delimiter is None and len(names) != 1 + (answer is not None)  # such as "Sudoku puzzles"
    if prompt is None or is_title or any(name[:1].isdigit() for name in names):
        return None
    if prompt == names[0] and not any(names[1:]):  # a lone "Puzzles" may be a title above rows with answers
        return BY_POSITION, None
    return [name if name not in names[:place] else "" for place, name in enumerate(names)], delimiter


def _is_title(line: str, rules: Puzzle) -> bool:
    """Whether the line is prose. Anything that resembles a puzzle is read as one, and refused if it is not."""
    text = DATE_OR_TIME.sub("", line).strip().rstrip(",;|\t")
    return (
        WORD.search(text) is not None
        and sum(map(str.isalpha, text)) >= sum(map(str.isdigit, text))
        and not re.search(f"[{re.escape(rules.alphabet)}.]{{{SHORTEST_DATA}}}", text)
    )


def _formula(lines: list[Row], size: int) -> str:
    """The one formula of a DIMACS file, as a prompt of `size` variables. SATLIB ends a formula with %."""
    texts = takewhile(lambda text: not text.startswith("%"), (line.values["text"].strip() for line in lines))
    statements = (text for text in texts if not text.startswith("c"))
    header = DIMACS.fullmatch(next(statements, ""))
    if header is None:
        raise UserError("A DIMACS file starts with a line such as 'p cnf 5 41', after any comments. Add it.")
    variables, announced = int(header[1]), int(header[2])
    fitting = min((known for known in LITERALS if known >= variables), default=None)
    fix = f"Use data=sat{fitting}." if fitting else f"The models read at most {max(LITERALS)}. Give smaller formulas."
    require(fitting == size, f"The formula has {variables} variables, but the data is of {size}. {fix}")

    clauses: list[list[str]] = [[]]
    for word in (word for text in statements for word in text.split()):
        require(
            LITERAL.fullmatch(word) and abs(int(word)) <= variables,
            f"{word[:20]!r} is not a literal. Give one formula a file, with numbers from -{variables} to {variables}.",
        )
        if literal := int(word):
            clauses[-1].append(LITERALS[size][abs(literal) - 1][literal < 0])
        else:
            clauses.append([])
    while clauses and not clauses[-1]:  # the last clause need not end in 0
        clauses.pop()
    for number, clause in enumerate(clauses, 1):
        require(len(clause) == 3, f"Clause {number} has {len(clause)} literals, but the models read 3-SAT. Give it 3.")
    require(
        0 < len(clauses) == announced,
        f"The header announces {announced} clauses, but there are {len(clauses)}. Copy the file again, or correct it.",
    )
    prompt = "/".join(map(",".join, clauses))
    require(
        Sat().size_of(prompt) == size,
        f"A prompt shows that it has {size} variables by a negation, and for 9 by variable 8 or 9 as well. This "
        "formula lacks that, so a model would take it for a smaller one. Leave it out.",
    )
    return prompt
