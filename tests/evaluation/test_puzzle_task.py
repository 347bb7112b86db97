import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

import ccdd
from ccdd import Backbone, Problem
from ccdd.common.history import read_history
from ccdd.data.sources.build import make_source
from ccdd.evaluation import puzzles as task
from ccdd.evaluation.comparison import figures_of
from ccdd.evaluation.probing.problems import ProblemSet
from ccdd.evaluation.puzzles import FewShotExamples, few_shot_opening, puzzle_answer
from ccdd.puzzles.sudoku import Sudoku
from tests.support.runs import evaluate, launch, refusal, stored, train

SIZES = ("data.train_size=40", "data.valid_size=8", "data.test_size=10")
MODELS = ("mdit", "mdlm", "ar", "looped")


def predictions(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def write_problems(path, problems):
    path.write_text("".join(json.dumps({"input": prompt, "output": answer}) + "\n" for prompt, answer in problems))
    return f"data.test={path}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    options = ("experiment=countdown3", *SIZES, "seq_len=36")
    return {name: train(tmp_path_factory.mktemp(name), *options, f"model={name}") for name in MODELS}


def test_several_checkpoints_get_a_table_a_plot_and_their_predictions(runs, tmp_path, capsys):
    checkpoints = f"[{','.join(map(str, runs.values()))}]"
    results = evaluate(checkpoints, tmp_path, "task=puzzles", "steps=[1,2]", plot=True)["runs"]
    assert [(run["model"], run["accuracy"], run["problems"]) for run in results] == [
        (name, {"1": 0, "2": 0}, 10) for name in MODELS
    ]
    assert all(run["nfe"]["1"] == 1 < run["nfe"]["2"] <= 2 for run in results if run["model"] != "ar")
    assert len(predictions(tmp_path)) == 4 * 2 * 10
    assert "95% interval" in capsys.readouterr().out and (tmp_path / "puzzles.png").exists()


@pytest.mark.parametrize("name", MODELS)
def test_changing_the_reference_answers_changes_nothing_that_the_network_sees(runs, tmp_path, name, monkeypatch):
    prompts = ["1,2,3,6", "50,50,2,2"]
    references = (["1+2=3,3+3=6", "50/50=1,1*2=2"], ["2*3=6,6/1=6", "50-50=0,0+2=2"], ["", ""])
    forward, outcomes = Backbone.forward, []
    monkeypatch.setattr(task, "_plot", lambda *_: None)  # drawing takes most of the time
    for answers in references:
        seen = []
        monkeypatch.setattr(
            Backbone,
            "forward",
            lambda self, *a, seen=seen, **k: (
                seen.append([x.clone() for x in a[0] if torch.is_tensor(x)]) or forward(self, *a, **k)
            ),
        )
        file = write_problems(tmp_path / "test.jsonl", zip(prompts, answers, strict=True))
        evaluate(runs[name], tmp_path, "task=puzzles", "steps=2", "temperature=1", "data=countdown3", file)
        outcomes.append(([row["prediction"] for row in predictions(tmp_path)], seen))
    for texts, inputs in outcomes[1:]:
        assert texts == outcomes[0][0] and len(texts) == 2 and inputs
        torch.testing.assert_close(inputs, outcomes[0][1], rtol=0, atol=0)


def test_accuracy_follows_the_rules_and_their_grader_stands_beside_it(runs, tmp_path, monkeypatch):
    given = ["2*3=6,6/1=6", "1+2=3,3+4=7", "9+9=18", "rubbish"]  # right; right; invents numbers; malformed
    monkeypatch.setattr(task, "solve", lambda *inputs: [(text, 2) for text in given])
    problems = [
        ("1,2,3,6", "1+2=3,3+3=6"),
        ("1,2,4,7", given[1]),
        ("1,2,6,18", "1+2=3,3*6=18"),
        ("1,2,5,8", "1+2=3,3+5=8"),
    ]
    results = evaluate(
        runs["mdit"],
        tmp_path,
        "task=puzzles",
        "steps=2",
        "data=countdown3",
        write_problems(tmp_path / "t.jsonl", problems),
    )
    assert (results["accuracy"], results["accuracy_their_grader"]) == ({"2": 0.5}, {"2": 0.75})
    assert results["accuracy_ci"]["2"] == pytest.approx([0.15, 0.85], abs=0.001)
    assert figures_of("puzzles", [results]) == [{"accuracy steps=2": 0.5, "accuracy_their_grader steps=2": 0.75}]


def test_problems_from_the_training_data_are_left_out(runs, tmp_path, capsys):
    source = make_source(stored(runs["mdlm"])["ccdd"]["config"]["data"])
    file = write_problems(tmp_path / "test.jsonl", source.problems("train")[:3] + source.problems("test")[:2])
    results = evaluate(runs["mdlm"], tmp_path, "task=puzzles", "steps=2", "data=countdown3", file)
    assert (results["problems"], results["left_out"]) == (2, 3)
    assert "trained on 3 of these" in capsys.readouterr().err


def test_problems_that_a_parent_trained_on_are_left_out_from_any_folder(runs, tmp_path, monkeypatch, capsys):
    source = make_source(stored(runs["mdlm"])["ccdd"]["config"]["data"])
    file = write_problems(tmp_path / "test.jsonl", source.problems("train")[:3] + source.problems("test")[:2])
    shutil.copytree(runs["mdlm"], tmp_path / "parent")
    monkeypatch.chdir(tmp_path)
    tuned = train(tmp_path / "tuned", "checkpoint=parent", "data=countdown3", *SIZES, file, "seq_len=36")
    monkeypatch.chdir(tmp_path.parent)
    results = evaluate(tuned, tmp_path, "task=puzzles", "steps=2")
    assert (results["problems"], results["left_out"]) == (2, 3) and "may have" not in capsys.readouterr().err
    shutil.rmtree(tmp_path / "parent")
    assert evaluate(tuned, tmp_path, "task=puzzles", "steps=2")["problems"] == 5
    assert "may have trained on these" in capsys.readouterr().err


def test_a_test_file_that_now_holds_trained_problems_is_refused(tmp_path, capsys):
    problems = make_source({"kind": "puzzle", "train_size": 50}).problems("train")
    write_problems(known := tmp_path / "train.jsonl", problems[:40])
    file = write_problems(tmp_path / "test.jsonl", problems[40:45])
    options = ("data=sudoku4", "model=mdlm", f"data.train={known}", file, "seq_len=34")
    run = train(tmp_path / "run", *options)
    write_problems(tmp_path / "test.jsonl", problems[:5])
    command = ["evaluate", "task=puzzles", f"checkpoint={run}", f"output_dir={tmp_path}"]
    assert "have changed since training" in refusal(capsys, command)
    evaluate(train(tmp_path / "tuned", f"checkpoint={run}", *options), tmp_path, "task=puzzles", "steps=2")
    assert "may have trained on these" in capsys.readouterr().err
    write_problems(tmp_path / "test.jsonl", problems[44:])
    for is_gone in (False, True):
        assert evaluate(run, tmp_path, "task=puzzles", "steps=2")["problems"] == 6
        assert ("may have trained on these" in capsys.readouterr().err) == is_gone
        known.unlink(missing_ok=True)


def test_a_probe_gets_each_puzzle_once():
    problems = (source := make_source({"kind": "puzzle", "test_size": 3})).problems("test")
    found = ProblemSet.of_puzzles(SimpleNamespace(new_tokens=None), source, problems + problems[:2])
    assert [item.question for item in found.items] == [problem.prompt for problem in problems]


def test_the_callback_is_the_task_and_picks_the_best_checkpoint(tmp_path, monkeypatch):
    """Only the first validation is graded right, while the perplexity keeps falling."""
    graded = []
    monkeypatch.setattr(Sudoku, "grade", lambda _, *pair: graded.append(pair) or len(graded) <= 6)
    options = (
        "experiment=sudoku4",
        *SIZES,
        "seq_len=34",
        "validate_every=3",
        "validation.limit=8",
        "optimizer.lr=0.03",
    )
    run = train(tmp_path / "run", *options)
    history = read_history(run)
    assert [history[step]["val/accuracy"] for step in (3, 6)] == [0.75, 0]
    assert history[6]["val/ppl_bound"] < history[3]["val/ppl_bound"] and stored(run, "best")["global_step"] == 3
    last = graded[8:]
    evaluate(run, tmp_path, "task=puzzles", "task.split=valid", "steps=2")
    assert [(row["prompt"], row["prediction"]) for row in predictions(tmp_path)] == last
    assert len({answer for _, answer in last}) > 1


@pytest.mark.parametrize("name", ["ar", "looped"])
def test_baselines_train_sharded_with_the_callback(tmp_path, name):
    options = ("experiment=sudoku4", *SIZES, "seq_len=34", f"model={name}", "optimizer.eps=1e-5")
    options += ("loss.name=loops", "data.spelling=fixed") if name == "looped" else ()
    assert launch(tmp_path / "two", *options, "trainer.strategy=fsdp", ranks=2) == [0, 0]
    one = train(tmp_path / "one", *options)
    torch.testing.assert_close(stored(one)["state_dict"], stored(tmp_path / "two")["state_dict"], rtol=1e-3, atol=2e-5)


def test_an_outside_model_gets_the_examples_as_lines_or_as_turns(llama):
    few_shot = FewShotExamples("Do.", [Problem("1", "2")], 4)
    plain, chat = (ccdd.load(llama, chat=choice) for choice in (False, True))
    assert few_shot_opening(plain, few_shot, "3").given[0].text == "Do.\n\nProblem: 1\nAnswer: 2\n\nProblem: 3\nAnswer:"
    turns = AutoTokenizer.from_pretrained(llama).decode(few_shot_opening(chat, few_shot, "3").tokens)
    assert turns == "<s>user\nDo.\n\n1<|eot_id|>assistant\n2<|eot_id|>user\n3<|eot_id|>assistant\n"


def test_an_outside_model_is_graded_or_refused_when_the_prompt_does_not_fit(gpt2, llama, tmp_path, capsys):
    options = ["task=puzzles", "data=sudoku4", *SIZES, "steps=2", "task.limit=3"]
    assert "Lower task.shots" in refusal(capsys, ["evaluate", f"checkpoint={gpt2}", *options])
    results = evaluate(llama, tmp_path, *options, "task.shots=1")
    assert (results["accuracy"], results["shots"], results["sampler"]["temperature"]) == ({"2": 0}, 1, 0)
    assert [bool(row["prediction"]) for row in predictions(tmp_path)] == [True] * 3
    assert puzzle_answer(ccdd.load(llama), SimpleNamespace(answer="\n 1234 \nProblem: 0")) == "1234"


def test_a_text_model_is_refused(trained, capsys):
    assert "not trained on prompts" in refusal(capsys, ["evaluate", "task=puzzles", f"checkpoint={trained}"])
