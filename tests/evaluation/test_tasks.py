import json
import math
import re
import shutil
import statistics
from unittest import mock

import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

import ccdd
from ccdd import UserError
from ccdd.common.history import read_history, write_history
from ccdd.data.synthetic import Stories
from ccdd.evaluation.curves import speedup
from ccdd.evaluation.quality import entropy
from ccdd.evaluation.sweep.closeness import Judge
from ccdd.models.model import Model
from tests.support.runs import PAPER, evaluate, refusal, sample, train

CPU = torch.device("cpu")


def test_an_untrained_model_scores_the_size_of_its_vocabulary(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("abcabcabcabcabcabcabcab\ncabba\n")
    (valid := tmp_path / "valid.txt").write_text(text.read_text() + "\n")
    files = ("data=text", f"data.train={text}", f"data.valid={valid}")
    run = train(tmp_path / "run", *files, *PAPER, "tokenizer.name=chars", "optimizer.lr=1e-12", "max_steps=1")
    results = evaluate(run, tmp_path)
    expected = {"ppl_bound": 4, "ppl_paper": 4, "ppl_bound_stderr": 0, "bits_per_byte": 2, "tokens": 30}  # a, b, c, end
    assert {key: results[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_results_record_their_origin_and_do_not_depend_on_the_batch_size(trained, tmp_path):
    one, other = (
        evaluate(trained, tmp_path, f"batch_size={size}", "weights=raw", "task.joint_bound=true", plot=size == 1)
        for size in (1, 8)
    )
    for key in ("ppl_bound", "ppl_bound_stderr", "ppl_paper", "nll_joint_bound", "bits_per_byte", "tokens"):
        assert one[key] == one["runs"][0][key] == pytest.approx(other[key], rel=1e-5)
    assert one["ppl_true"] == pytest.approx(math.exp(Stories(2).nats / 16))
    assert (one["weights"], one["seed"], one["versions"]["torch"]) == ("raw", 0, torch.__version__)
    assert {"split", "tokenizer", "layout", "end_of_text"} <= one["data"].keys()
    assert json.loads((tmp_path / "results.1.json").read_text()) == one
    assert (tmp_path / "perplexity.png").exists()


def test_zero_shot_on_other_text_for_several_checkpoints(trained, tmp_path, hub_folder):
    mdlm = train(tmp_path / "mdlm", "model=mdlm")
    text = tmp_path / "other.txt"
    text.write_text("Entirely other words.\n")
    results = evaluate(f"[{trained},{mdlm}]", tmp_path, "data=text", f"data.valid={text}")
    assert "ppl_bound" not in results
    assert [("ppl_paper" in run, run["data"]["documents"]) for run in results["runs"]] == [(True, 1), (False, 1)]
    hub = evaluate(mdlm, tmp_path, "data=wikitext", f"data.name={hub_folder}", "data.config=null")
    assert hub["data"]["documents"] == 27


def test_a_model_that_never_dropped_its_latent_comes_with_warnings(tmp_path, capsys):
    run = train(tmp_path / "run", "p_drop=0")
    for command, options, warned in ((evaluate, [], True), (sample, ["guidance=1.5"], True), (sample, [], False)):
        capsys.readouterr()
        command(run, tmp_path, *options)
        assert ("p_drop=0" in capsys.readouterr().err) == warned


def test_a_speed_up_is_to_the_baselines_lowest_figure_and_is_1_for_an_equal_run():
    def curve(*values, first=100):
        return {"steps": [first + 100 * place for place in range(len(values))], "values": list(values)}

    overfits = curve(50, 30, 40, 60)
    for same in (overfits, curve(50, 30, 30), curve(50, 30, math.nan), curve(30, 40, first=0), curve(math.inf, 9)):
        assert speedup(same, same) == 1
    assert [speedup(curve(*values), overfits) for values in ((29,), (50, 40, 35, 30), (45, 35))] == [2, 0.5, None]
    assert speedup(curve(20, first=0), overfits) == math.inf
    assert speedup(overfits, curve(math.nan)) is None


def test_curves_compare_runs_by_step(tmp_path, capsys):
    slow = train(tmp_path / "slow", "model=mdlm", *PAPER, "validate_every=2", "optimizer.lr=1e-4")
    fast = train(tmp_path / "fast", *PAPER, "validate_every=2", "optimizer.lr=0.02")
    baseline, joint = evaluate(f"[{slow},{fast}]", tmp_path, "task=curves")["runs"]
    assert joint["curves"]["ppl_paper"]["values"] == [row["val/ppl_paper"] for row in read_history(fast).values()]
    assert (baseline["speedup"]["ppl_bound"], joint["speedup"]["ppl_bound"]) == (1, 3)
    assert (tmp_path / "curves.png").exists()
    gap = joint["curves"]["ppl_bound"]["values"][-1] - baseline["curves"]["ppl_bound"]["values"][-1]
    assert json.loads((tmp_path / "results.json").read_text())["comparison"]["figures"][1]["difference"] == gap

    write_history(fast, {0: {"val/ppl_bound": 1.0}} | read_history(fast))  # as post-training logs it
    with mock.patch("ccdd.evaluation.curves.save") as save:
        evaluate(f"[{slow},{fast}]", tmp_path, "task=curves")
    assert "from the start" in capsys.readouterr().out
    assert [panel.get_xscale() for panel in save.call_args.args[0].axes] == ["linear", "log"]


def test_layers_sets_token_loss_against_latent_loss(tmp_path, qwen3, corpus):
    options = (*corpus, *PAPER, f"encoder.name={qwen3}", "optimizer.lr=1e-12", "max_steps=1")
    runs = [train(tmp_path / str(layer), *options, f"encoder.layer={layer}") for layer in (0, 4)]
    results = evaluate(f"[{runs[0]},{runs[1]}]", tmp_path, "task=layers", plot=True)["runs"]
    # Untrained, it predicts uniform tokens and zero latents. Four standardised numbers have a mean square of 3/4.
    assert [run["layer"] for run in results] == [0, 4]
    assert [(run["token_loss"], run["latent_loss"]) for run in results] == [
        pytest.approx((math.log(303), 0.75), rel=0.01)
    ] * 2
    assert (tmp_path / "layers.png").exists()


def test_the_judge_equals_a_direct_calculation(gpt2):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(gpt2), AutoTokenizer.from_pretrained(gpt2)

    def direct(text):
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text, split_special_tokens=True)]])
        return model(ids, labels=ids).loss.item() * (ids.shape[1] - 1), ids.shape[1] - 1

    texts, long = ["The cat sat near the old mill.", "The dog", "a <|endoftext|>"], "The cat sat near the mill. " * 9
    *scores, empty, continued, windowed = Judge(str(gpt2), CPU).score(
        [*texts, "", texts[0], long], ["", "", "", "", "The cat", ""]
    )
    assert scores == [pytest.approx(direct(text), rel=1e-5) for text in texts]
    assert empty == (0, 0)
    assert continued == pytest.approx(
        [a - b for a, b in zip(direct(texts[0]), direct("The cat"), strict=True)], rel=1e-4
    )
    assert windowed[1] == len(tokenizer.encode(long)) > 64


