import gzip

import pytest

from ccdd import UserError
from ccdd.data.sources.build import make_source
from ccdd.data.tokenizers.tokenizer import fit_chars
from ccdd.puzzles import grade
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


def test_only_a_test_file_may_have_placeholders_for_answers(read, caplog):
    content = '{"input": "2,3,4,1,24", "output": "=24"}\n{"input": "1,1,4,6,24", "output": 24}\n'
    assert read(content, "countdown", 4) == [("2,3,4,1,24", ""), ("1,1,4,6,24", "")]
    assert "Ignored 2 answers that do not solve their puzzles, the first at" in caplog.text
    with pytest.raises(UserError, match="line 1: The answer does not solve"):
        read(content, "countdown", 4, need_answers=True)


@pytest.mark.parametrize(
    "content",
    [
        "c five variables\np cnf 5 2\n1 -2 3 0\n-1 4 -5 0\n",
        "c SATLIB\nc\np cnf 5  2 \n 1 -2 3 0\n-1 4 -5 0\n%\n0\n\n",
        "p cnf 5 2\r\n1 -2\r\nc in between\r\n3 0 -1\t4 -5",
    ],
)
def test_dimacs(read, content):
    assert read(content, "sat", 5) == [("1,7,3/6,4,0", "")]


def test_a_folder_of_dimacs_files_is_solved_for_training(tmp_path):
    folder = tmp_path / "formulas"
    folder.mkdir()
    for number in range(3, 10):
        (folder / f"{number}.cnf").write_text(f"p cnf 9 3\n-1 -1 -1 0\n1 2 1 0\n-2 -9 {number} 0\n")
    source = make_source({"kind": "puzzle", "puzzle": "sat", "size": 9, "train": str(folder), "test_size": 1})
    records = list(source.corpus("train", 64, tmp_path).records())
    assert [record.prompt for record in records] == [f"b,b,b/1,2,1/c,j,{number}" for number in range(3, 9)]
    assert all(record.text.startswith("b,2,") and grade("sat", record.prompt, record.text) for record in records)


@pytest.mark.parametrize(
    ("content", "size", "message"),
    [
        ("p cnf 20 1\n1 -2 20 0", 5, "has 20 variables.*at most 9"),
        ("p cnf 7 1\n1 -2 7 0", 5, "has 7 variables.*data=sat7"),
        ("p cnf 7 1\n1 6 7 0", 7, "take it for a smaller one"),  # 6 and 7 would be the negations of 1 and 2
        ("p cnf 5 2\n1 2 3 0\n1 -2 0", 5, "Clause 2 has 2 literals"),
        ("p cnf 5 2\n1 2 3 0", 5, "announces 2 clauses, but there are 1"),
        ("p cnf 5 1\n1 2 6 0", 5, "puzzles.csv: '6' is not a literal"),
        ("p cnf 5 2\n1 1 1 0\n-1 -1 -1 0", 5, "no assignment satisfies"),
    ],
)
def test_a_formula_that_does_not_fit_gets_its_reason(read, content, size, message):
    with pytest.raises(UserError, match=message):
        read(content, "sat", size)


def test_a_formula_must_leave_room_for_its_answer(read):
    source, tokenizer = make_source({"kind": "puzzle", "puzzle": "sat", "size": 5}), fit_chars(["0123456789,/"])
    problems = read("p cnf 5 2\n1 -2 3 0\n-1 4 5 0\n", "sat", 5)
    source.require_room(problems, tokenizer, 11 + 1 + 9)
    with pytest.raises(UserError, match="takes 11 tokens and its answer at least 9, but the model reads 20"):
        source.require_room(problems, tokenizer, 20)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{P[:-1]},{A}", "15 cells"),
        (f"{P[:-3]}abc,{A}", "Cell 14"),
        (f"oops,{A}", "Cell 1"),
        ("1.004E+15,1.23434E+15", "spreadsheet"),
        ("0" * 81, "size 9, but data.size is 4"),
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
    with pytest.raises(UserError, match=r"DIMACS formula\. Use data=sat5"):
        read("p cnf 5 1\n1 2 3 0\n")
    with pytest.raises(UserError, match="holds no puzzles"):
        read("quizzes,solutions\n")
    with pytest.raises(UserError, match=r"line 1: .*'abc'"):
        read(f"2,abc,7,20\n{SUM}\n", "countdown", 3)
    with pytest.raises(UserError, match=r"line 2: .*Put quotes"):
        read(f"input,output\n{SUM},{STEPS}\n", "countdown", 3)
    with pytest.raises(UserError, match="no assignment satisfies"):
        read("1,1,1/6,6,6\n", "sat", 5)
