import json

import pytest
import torch

import ccdd
from ccdd import Backbone
from ccdd.evaluation import puzzles as task
from ccdd.evaluation.comparison import figures_of
from ccdd.evaluation.puzzles import ablated_answers, donors, solve
from ccdd.puzzles.base import load_puzzle
from tests.support.runs import evaluate, train

OPTIONS = (
    "experiment=countdown3",
    "data.spelling=fixed",
    "data.train_size=40",
    "data.valid_size=4",
    "data.test_size=4",
)
ROLLOUT = ("model=mdit", "loss.name=rollout", "model.memory=true", "max_steps=4")
PROMPTS = ["1,2,3,6", "50,50,2,2", "7,8,9,24"]
RULES = load_puzzle("countdown")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("ablations"), *OPTIONS, *ROLLOUT)


def test_each_pass_gets_nothing_or_exactly_what_the_donor_would_get(run, monkeypatch):
    model, forward, seen = ccdd.load(run), Backbone.forward, []
    monkeypatch.setattr(Backbone, "forward", lambda self, inputs: seen.append(inputs) or forward(self, inputs))
    sampler = model.sampler(steps=3)
    solve(model, [task.puzzle_canvas(model, prompt) for prompt in donors(RULES, PROMPTS)], sampler, 0, 8)
    of_donors, passes = seen.copy(), {}
    seen.clear()
    for name, _ in ablated_answers(model, RULES, PROMPTS, sampler, 0, 8):
        passes[name] = [inputs for inputs in seen if not torch.equal(inputs.tokens[:, :9], of_donors[0].tokens[:, :9])]
        seen.clear()
    assert [len(own) for own in passes.values()] == [3] * 4
    for index in (1, 2):
        now, donor = {name: own[index] for name, own in passes.items()}, of_donors[index]
        assert now["latent_dropped"].latents is None and now["latent_dropped"].memory.any()
        assert not now["memory_dropped"].memory.any() and now["memory_dropped"].latents.any()
        assert torch.equal(now["latent_swapped"].latents, donor.latents)
        assert not torch.equal(now["latent_swapped"].memory, donor.memory)
        assert torch.equal(now["memory_swapped"].memory, donor.memory)
        assert not torch.equal(now["memory_swapped"].latents, donor.latents)


def test_the_batch_size_changes_nothing_even_when_problems_finish_apart(run):
    model = ccdd.load(run)
    sampler = model.sampler(steps=4, reveal="threshold", threshold=0.05, temperature=1.0)
    one, three = (dict(ablated_answers(model, RULES, PROMPTS, sampler, 0, size)) for size in (1, 3))
    assert one == three


def test_a_donor_is_never_the_same_problem():
    assert donors(RULES, ["1,2,3,6", "3,2,1,6", "7,8,9,24"]) == ["7,8,9,24", "7,8,9,24", "3,2,1,6"]
    with pytest.raises(ccdd.UserError, match="two different"):
        donors(RULES, ["1,2,3,6", "3,2,1,6"])


def test_changes_are_paired_over_problems(run, tmp_path, monkeypatch, capsys):
    def answers(*right):
        return [("right" if one else "wrong", 2) for one in right]

    monkeypatch.setattr(type(RULES), "grade", lambda self, prompt, answer: answer == "right")
    monkeypatch.setattr(task, "solve", lambda *_: answers(1, 1, 1, 0))
    monkeypatch.setattr(task, "ablated_answers", lambda *_: [("latent_dropped", answers(1, 0, 0, 0))])
    results = evaluate(run, tmp_path, "task=puzzles", "steps=2", "task.ablations=true")
    ablated = results["ablations"]["latent_dropped"]
    assert (results["accuracy"], ablated["accuracy"], ablated["change"]) == ({"2": 0.75}, {"2": 0.25}, {"2": -0.5})
    margin = 1.96 * (5 / 9 / 6) ** 0.5  # Bonett and Price: as if 1 were gained and 3 lost, of 6
    assert ablated["change_ci"]["2"] == pytest.approx([-1 / 3 - margin, -1 / 3 + margin], abs=1e-4)
    assert figures_of("puzzles", [results])[0]["accuracy latent_dropped steps=2"] == 0.25
    plain, others = ((tmp_path / name).read_text().splitlines() for name in ("predictions.jsonl", "ablations.jsonl"))
    assert len(plain) == 4 and [json.loads(line)["ablation"] for line in others] == ["latent_dropped"] * 4
    assert "-50.0%" in capsys.readouterr().out and (tmp_path / "ablations.png").exists()


def test_the_plot_over_seeds_has_their_mean_at_the_passes_that_were_spent(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(task, "save", lambda figure, path, **_: figures.append(figure))
    runs = [
        {"checkpoint": name, "causal": False, "accuracy": {"8": accuracy}, "nfe": {"8": passes}}
        for name, accuracy, passes in (("a", 0.5, 4), ("b", 0.7, 6))
    ]
    job = type("Job", (), {"new_file": lambda name: tmp_path / name})
    task.plot_seeds(job, runs, [{"name": "model=mdlm", "runs": runs}])
    point, _, (bar,) = figures[0].axes[0].containers[0]
    assert point.get_xydata().tolist() == [[5, 0.6]]
    assert bar.get_segments()[0][:, 1] == pytest.approx([0.6 - 1.2706, 0.6 + 1.2706], abs=1e-4)
