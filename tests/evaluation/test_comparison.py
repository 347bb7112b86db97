import csv
import math
import shutil
import statistics
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch

from ccdd.common import registry
from ccdd.evaluation.comparison import Member, compare, difference, figure_rows, figures_of, group_by_settings
from ccdd.sampling.settings import Sampler
from tests.support.runs import evaluate, refusal, stored, train

# The extra hours of sleep in Student's paper of 1908, for ten patients under two drugs.
FIRST = dict(enumerate([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]))
SECOND = dict(enumerate([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]))
PLUGIN = """
from dataclasses import dataclass
import torch
from ccdd import register

@dataclass(frozen=True)
class Settings:
    word: str
    times: int

@register("task", "repeat")
def repeat(job, settings: Settings):
    return [
        entry | {"text": settings.word * settings.times, "by": {"seed": torch.tensor(model.config["seed"])}}
        for model, entry in job.models()
    ]
"""


def member(seed, value=1.0, step=10, name="mdit", **settings):
    return Member(f"{name}-{seed}-{step}{settings}", seed, step, {"model.name": name, **settings}, {"score": value})


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two seeds of two models, with options that change no weight, and what else such a folder may hold."""
    folder = tmp_path_factory.mktemp("study")
    for model in ("mdit", "mdlm"):
        for seed in (2, 10):
            options = (f"model={model}", f"seed={seed}", f"checkpoint_every={seed}", "max_steps=2", "optimizer.lr=0.03")
            train(folder / f"model={model},seed={seed}", *options)
    (folder / "notes.txt").touch()
    (folder / "failed").mkdir()
    return folder


def test_the_paired_interval_is_students_whatever_the_order_of_the_seeds():
    found = difference(dict(reversed(SECOND.items())) | {99: 50.0}, FIRST)
    assert found == (pytest.approx(1.58), pytest.approx((0.7001142, 2.4598858)), "paired", 10)
    margin = 4.302653 / math.sqrt(3)  # differences of 1, 2 and 3, with two degrees of freedom
    assert difference({1: 11, 2: 22, 3: 33}, {1: 10, 2: 20, 3: 30})[1] == pytest.approx((2 - margin, 2 + margin))


def test_without_shared_seeds_the_interval_is_welchs_and_one_run_has_none():
    found = difference({seed + 10: value for seed, value in SECOND.items()}, FIRST)
    assert found == (pytest.approx(1.58), pytest.approx((-0.2054832, 3.3654832)), "welch", 0)
    assert difference({1: 5.0}, {1: 3.0, 2: 1.0}) == (3, None, None, 0)
    assert difference({1: 1.0, 2: 1.0}, {3: 0.0, 4: 0.0})[1] == (1, 1)


def test_a_groups_mean_and_spread_leave_out_a_diverged_seed_with_a_warning(monkeypatch):
    warned = []
    monkeypatch.setattr("ccdd.evaluation.comparison.log.warning", warned.append)
    (row,) = figure_rows(group_by_settings([*map(member, FIRST, FIRST.values()), member(10, math.nan)]))
    assert (row["seeds"], row["mean"], row["std"]) == pytest.approx((10, 0.75, 1.789010))
    assert row["mean_ci"] == pytest.approx((-0.5297804, 2.0297804)) and "mdit-10-10" in warned[0]
    (row,) = figure_rows(group_by_settings([member(1, None), member(2, None), member(1, name="ar")]))
    assert row["group"] == "model=ar" and "model=mdit has no row" in warned[1]


def test_groups_are_named_by_few_settings_and_list_every_difference():
    members = [
        member(seed, name=name, dropout=dropout, lr=lr, width=8)
        for name, dropout in (("mdit", 0.1), ("mdlm", 0))
        for lr in (1, 2)
        for seed in (1, 2)
    ]
    outside = [Member(name, None, None, {}, {}) for name in ("gpt2", "distilgpt2")]
    groups = group_by_settings(members + outside)
    assert [group.name for group in groups] == [
        *(f"model={name} lr={lr}" for name in ("mdit", "mdlm") for lr in (1, 2)),
        *("gpt2", "distilgpt2"),
    ]
    assert [len(group.members) for group in groups] == [2, 2, 2, 2, 1, 1]
    assert groups[2].settings == {"model.name": "mdlm", "dropout": 0, "lr": 1}


def test_copies_and_other_steps_of_a_run_are_not_further_seeds():
    def steps(*members):
        return [(group.name, [one.step for one in group.members]) for group in group_by_settings(members)]

    assert steps(member(1), member(1), member(2)) == [("model=mdit", [10, 10])]
    assert steps(member(1), member(1, step=20), member(2), member(2, step=20)) == [
        ("step=10", [10, 10]),
        ("step=20", [20, 20]),
    ]
    stopped_early = group_by_settings([member(1), member(2, step=7), member(1, name="ar")])
    assert [group.settings["step"] for group in stopped_early] == ["7 to 10", 10]


def test_a_users_text_stays_text_in_csv_and_latex(tmp_path):
    path = '=SUM(A1),"50%"_$x$&#{\\input}~^--\n'
    members = [member(1, 2.0, file=path), Member("@[a]", None, None, {}, {"score": 1.0}), member(1, 3.0, name="ar")]
    compare(members, SimpleNamespace(new_file=tmp_path.joinpath))
    with (tmp_path / "comparison.csv").open(newline="", encoding="utf-8") as file:
        first, second, _ = csv.DictReader(file)
    assert (first["setting:file"], second["group"], second["difference"]) == ("'" + path, "'@[a]", "-1.0")
    latex = (tmp_path / "comparison.tex").read_text(encoding="utf-8")
    escaped = r'{=SUM(A1),"50\%"\_\$x\$\&\#\{\textbackslash{}input\}\textasciitilde{}\textasciicircum{}-{}- }'
    assert escaped in latex and "{1.000} & {$-$1.000}" in latex


def test_a_model_without_guidance_is_compared_at_each_guidance_of_a_sweep():
    def run(guidances):
        cells = [Sampler(steps=steps, guidance=guidance) for steps in (2, 8) for guidance in guidances]
        return {
            "cells": [asdict(cell) | {"gen_ppl": cell.steps + cell.guidance, "passes": cell.steps} for cell in cells]
        }

    plain, joint = figures_of("sweep", [run([1.0]), run([0.0, 1.5])])
    assert list(plain) == list(joint) == [f"gen_ppl passes={s} guidance={g}" for s in (2, 8) for g in (0.0, 1.5)]
    assert (list(plain.values()), list(joint.values())) == ([3, 3, 9, 9], [2, 3.5, 8, 9.5])


def test_a_pattern_compares_a_study_over_its_seeds(study, tmp_path, capsys):
    results = evaluate(f"{study}/*", tmp_path, "task.draws=1", plot=True)
    joint, baseline = results["comparison"]["groups"]
    assert [[run["seed"] for run in group["runs"]] for group in (joint, baseline)] == [[2, 10]] * 2
    assert joint["settings"] == {"model.name": "mdit"}
    a, b, c, d = (run["ppl_bound"] for run in results["runs"])
    with (tmp_path / "comparison.csv").open(encoding="utf-8") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["figure"], row["group"], row["baseline"]) == ("ppl_bound", "model=mdlm", "model=mdit")
    gap, margin = (c - a + d - b) / 2, 12.706205 * abs((c - a) - (d - b)) / 2
    expected = {"mean": (c + d) / 2, "std": statistics.stdev([c, d]), "difference_ci_high": gap + margin}
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected) and margin > 0
    printed = capsys.readouterr()
    assert "failed holds no checkpoint" in printed.err and "notes" not in printed.err and "hold out" not in printed.err
    assert "paired on 2 seeds" in printed.out
    assert r"{ppl\_paper (not a bound)}" in (tmp_path / "comparison.tex").read_text(encoding="utf-8")
    assert "matches no run" in refusal(capsys, ["evaluate", f"checkpoint={study}/ar*"])


def test_every_run_is_scored_on_the_same_noise(trained, tmp_path):
    """The same weights get the same figures, whichever seed they say that they were trained with."""
    contents = stored(trained)
    shutil.copy(trained / "checkpoints/last.ckpt", tmp_path / "a.ckpt")
    contents["ccdd"]["config"]["seed"] += 1
    torch.save(contents, tmp_path / "b.ckpt")
    rows = evaluate(f"{tmp_path}/*.ckpt", tmp_path / "out", "task.draws=1")["comparison"]["figures"]
    assert [(row["seeds"], row["std"]) for row in rows] == [(2, 0)] * 3


def test_seeds_that_were_trained_on_different_text_get_a_warning(study, tmp_path, capsys):
    edited = stored(study / "model=mdlm,seed=2")
    edited["ccdd"]["data_key"] = "another"
    torch.save(edited, tmp_path / "edited.ckpt")
    evaluate(f"['{study}/model=mdlm,seed=10',{tmp_path}/edited.ckpt]", tmp_path, "task.draws=1", "task.limit=1")
    assert "their training text differs" in capsys.readouterr().err


def test_a_plugins_task_takes_its_own_options_and_is_compared(study, tmp_path, monkeypatch, capsys):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/repeat.yaml").write_text("name: repeat\nword: a\ntimes: 1\n")
    (tmp_path / "my_task.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    options = ["task=repeat", "plugins=[my_task]", "--config-dir", str(tmp_path)]
    try:
        results = evaluate(f"[{study}/*mdlm*,{study}/*]", tmp_path / "out", *options, "task.times=3")
        assert "times is 'x'" in refusal(capsys, ["evaluate", f"checkpoint={study}/*", *options, "task.times=x"])
    finally:
        sys.modules.pop("my_task", None)
        registry._PARTS.pop(("task", "repeat"), None)
    assert [run["text"] for run in results["runs"]] == ["aaa"] * 4
    assert [
        (row["figure"], row["group"], row["mean"], row["difference"]) for row in results["comparison"]["figures"]
    ] == [
        ("by/seed", "model=mdlm", 6, None),
        ("by/seed", "model=mdit", 6, 0),
    ]