def test_a_judge_that_is_no_causal_model_is_refused(roberta, tmp_path):
    from transformers import RobertaForMaskedLM

    masked = shutil.copytree(roberta, tmp_path / "masked")
    RobertaForMaskedLM.from_pretrained(roberta).save_pretrained(masked)
    causes = {
        roberta: "lacks lm_head",
        masked: "not a causal",
        tmp_path / "none": r"no checkpoint at .*\n.*task\.judge",
    }
    for folder, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            Judge(str(folder), CPU)


def test_a_sweep_measures_every_cell_and_resumes(trained, tmp_path, gpt2, monkeypatch, capsys):
    mdlm = train(tmp_path / "mdlm", "model=mdlm")
    options = ("task=sweep", f"task.judge={gpt2}", "guidance=[0,1.5]", "reveal=even", "seeds=[1,2]", "num_samples=6")
    joint, baseline = evaluate(f"[{trained},{mdlm}]", tmp_path, *options, "steps=[2,4]", plot=True)["runs"]
    assert [(cell["steps"], cell["guidance"], cell["nfe"]) for cell in joint["cells"]] == [
        (2, 0, 2),
        (2, 1.5, 4),
        (4, 0, 4),
        (4, 1.5, 8),
    ]
    assert [cell["steps"] for cell in baseline["cells"]] == [2, 4]
    cell = joint["cells"][0]
    model = ccdd.load(trained)
    sampler = model.sampler(steps=2, guidance=0, reveal="even")
    entropies = [entropy(own.tokens) for seed in (1, 2) for own in model.sample(model.canvases(6), sampler, seed, 6)]
    interval = stats.t.interval(0.95, 11, statistics.mean(entropies), stats.sem(entropies))
    assert (cell["entropy_ci"], cell["nfe_ci"]) == (pytest.approx(interval), [2, 2])
    assert all(cell[f"{name}_ci"][0] < cell[f"{name}_ci"][1] for name in ("gen_ppl", "distinct_1", "js_1", "seconds"))
    assert (joint["real"]["validity"], joint["real"]["coverage"], cell["validity"], cell["samples"]) == (1, 6, 0, 12)
    assert (tmp_path / "sweep.png").exists()

    drawn, real = [], Model.sample
    monkeypatch.setattr(Model, "sample", lambda *inputs: drawn.append(inputs[2].steps) or real(*inputs))
    assert evaluate(trained, tmp_path, *options, "steps=[2,4,8]")["cells"][:4] == joint["cells"]
    assert drawn == [8] * 4
    assert "steps is 0" in refusal(capsys, ["evaluate", f"checkpoint={trained}", *options, "steps=[2,0]"])


