import json
import pickle
import re
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import ccdd
from ccdd import UserError
from ccdd.common.history import read_history
from ccdd.common.options import validated
from ccdd.data.synthetic import CATEGORIES
from ccdd.evaluation.icl import task as icl
from ccdd.evaluation.icl.data import SHAPES, DataSets, abstract_tasks, coordinate_task
from ccdd.evaluation.icl.experiments import ORDERS, Outcome, deviation_ratio, flip
from ccdd.evaluation.icl.prompts import Condition, Example, build_prompt, greedy_tokens, is_one_token
from ccdd.evaluation.settings import IclTaskSettings
from tests.support.runs import assert_same_state, evaluate, options_of, refusal, train

SMALL = ("task=icl", "task.binary=words", "task.examples=8", "task.points=4", "task.seeds=1", "task.limit=16")
FEW_SHOT = ("data=few_shot", "data.train_size=30", "data.valid_size=3", "seq_len=48")


def settings(*options):
    values = options_of("evaluate", *SMALL, *options)["task"]
    return validated(IclTaskSettings, {key: value for key, value in values.items() if key != "name"})


def scripted(llada, monkeypatch, experiment, script):
    """`script(before, question, after)` reads the prompt's (text, label) pairs, and gives a label."""
    model = ccdd.load(llada, chat=False)
    tokenizer = model.spec.tokenizer

    def answer(prompt):
        before, after = (
            tokenizer.decode(prompt.tokens[: prompt.place]),
            tokenizer.decode(prompt.tokens[prompt.place + 1 :]),
        )
        left, right = (re.findall(r"Text: '(.*)'\nLabel:\[(\w+)\]", text) for text in (before, after))
        return tokenizer.encode(script(left, re.findall(r"Text: '(.*)'", before)[-1], right))[0]

    monkeypatch.setattr(icl, "greedy_tokens", lambda _, prompts, __: [answer(prompt) for prompt in prompts])
    chosen = settings(f"task.experiments=[{experiment}]")
    return icl.Study(model, chosen, DataSets(chosen, 0), fit=False).run(8)[0][experiment]


def proportional(before, question, after, turn=Counter()):  # noqa: B006
    turn["calls"] += 1
    return (before + after)[turn["calls"] % 8][1]


@pytest.mark.parametrize(
    ("script", "ddr", "outside"),
    [
        (lambda before, question, after: before[-1][1], 1, 0),
        (lambda before, question, after: after[0][1], 0, 0),
        (proportional, 0.5, 0),
        (lambda before, question, after: "?", None, 1),
    ],
)
def test_the_ddr_of_scripted_models(llada, monkeypatch, script, ddr, outside):
    found = scripted(llada, monkeypatch, "direction", script)
    assert (found["ddr"], found["outside"]) == (ddr, outside)


def test_one_fixed_answer_is_not_called_unbiased(llada, monkeypatch):
    found = scripted(llada, monkeypatch, "direction", lambda *_: "A")
    assert found["commonest"] == 1 and "says little" in icl._caution(found)


def test_the_ddr_separates_deviations_before_it_adds_them():
    expected, inside = np.array([0.25, 0.5, 0.75]), np.array([4, 4, 0])  # the last switch point got no label
    assert deviation_ratio(expected, np.array([3, 1, 0]), inside) == pytest.approx((2 / 3, 0.375))
    assert deviation_ratio(expected, np.array([1, 2, 0]), inside) == (0.5, 0)


def of_its_kind(examples, question):
    return [
        label for text, label in examples if (text in CATEGORIES["animal"]) == (question in CATEGORIES["animal"])
    ] or ["?"]


def nearest(before, question, after):
    point = np.array(question.split(), int)
    return min(before + after, key=lambda pair: (np.square(np.array(pair[0].split(), int) - point).sum(), pair))[1]


@pytest.mark.parametrize(
    ("experiment", "script", "has_gap"),
    [
        ("flip", lambda before, question, _: of_its_kind(before, question)[-1], True),
        ("flip", lambda before, question, _: min(of_its_kind(before, question)), False),
        ("position", lambda before, _, after: (before[-1] if before else after[0])[1], True),
        ("position", nearest, False),
    ],
)
def test_copying_the_last_label_gives_a_recency_gap_and_ignoring_order_none(
    llada, monkeypatch, experiment, script, has_gap
):
    found = scripted(llada, monkeypatch, experiment, script)
    gaps = [value for key, value in found.items() if key in ("recency_gap", "recency_gap_question_left")]
    assert min(gaps) > 0.2 if has_gap else set(gaps) == {0}


