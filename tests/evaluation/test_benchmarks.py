import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ccdd.common.errors import UserError
from ccdd.data.sources.rows import TableOptions
from ccdd.evaluation.probing import graders, sandbox
from ccdd.evaluation.probing.benchmarks import ARC, GSM8K, MBPP, Item, JsonSchema, Own

OPTIONS = TableOptions()


def test_gsm8k_references_pass_and_altered_ones_fail(public_data):
    path = public_data / "gsm8k/test.jsonl"
    items, answers = GSM8K().items(str(path), OPTIONS), [json.loads(line)["answer"] for line in path.open()]
    assert len(items) == 1319 and all(map(GSM8K().grade, items, answers))
    assert not any(GSM8K().grade(item, answer + "1") for item, answer in zip(items, answers, strict=True))


def test_arc_references_pass_and_other_letters_fail(public_data):
    items = ARC().items(str(public_data / "arc/arc_challenge_test.jsonl"), OPTIONS)
    assert len(items) == 1172 and items[0].question.endswith("\nD. Planetary gravity will become stronger.")
    for item in items:
        right = [letter for letter in "ABCDE" if ARC().grade(item, f"The answer is {letter}.")]
        assert right == [item.reference["letter"]]


def test_json_references_pass_and_altered_ones_fail(public_data):
    items = JsonSchema().items(str(public_data / "json_mode_eval/jme_schemas.jsonl"), OPTIONS)
    assert len(items) == 100 and '- ssid: "OfficeNetSecure"' in items[0].question
    for item in items:
        text, key = json.dumps(item.reference, indent=1, sort_keys=True), next(iter(item.reference))
        assert JsonSchema().grade(item, text + "\n```\nDone.")
        altered = (text[:-1], json.dumps({**item.reference, key: "?"}), json.dumps({**item.reference, "more": 1}))
        assert not any(JsonSchema().grade(item, answer) for answer in altered)
    assert not graders.same_json({"a": [True]}, {"a": [1]}) and graders.same_json(1.0, 1)


def test_mbpp_references_pass_and_altered_ones_fail(public_data):
    path = public_data / "mbpp/sanitized-mbpp.json"
    items = MBPP().items(str(path), OPTIONS)
    codes = [row["code"] for row in json.loads(path.read_text()) if 11 <= row["task_id"] <= 510]
    assert len(items) == 257
    assert [
        i for i, (item, code) in enumerate(zip(items, codes, strict=True)) if not MBPP().grade(item, code + "\n```")
    ] == []
    assert not any(
        MBPP().grade(item, code.replace("return", "return 'no',")) for item, code in zip(items[:8], codes, strict=False)
    )


@pytest.mark.parametrize(
    "program",
    [
        "while True: pass",
        "import time; time.sleep(60)",
        "hog = []\nwhile True: hog.append(bytearray(2**27))",
        "while True: print('x' * 1000)",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "input()",
        "def broken(",
    ],
)
def test_code_that_misbehaves_is_wrong_and_harmless(program, capfd):
    assert not sandbox.passes(program + "\nassert True", seconds=1)
    assert capfd.readouterr() == ("", "")


def test_code_runs_in_a_scratch_folder_without_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "private")
    assert sandbox.passes("import os; open('a.txt', 'w').write('a'); assert 'HF_TOKEN' not in os.environ")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("read", "text", "expected"),
    [
        (graders.final_number, "3 + 4 = 7\n#### $1,200.50 each, or 5", 1200.5),
        (graders.final_number, "so 10-4 is 6.", 6),
        (graders.final_number, "#### -3", -3),
        (graders.final_number, "no idea", None),
        (graders.final_number, "#### Step 1: eggs\n#### 2. Sum\n#### 18", 18),
        (graders.final_number, r"$\boxed{70{,}000}$ dollars for 9 eggs", 70_000),
        (graders.final_number, "#### 9 * 2 = 18", 18),
        (graders.final_number, "#### \u2212\\$10", -10),
        (graders.final_number, " 18\n\nQuestion: 3 + 4\nAnswer: 7", 18),
        (graders.final_number, "about 3/2", 1.5),
        (graders.json_in, '```json\n{"a": "```"}\n```', {"a": "```"}),
        (graders.code_in, "f = lambda x: x\n```\nThis works", "f = lambda x: x"),
        (graders.code_in, "Sure:\n```python\ndef f():\n  pass\n```\nok", "def f():\n  pass"),
        (graders.code_in, "def f():\n  pass\n```\nSee:\n```python\nf()\n```", "def f():\n  pass"),
        *(
            (lambda text: graders.chosen_letter(text, "ABCD"), text, letter)
            for text, letter in {
                " B": "B",
                "A planet spins faster, so the answer is (C).": "C",
                "Option A is wrong, so the answer is D": "D",
                "**Answer:** A": "A",
                "D. A rock": "D",
                "A rock": None,
                r"The final answer is $\boxed{C}$.": "C",
                "The correct answer is option C, because A. is wrong and D. too.": "C",
                "Answer A is wrong. The correct answer is C.": "C",
                "A. no\nB. no\nC. yes\nSo C is right.": "C",
                "A 50 kg cart needs more force, so (C)": "C",
                " C\n\nWhy?\nAnswer: B": "C",
                "A. no\nB. no": None,
                "Because": None,
            }.items()
        ),
    ],
)
def test_answers_are_read_out_of_replies(read, text, expected):
    assert read(text) == expected


def test_the_hubs_columns_are_read(tmp_path):
    (tmp_path / "data").mkdir()
    row = {"input": ["A cat"], "schema": ['{"type": "object"}'], "output": ['{"a": 1}']}
    pq.write_table(pa.table(row), tmp_path / "data/test-00000-of-00001.parquet")
    assert JsonSchema().items(str(tmp_path), OPTIONS)[0][:2] == ("A cat", {"a": 1})
    row = {"question": ["Q"], "choices": [{"text": ["x", "y"], "label": ["1", "2"]}], "answerKey": ["2"]}
    pq.write_table(pa.table(row), tmp_path / "arc.parquet")
    assert ARC().items(str(tmp_path / "arc.parquet"), OPTIONS)[0][:2] == (
        "Q\nA. x\nB. y",
        {"letter": "B", "letters": "AB"},
    )


def test_a_users_file(tmp_path):
    path = tmp_path / "own.jsonl"
    path.write_bytes('{"prompt": "é?", "answer": ["4", "four"]}\r\n\r\n{"Prompt": "b", "answer": 7}'.encode("utf-16"))
    items = Own().items(str(path), OPTIONS)
    assert items == [Item("é?", ["4", "four"]), Item("b", ["7"])]
    verdicts = [
        [Own(match).grade(items[1], reply) for reply in (" 7\n", "It is 7.0", "17")] for match in ("exact", "number")
    ]
    assert verdicts == [[True, False, False], [True, True, False]]
    assert [Own("contains").grade(items[0], reply) for reply in ("Four legs", "fourteen")] == [True, False]
    assert not any(Own("contains").grade(items[0], reply) for reply in ("2.4", "-4", "4.5"))
    path.write_text('{"prompt": "a", "answer": "b"}\n{"prompt": "c"}')
    with pytest.raises(UserError, match="line 2 has no value for 'answer'"):
        Own().items(str(path), OPTIONS)