def test_a_sweep_on_grids_needs_no_judge_and_flags_greedy_collapse(tmp_path):
    run = train(tmp_path / "run", "data=grids", "model=mdlm")
    greedy, plain = evaluate(run, tmp_path, "task=sweep", "steps=1", "temperature=[0,1]", "num_samples=100")["cells"]
    assert greedy["collapsed"] and "low entropy" in greedy["collapse_signs"] and "gen_ppl" not in greedy
    assert plain["entropy"] > greedy["entropy"]


def test_the_trajectory_page_holds_every_step_and_no_live_markup(tmp_path, corpus):
    run, prompt = train(tmp_path / "run", *corpus, "seq_len=48"), "</script><b>&amp;<!--"
    (line,) = sample(run, tmp_path, f"prompt={prompt}", "trajectory=true", "num_samples=1", "steps=3")
    page = (tmp_path / "trajectory.html").read_text()
    assert page.count("</script>") == 2 and "<b>" not in page and "http" not in page.replace("http-equiv", "")
    (story,) = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["samples"]
    changes = [change for step in story["steps"] for change in step["changes"]]
    assert (len(story["steps"]), story["text"]) == (4, line["text"])
    assert "".join(text for _, text, _ in sorted(changes)).replace("⏎", "\n") == line["text"]
    assert "".join(text for _, text, confidence in changes if confidence is None) == prompt


def test_changed_held_out_text_is_refused_and_idle_options_get_warnings(tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"Line number {number}\n" for number in range(40)))
    run = train(tmp_path / "run", "data=text", f"data.train={text}", "encoder.layer=2")
    assert "encoder.layer does nothing" in capsys.readouterr().err
    evaluate(run, tmp_path)
    assert "has changed" not in capsys.readouterr().err
    named = ["evaluate", f"checkpoint={run}", "data=text", f"data.train={text}", f"output_dir={tmp_path / 'cut'}"]
    assert "would score as held out" in refusal(capsys, [*named, "data.holdout=0.5"])
    evaluate(run, tmp_path / "cut", *named[2:4])
    text.write_text("\n".join(reversed(text.read_text().splitlines())))
    assert "has changed since training" in refusal(capsys, ["evaluate", f"checkpoint={run}"])
