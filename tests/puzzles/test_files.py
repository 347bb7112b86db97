import gzip

import pytest

from ccdd.common.errors import UserError
from ccdd.puzzles.base import load_puzzle
from ccdd.puzzles.files import read_problems

P, A = "1004001020000300", "1234341221434321"
SUM, STEPS = "2,4,7,20", "7-2=5,5*4=20"


@pytest.fixture
def read(tmp_path):
    def read(content, name="sudoku", size=4, need_answers=False):
        path = tmp_path / "puzzles.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_problems(path, load_puzzle(name), size, need_answers)

    return read


@pytest.mark.parametrize(
    "content",
    [
        f"{P},{A}",
        f"quizzes,solutions\r\n{P},{A}\r\n\r\n,\r\n",
        f"\ufeff{P},{A}\n",
        f"My Sudoku puzzles, 2024-01-05\n\nquizzes,solutions\n{P},{A}\n",
        f"Puzzles,\n{P},{A}\n",
        f"4x4 Sudoku\n{P},{A}\n",
        f"{P.replace('0', '.')}  {A}\n",
        f"{P}\t{A}\n",
        f'"{P}"; "{A}"\n',
        f"id,Solution,Puzzle,rating\n7,{A},{P},easy\n",
        f'{{"output": "{A}", "input": "{P}"}}\n',
        f"{P},{A}\n".encode("utf-16"),
        f"Grilles d'été\n{P},{A}\n".encode("cp1252"),
        gzip.compress(f"{P},{A}\n".encode(), mtime=0),
    ],
)
def test_sudoku_files(read, content):
    assert read(content) == [(P, A)]


@pytest.mark.parametrize(
    "content",
    [
        f'input,output\n"{SUM}","{STEPS}"\n',
        f'"{SUM}","{STEPS}"\n',
        f"{SUM}\t{STEPS}\n",
        f"prompt answer\n{SUM} {STEPS}\n",
        "02, 4, 7, 20  7 - 2 = 5, 5 * 4 = 20\n",
        f'Countdown test set\n{{"prompt": "{SUM}", "answer": "{STEPS}"}}\n',
    ],
)
def test_prompts_with_commas(read, content):
    assert read(content, "countdown", 3) == [(SUM, STEPS)]


def test_only_a_test_file_may_lack_answers(read):
    assert read(f"{P}\n{P},\n") == [(P, ""), (P, "")]
    assert read(f"{SUM}\n", "countdown", 3) == [(SUM, "")]
    with pytest.raises(UserError, match="line 2: The puzzle has no answer"):
        read(f"{P},{A}\n{P}\n", need_answers=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{P[:-1]},{A}", "15 cells"),
        (f"{P[:-3]}abc,{A}", "Cell 14"),
        (f"oops,{A}", "Cell 1"),
        ("1.004E+15,1.23434E+15", "spreadsheet"),
        ("0" * 81, "size 9, but data.size is 4"),
        (f"{P},2134342112434312", "does not solve"),
        ("11" + "0" * 14, "repeats a clue"),
        (f"{P},{A},5", "3 fields"),
        (f'{{"input": "{P}"', "not valid JSON"),
        (f'{{"input": {P}}}', "must be strings"),
        (f'{{"grid": "{P}"}}', "No key names"),
    ],
)
@pytest.mark.parametrize("before", [0, 2])
def test_a_malformed_line_is_refused_even_if_first(read, line, message, before):
    with pytest.raises(UserError, match=rf"puzzles\.csv, line {before + 1}: .*{message}"):
        read(f"{P},{A}\n" * before + f"{line}\n{P},{A}\n")


def test_other_refusals(read):
    with pytest.raises(UserError, match="line 2"):
        read(f"{P},{A}\nsome words\n")
    with pytest.raises(UserError, match="holds no puzzles"):
        read("quizzes,solutions\n")
    with pytest.raises(UserError, match=r"line 1: .*'abc'"):
        read(f"2,abc,7,20\n{SUM}\n", "countdown", 3)
    with pytest.raises(UserError, match=r"line 2: .*Put quotes"):
        read(f"input,output\n{SUM},{STEPS}\n", "countdown", 3)
    with pytest.raises(UserError, match="no assignment satisfies"):
        read("1,1,1/6,6,6\n", "sat", 5)
