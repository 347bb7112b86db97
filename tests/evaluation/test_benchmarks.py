import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ccdd
from ccdd import UserError
from ccdd.data.sources.files import TableOptions
from ccdd.evaluation.probing import graders
from ccdd.evaluation.probing.problems import ARC, GSM8K, MBPP, Item, JsonSchema, ProblemSet, UserFile
from ccdd.evaluation.settings import ProbeOptions

OPTIONS = TableOptions()


def test_gsm8k_references_pass_and_altered_ones_fail(public_data):
    path = public_data / "gsm8k/test.jsonl"
    items, answers = GSM8K().items(str(path), OPTIONS), [json.loads(line)["answer"] for line in path.open()]
    assert len(items) == 1319 and all(map(GSM8K().grade, items, answers))
    assert all(map(GSM8K().their_grade, items, answers))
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
    assert not graders.passes(program + "\nassert True", seconds=1)
    assert capfd.readouterr() == ("", "")


def test_code_runs_in_a_scratch_folder_without_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "private")
    assert graders.passes("import os; open('a.txt', 'w').write('a'); assert 'HF_TOKEN' not in os.environ")
    assert not list(tmp_path.iterdir())


def test_the_hubs_columns_are_read(tmp_path):
    (tmp_path / "data").mkdir()
    row = {"input": ["A cat"], "schema": ['{"type": "object"}'], "output": ['{"a": 1}']}
    pq.write_table(pa.table(row), tmp_path / "data/test-00000-of-00001.parquet")
    assert JsonSchema().items(str(tmp_path), OPTIONS)[0][:2] == ("A cat", {"a": 1})
    row = {"question": ["Q"], "choices": [{"text": ["x", "y"], "label": ["1", "2"]}], "answerKey": ["2"]}
    pq.write_table(pa.table(row), tmp_path / "arc.parquet")
    assert ARC().items(str(tmp_path / "arc.parquet"), OPTIONS)[0][:2] == (
        "Q\nA. x\nB. y",
        {"letter": "B", "letters": "AB", "options": ["x", "y"]},
    )


def test_a_users_file(tmp_path):
    path = tmp_path / "own.jsonl"
    path.write_bytes('{"prompt": "é?", "answer": ["4", "four"]}\r\n\r\n{"Prompt": "b", "answer": 7}'.encode("utf-16"))
    items = UserFile().items(str(path), OPTIONS)
    assert items == [Item("é?", ["4", "four"]), Item("b", ["7"])]
    verdicts = [
        [UserFile(match).grade(items[1], reply) for reply in (" 7\n", "It is 7.0", "17")]
        for match in ("exact", "number")
    ]
    assert verdicts == [[True, False, False], [True, True, False]]
    assert [UserFile("contains").grade(items[0], reply) for reply in ("Four legs", "fourteen")] == [True, False]
    assert not any(UserFile("contains").grade(items[0], reply) for reply in ("2.4", "-4", "4.5"))
    path.write_text('{"prompt": "a", "answer": "b"}\n{"prompt": "c"}')
    with pytest.raises(UserError, match="line 2 has no value for 'answer'"):
        UserFile().items(str(path), OPTIONS)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_the_model_gets_a_users_prompt_as_it_is_written(tmp_path, gpt2, llada, suffix):
    prompts, path = ["The cat ", "def f():\n", "    a = 1", "a\n\nb", "e\u0301"], tmp_path / f"own.{suffix}"
    with path.open("w", newline="", encoding="utf-8") as file:
        if suffix == "csv":
            csv.writer(file).writerows([("prompt", "answer"), *((prompt, "x") for prompt in prompts)])
        else:
            file.writelines(json.dumps({"prompt": prompt, "answer": "x"}) + "\n" for prompt in prompts)
    problems = ProblemSet.of_table(ProbeOptions(file=str(path), new_tokens=2))
    assert [item.question for item in problems.items] == prompts
    for model in (ccdd.load(folder, chat=False) for folder in (gpt2, llada)):
        given = [canvas.tokens[: canvas.given_end] for canvas in problems.canvases(model)]
        assert given == [model.spec.tokenizer.encode(prompt) for prompt in prompts]
        assert model.spec.tokenizer.decode(given[0]) == "The cat "


@pytest.mark.parametrize(
    ("benchmark", "reference", "reply", "ours", "theirs", "readable"),
    [
        (GSM8K(), "1200", "#### 1,200", True, True, True),
        (GSM8K(), "12", "#### 10\nNo.\n#### 12", True, False, True),
        (GSM8K(), "10", "#### 10\nNo.\n#### 12", False, True, True),
        (GSM8K(), "12", "It makes 12.", True, False, True),
        (GSM8K(), "12", "I cannot say.", False, False, False),
        (JsonSchema(), {"a": [1]}, '{"a": [2.5]}', False, True, True),
        (JsonSchema(), {"a": [1]}, '{"a": ["1"]}', False, False, True),
        (JsonSchema(), {"a": [1]}, '{"a": [1', False, False, False),
        (ARC(), {"letter": "A", "letters": "AB", "options": ["x", "y"]}, "B", False, None, True),
        (ARC(), {"letter": "A", "letters": "AB", "options": ["x", "y"]}, "Maybe", False, None, False),
        (MBPP(), {"imports": [], "tests": []}, "def broken(", False, None, False),
        (UserFile("number"), [r"\frac{1}{2}"], "0.5", True, None, True),
        (UserFile("number"), ["1"], "one", False, None, False),
        (UserFile(), ["a"], " \n", False, None, False),
    ],
)
def test_a_reply_is_graded_by_our_rule_and_the_authors(benchmark, reference, reply, ours, theirs, readable):
    problems = ProblemSet(benchmark, [Item("?", reference)], None)
    assert problems.grade([reply]).tolist() == [ours]
    (item,) = problems.items
    assert (benchmark.readable(item, reply), benchmark.their_grade(item, reply)) == (readable, theirs)
