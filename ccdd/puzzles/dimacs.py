"""A formula in DIMACS CNF, as a 3-SAT prompt."""

import re
from collections.abc import Iterator

from ccdd.common.errors import UserError, require
from ccdd.data.sources.lines import Lines
from ccdd.puzzles.sat import LITERALS, Sat

HEADER = re.compile(r"\s*p\s+cnf\s+(\d{1,18})\s+(\d{1,18})\s*", re.ASCII)
LITERAL = re.compile(r"[-+]?\d{1,18}", re.ASCII)


def is_dimacs(lines: Lines) -> bool:
    return lines.path.suffix.lower() == ".cnf" or any(map(HEADER.fullmatch, lines.opening))


def _statements(lines: Lines) -> Iterator[str]:
    """The lines that are not comments, up to the % with which SATLIB ends a formula."""
    for line in lines:
        if line.lstrip().startswith("%"):
            return
        if line.strip() and not line.lstrip().startswith("c"):
            yield line


def read_formula(lines: Lines, size: int) -> str:
    """The file's one formula, for a model of `size` variables. The caller adds the place to any error."""
    statements = _statements(lines)
    header = HEADER.fullmatch(next(statements, ""))
    if header is None:
        raise UserError("A DIMACS file starts with a line such as 'p cnf 5 41', after any comments. Add it.")
    variables, announced = int(header[1]), int(header[2])
    fitting = min((known for known in LITERALS if known >= variables), default=None)
    fix = f"Use data=sat{fitting}." if fitting else f"The models read at most {max(LITERALS)}. Give smaller formulas."
    require(fitting == size, f"The formula has {variables} variables, but the data is of {size}. {fix}")

    clauses: list[list[str]] = [[]]
    for word in (word for line in statements for word in line.split()):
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