def test_an_interval_stays_within_what_its_figure_can_be():
    def outcome(order, shots, right):
        condition, flags = Condition({"order": order, "shots": shots}, [], [], ("A", "B")), np.array(right)
        return Outcome(condition, ["A"] * 2, ["A"] * 2, flags, flags, flags)

    first, last = [True, False], [False, True]  # Student's interval of −1 and 1 would reach ±12.7
    found = flip([outcome(ORDERS[0], 1, first), outcome(ORDERS[0], 2, first), outcome(ORDERS[1], 2, last)])
    assert (found["recency_gap"], found["recency_gap_ci"]) == (0, (-1, 1))


def test_the_callback_can_be_sent_to_a_spawned_process():
    assert pickle.loads(pickle.dumps(ccdd.InContextLearning(every=5))).every == 5


def conditions(labels=("A", "B"), before=None):
    examples = [Example("Text: 'cat'", labels[0]), Example("Text: 'a [MASK] <|mask|>'", labels[1])]
    return Condition(
        {}, examples, [Example(f"Text: '{text}'", labels[0]) for text in ("dog", "an old mill", "b")], labels, before
    )


@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_has_one_mask_and_does_not_depend_on_the_answer(llada, chat):
    model, condition = ccdd.load(llada, chat=chat), conditions(before=1)
    prompt = build_prompt(model, condition, condition.questions[0])
    assert prompt == build_prompt(model, condition, Example("Text: 'dog'", "B"))
    assert prompt.tokens.count(model.spec.tokenizer.mask_id) == 1
    turn = "user\nText: '{}'<|eot_id|>assistant\nLabel:[{}]<|eot_id|>" if chat else "Text: '{}'\nLabel:[{}]\n\n"
    expected = (
        "<s>" * chat + turn.format("cat", "A") + turn.format("dog", "<|mask|>") + turn.format("a [MASK] <|mask|>", "B")
    )
    assert AutoTokenizer.from_pretrained(llada).decode(prompt.tokens) == expected


@pytest.mark.parametrize("family", ["llama", "modernbert", "ar", "mmdit"])
def test_batches_and_the_shared_prefix_change_no_answer(request, tmp_path, family):
    own = family in ("ar", "mmdit")
    folder = (
        train(tmp_path, *FEW_SHOT, f"model={family}", "optimizer.lr=0.1") if own else request.getfixturevalue(family)
    )
    model, condition, seen = ccdd.load(folder, device="cpu"), conditions(), []
    prompts = [build_prompt(model, condition, question) for question in condition.questions]
    logits = model.denoiser.head.logits
    model.denoiser.head.logits = lambda hidden: seen.append(hidden) or logits(hidden)
    model.denoiser.register_forward_pre_hook(
        lambda _, inputs: None if inputs[0].latents is None else pytest.fail("a latent")
    )
    together = greedy_tokens(model, prompts, 8)
    assert together == [greedy_tokens(model, [prompt], 1)[0] for prompt in prompts]
    assert len(seen[0]) == 3  # the head sees the masks alone
    torch.testing.assert_close(seen[0].sum(0), torch.cat(seen[1:]).sum(0), rtol=1e-3, atol=1e-3)


def test_several_models_share_the_plots_and_a_second_run_resumes(modernbert, llama, tmp_path, monkeypatch):
    options = (*SMALL, "task.limit=2", "task.examples=4", "task.points=2", "task.shots=[0,2]", "task.datasets=[words]")
    results = evaluate(f"[{modernbert},{llama}]", tmp_path, *options)
    masked, causal = results["runs"]
    assert len(masked["abstract"]["rows"]) == 15 * 2 and "ddr" in masked["direction"]
    assert list(causal["direction"]) == ["refused"] and {row["question"] for row in causal["position"]["rows"]} == {
        "right"
    }
    assert {path.stem for path in tmp_path.glob("*.png")} == {"shots", "abstract", "flip", "position", "direction"}
    found = {(row["figure"], row["group"]): row["mean"] for row in results["comparison"]["figures"]}
    assert found["flip/recency_gap", str(llama)] == causal["flip"]["recency_gap"]
    assert ("direction/outside", str(modernbert)) in found and ("direction/outside", str(llama)) not in found
    lines = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    assert sum(line["experiment"] == "flip" for line in lines) == 2 * 3 * 3 * 2 * 2
    monkeypatch.setattr(icl, "greedy_tokens", lambda *_: pytest.fail("an answer was not kept"))
    assert evaluate(modernbert, tmp_path, *options, "task.experiments=[flip]")["flip"] == masked["flip"]


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes most of a small study's time."""
    monkeypatch.setattr("ccdd.evaluation.icl.task.report", lambda *_: None)


def test_what_cannot_be_asked_is_refused_with_the_fix(llama, tmp_path, capsys, no_report):
    command = ["evaluate", f"checkpoint={llama}", f"output_dir={tmp_path}", *SMALL]
    assert "right of the question" in refusal(capsys, [*command, "task.experiments=[direction]"])
    message = refusal(capsys, [*command, "task.experiments=[flip]", "task.examples=40"])
    count = int(re.search(r"task.examples=(\d+)", message)[1])
    assert f"{count} shots" in message and 10 < count < 40
    fitted = evaluate(
        llama,
        tmp_path,
        *SMALL,
        "task.experiments=[flip]",
        "task.examples=40",
        "task.fit=true",
        "task.limit=16",
        "task.points=1",
    )
    assert fitted["flip"]["rows"][-1]["shots"] == count


def test_a_spreadsheets_file_loads_and_labels_that_are_not_one_token_get_an_offer(llama, tmp_path, capsys, no_report):
    rows = "".join(f'"café; {i} ""x""";{("spam", "ham")[i % 2]}\r\n' for i in range(12))
    (tmp_path / "own.csv").write_bytes(f"Text;Label\r\n{rows}".encode("cp1252"))
    options = [*SMALL, "task.experiments=[shots]", "task.shots=[2]", f"task.file={tmp_path / 'own.csv'}"]
    assert "task.encoding=cp1252" in refusal(capsys, ["evaluate", f"checkpoint={llama}", *options])
    assert "task.labels=[H,S]" in refusal(capsys, ["evaluate", f"checkpoint={llama}", *options, "task.encoding=cp1252"])
    results = evaluate(llama, tmp_path, *options, "task.encoding=cp1252", "task.labels=[H,S]")
    assert (results["shots"]["rows"][0]["questions"], results["shots"]["rows"][0]["labels"]) == (6, ["H", "S"])
    assert '\\"x\\"' in (tmp_path / "predictions.jsonl").read_text()
    tokenizer = ccdd.load(llama).spec.tokenizer
    assert [is_one_token(tokenizer, label) for label in ("H", "The", "ham", "é")] == [True, True, False, False]


def test_the_public_files_load_with_every_row(public_data):
    from ccdd.evaluation.icl.data import local_rows

    sizes = {"sst2": 872, "mrpc": 408, "rte": 277, "wnli": 71}
    assert {name: len(local_rows(name, public_data / name, "validation")) for name in sizes} == sizes
    assert len(local_rows("rotten_tomatoes", public_data / "rt_polarity", "test")) == 10_662
    assert len(local_rows("ag_news", public_data / "ag_news", "test")) == 7600
    datasets = DataSets(settings(f"task.folder={public_data}"), 0)
    tasks = {name: datasets.task(name) for name in datasets.names}
    assert "qnli" not in tasks and len(tasks["wnli"].examples) == 71 and len(tasks["mrpc"].questions) == 408
    assert {example.label for example in tasks["ag_news"].questions} == {"World", "Sports", "Business"}
    assert max(len(example.question) for example in tasks["rte"].questions) <= 500 + len(
        "Sentence 1: ''\nSentence 2: ''"
    )
    assert (
        next(e.label for e in tasks["rte"].examples + tasks["rte"].questions if "No Weapons of Mass" in e.question)
        == "No"
    )
    for task in tasks.values():
        assert not {e.question for e in task.examples} & {e.question for e in task.questions}
    with pytest.raises(UserError, match="no files of qnli"):
        datasets.task("qnli")


def test_generated_tasks_have_the_right_answers_and_new_questions():
    tasks = abstract_tasks(0)
    for question, label, _ in tasks["choose_colour_5"].questions:
        assert [line[0] for line in question.splitlines() if line[3:] in CATEGORIES["colour"]] == [label]
    answers = [
        {e.question: e.label for e in task.examples + task.questions}["Word: yellow"]
        for task in list(tasks.values())[-3:]
    ]
    assert answers == ["Y", "Z", "6"]
    for shape in SHAPES:
        task = tasks[shape] = coordinate_task(shape, 1, 100)
        assert Counter(e.label for e in task.questions) == {"Above": 500, "Below": 500} and len(task.examples) == 100
        assert all(len(e.point) == 3 and 1 <= min(e.point) <= max(e.point) <= 100 for e in task.questions)
    for task in tasks.values():
        assert not {e.question for e in task.examples} & {e.question for e in task.questions}


def test_the_callback_picks_settings_that_fit_and_changes_no_weight(tmp_path, capsys):
    watched = train(
        tmp_path / "on", *FEW_SHOT, "icl.every=4", "icl.limit=2", "icl.experiments=[abstract,flip,direction]"
    )
    assert [step for step, row in read_history(watched).items() if "icl/direction_outside" in row] == [4, 6]
    assert "so it uses no more" in capsys.readouterr().err
    assert_same_state(watched, train(tmp_path / "off", *FEW_SHOT))
