"""What a pretraining study needs: the zero-shot table, milestones and scaling laws. Also tables and plots as such."""

import csv
import json
import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from matplotlib.figure import Figure
from transformers import AutoConfig

from ccdd.data import prepare
from ccdd.evaluation import plots
from ccdd.evaluation.corpora import USUAL, detokenized
from ccdd.evaluation.replies import overlap
from ccdd.evaluation.scaling import PowerLaw
from ccdd.evaluation.tables import print_table, short_paths, tabulate
from ccdd.models.likelihood import Likelihoods
from ccdd.models.model import Model
from tests.support.runs import PAPER, evaluate, refusal, train

MILESTONES = ("milestone_every=2", "validation.samples=0")


@pytest.fixture(scope="module")
def ladder(tmp_path_factory, corpus):
    """The pattern of the three milestones of an MDLM."""
    return f"{train(tmp_path_factory.mktemp('ladder'), 'model=mdlm', *corpus, *MILESTONES)}/checkpoints/step-*"


@pytest.fixture
def figures(monkeypatch):
    """Those that are saved, when `plot=True`."""
    saved = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: saved.append(figure))
    return saved


@pytest.mark.parametrize(
    ("corpus_name", "text", "expected"),
    [
        ("ptb", "it 's $ N or N N <unk> is n't it", "it's $1 or 1 1 ? isn't it"),
        ("wikitext", " = = A = = 1 @,@ 000 , a @-@ b ( c ) . \n", " == A == 1,000, a-b (c).\n"),
        ("lm1b", 'He \'s " at home " , for $ 5 now .', 'He\'s "at home", for $5 now.'),
        ("lambada", " “Go,” she said \n", '\n"Go," she said'),
        ("ag_news", "Left as it is . ", "Left as it is . "),
        ("arxiv", "see [ 1 ] , a / b here .", "see [1], a/b here."),
    ],
)
def test_the_usual_corpora_are_detokenized(corpus_name, text, expected):
    assert detokenized(text, USUAL[corpus_name].rules) == expected


def test_a_usual_corpus_keeps_blank_rows_and_wraps_each_whole_row(tmp_path):
    (tmp_path / "wikitext").mkdir()
    rows = ["a @-@ b\n", "", "ba\n", "b"]
    (tmp_path / "wikitext/validation.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    (tmp_path / "train.jsonl").write_text((json.dumps({"text": "a-b\nba"}) + "\n") * 20)
    options = ("data=text", f"data.train={tmp_path}/train.jsonl", "tokenizer.name=chars", "seq_len=7", *PAPER)
    run = train(tmp_path / "run", "model=mdlm", *options, "optimizer.lr=1e-12", "max_steps=1")
    with mock.patch.object(Likelihoods, "update", autospec=True, side_effect=Likelihoods.update) as update:
        found = evaluate(run, tmp_path, "task.corpora=wikitext", f"task.folder={tmp_path}")["corpora"]["wikitext"]
    likelihoods, _, batch = update.call_args.args
    tokenizer = likelihoods.spec.tokenizer
    end = tokenizer.eos_id
    assert batch.tokens.tolist() == [
        [end, *tokenizer.encode("a-b\n"), end, end],
        [end, end, *tokenizer.encode("ba\n"), end, end],
    ]
    assert (found["tokens"], found["ppl_bound"]) == (14, pytest.approx(tokenizer.vocab_size - 1, rel=1e-5))


def test_the_zero_shot_table_scores_each_checkpoint_on_each_corpus(ladder, tmp_path, capsys):
    (tmp_path / "ptb").mkdir()
    (tmp_path / "ptb/validation.csv").write_text("sentence\n" + "the <unk> cat is n't N years old\n" * 9)
    (notes := tmp_path / "a|b_c.txt").write_text("The dog sat near the old mill all day.\n" * 9)
    options = (f"task.corpora=[ptb,'{notes}']", f"task.folder={tmp_path}", "labels=['=a',b,c]", "task.draws=1")
    with mock.patch.object(prepare, "tokenize", side_effect=prepare.tokenize) as tokenize:
        runs = evaluate(ladder, tmp_path, *options)["runs"]
    assert tokenize.call_count == 2 and max(map(len, capsys.readouterr().out.splitlines())) <= 100
    alone = evaluate(runs[2]["checkpoint"], tmp_path / "alone", "data=text", f"data.valid='{notes}'", "task.draws=1")
    with (tmp_path / "zero_shot.csv").open(encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    assert (len(lines), lines[0]["label"], lines[0]["corpus"]) == (6, "'=a", "ptb")
    numbers = [float(lines[-1][f"ppl_bound{end}"]) for end in ("", "_ci_low", "_ci_high")]
    assert numbers == pytest.approx([alone["ppl_bound"], *alone["ppl_bound_ci"]])
    markdown, latex = ((tmp_path / f"zero_shot.{end}").read_text(encoding="utf-8") for end in ("md", "tex"))
    cell = "{:.2f} ({:.2f} to {:.2f})".format(*numbers)
    assert markdown.endswith(f"| {cell} |\n") and r"a\|b\_c.txt |" in markdown and f"{{{cell}}}" in latex

    for wrong, cause in {"[ptb,wikitxt]": "neither a file nor one of", "lm1b": "the test split"}.items():
        command = ["evaluate", f"checkpoint={ladder}", f"task.corpora={wrong}", f"task.folder={tmp_path}"]
        assert cause in refusal(capsys, [*command, f"output_dir={tmp_path}"])


def test_milestones_are_one_curve(ladder, tmp_path, figures):
    runs = evaluate(ladder, tmp_path, "task.draws=1", plot=True)["runs"]
    ((line, *_),) = figures[0].axes[0].containers
    assert line.get_xydata().tolist() == [[run["step"], run["ppl_bound"]] for run in runs] and len(runs) == 3


def test_branches_of_two_seeds_are_one_group_and_two_tables_are_two_methods(corpus, tmp_path, capsys):
    for seed, encoder in ((1, "counted"), (2, "counted"), (3, "lookup")):
        options = (*corpus, f"seed={seed}", f"encoder={encoder}", "optimizer.decay=constant", "max_steps=2")
        parent = train(tmp_path / f"seed-{seed}", *options)
        train(tmp_path / f"branch-{seed}", *options, f"branch={parent}", "max_steps=3")
    groups = evaluate(f"{tmp_path}/branch-*", tmp_path / "out", "task.draws=1")["comparison"]["groups"]
    assert [len(group["runs"]) for group in groups] == [2, 1]
    command = ["evaluate", "task=scaling", f"checkpoint={tmp_path}/*-3", f"output_dir={tmp_path}/out"]
    assert "mdit encoder=lookup has 2" in refusal(capsys, command)


def test_a_power_law_against_a_known_answer():
    flops = np.exp([10, 11, 12])
    exact = PowerLaw.fit(flops, 7 * flops**-0.05)
    assert (exact.exponent.value, exact.at(1e9).value) == pytest.approx((0.05, 7 * 1e9**-0.05))
    # Residuals of 0.01, −0.02 and 0.01 leave the line alone, and have a variance of 0.0006 on one degree of freedom.
    nats = 7 * flops**-0.05 * np.exp([0.01, -0.02, 0.01])
    law, t = PowerLaw.fit([*flops, flops[0]], [*nats, nats[0]]), 12.706205  # a repeated run is no further evidence
    assert law.exponent.interval == pytest.approx((0.05 - t * math.sqrt(0.0003), 0.05 + t * math.sqrt(0.0003)))
    value, (_, high) = law.at(flops[2])
    assert math.log(high / value) == pytest.approx(t * math.sqrt(0.0006 * (1 / 3 + 1 / 2)))


def test_scaling_counts_the_network_and_the_encoder_and_fits_each_method(corpus, qwen3, tmp_path, capsys):
    options = (*corpus, *MILESTONES, *PAPER)
    train(tmp_path / "ar", "model=ar", f"tokenizer.name={qwen3}", *options)
    train(tmp_path / "mdit", f"encoder.name={qwen3}", "encoder.layer=2", *options)
    runs = evaluate(f"{tmp_path}/*/checkpoints/step-*", tmp_path / "out", "task=scaling", "task.draws=1")["runs"]
    tokens, width, length, vocabulary = 2 * 6 * 16, 16, 16, 320  # the head is padded to a multiple of 64
    network = 3 * 2 * (24 * width**2 + 4 * length * width) + 6 * vocabulary * width
    assert (runs[0]["flops"], runs[0]["encoder_flops"]) == (pytest.approx(tokens * network, rel=0.01), 0)
    config = AutoConfig.from_pretrained(qwen3)
    queries, keys = (config.head_dim * heads for heads in (config.num_attention_heads, config.num_key_value_heads))
    layer = 2 * config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size) + 4 * length * queries
    assert runs[3]["encoder_flops"] == pytest.approx(tokens * 3 * layer, rel=0.01)  # it keeps one layer more
    for own in (runs[:3], runs[3:]):
        assert [run["flops"] / own[0]["flops"] for run in own] == pytest.approx([1, 2, 3], rel=1e-3)
        slope, _ = np.polyfit(*np.log([[run["flops"], math.log(run["ppl_bound"])] for run in own]).T, 1)
        assert own[0]["power_law"]["exponent"] == pytest.approx(-slope)

    too_few = f"checkpoint=[{tmp_path}/ar/checkpoints/step-*,{tmp_path}/mdit]"
    with mock.patch.object(Likelihoods, "update", side_effect=AssertionError):
        assert "has 1" in refusal(capsys, ["evaluate", "task=scaling", too_few, f"output_dir={tmp_path}/out"])


def test_overlap_against_known_answers():
    references = ["the cat sat on the mat", "a dog ran in the park today"]
    found = overlap(["the cat sat on a mat", ""], references)
    bleu = math.exp(1 - 13 / 6) * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
    expected = {"bleu": bleu, "chrf": 0.32224, "rouge1": 5 / 12, "rouge2": 0.3, "rougeL": 5 / 12}  # sacreBLEU's chrF
    assert found == pytest.approx(expected, abs=1e-4)
    assert set(overlap(["", ""], references).values()) == {0}
    for text in ("Кошка сидит на ковре.", "猫坐在垫子上。", "बिल्ली चटाई पर बैठी है"):
        assert overlap([text], [text]) == pytest.approx(dict.fromkeys(expected, 1))


def test_a_sweep_of_empty_samples_ends_and_has_no_gen_ppl(ladder, gpt2, tmp_path, monkeypatch, capsys):
    sample = Model.sample
    monkeypatch.setattr(Model, "sample", lambda *inputs: [replace(one, text="", tokens=[]) for one in sample(*inputs)])
    options = ("task=sweep", f"task.judge={gpt2}", "steps=2", "num_samples=4")
    for run in evaluate(ladder.replace("step-*", "step-*[24].ckpt").join("''"), tmp_path, *options, plot=True)["runs"]:
        (cell,) = run["cells"]
        assert cell["gen_ppl"] is None and cell["collapsed"] and run["real"]["gen_ppl"] > 1
    out = capsys.readouterr().out
    assert "its samples are empty" in out and max(map(len, out.splitlines())) <= 100


def test_a_table_shows_each_figure_with_its_interval_or_its_error():
    rows = [{"a": 0.5, "a_ci": (0.25, 0.75), "b": 1.0, "b_stderr": 0.5, "c": 7}, {"a": None, "b": math.nan, "c": "x"}]
    _, header, cells = tabulate("", rows, "a:.0%", "absent", "b", "c")
    assert (header, cells) == (["a", "b", "c"], [["50% (25% to 75%)", "1.000 ± 0.500", "7"], ["-", "-", "x"]])


def test_a_label_has_one_colour_in_every_panel_and_checkpoints_never_share_a_line():
    points = [("1", "a", "left"), ("2", "b", "left"), ("2", "b", "right"), ("3", "b", "right")]
    rows = [{"checkpoint": name, "label": label, "side": side, "x": 1, "y": 2} for name, label, side in points]
    colours = [[line.get_color() for line, *_ in own.containers] for own in plots.chart(rows, "x", "y", "{side}").axes]
    assert colours == [["C0", "C1"], ["C1", "C1"]]


def test_a_wide_table_keeps_every_figure_whole_beside_its_rows_name(capsys):
    rows = [[f"run{row}", "x" * 150, *(f"{row}.{column:03} ± 0.001" for column in range(12))] for row in range(2)]
    print_table("A title " * 30, ["run", "path", *(f"figure_{column}" for column in range(12))], rows)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 100
    assert all(any(line.startswith(name) and cell in line for line in lines) for name, _, *own in rows for cell in own)


@pytest.mark.parametrize("shared", [True, False])
def test_a_legend_covers_no_panel_and_figures_that_do_not_exist_are_gaps(shared, tmp_path):
    figure, axes = plots.panels(2)
    for number in range(9):
        rows = [{"y": value, "y_ci": None} for value in (math.nan, None, math.inf)]
        plots.draw(axes[0], [1, 2, 3], rows, "y", label=f"mdit optimizer.lr=0.00{number}")
    axes[1].plot([1, 2], [0, 0], label="zero")
    for panel in axes:
        plots.log_axis(panel)
    plots.save(figure, tmp_path / "plot.png", ("png",), shared_legend=shared)
    figure.draw_without_rendering()
    for legend in figure.legends if shared else [panel.get_legend() for panel in axes]:
        box = legend.get_window_extent()
        assert not any(box.overlaps(panel.bbox) for panel in axes) and all(
            map(figure.bbox.contains, *box.get_points().T)
        )


def test_a_long_path_is_shortened_to_what_tells_the_runs_apart(capsys):
    paths = [f"/data/projects/ladder/{run}/checkpoints/last.ckpt" for run in ("mdlm", "mdit", "mdlm")]
    print_table("Runs", ["checkpoint", "steps"], [[path, str(steps)] for steps, path in enumerate(paths)])
    assert capsys.readouterr().out.split()[-6:] == ["…/mdlm/…", "0", "…/mdit/…", "1", "…/mdlm/…", "2"]
    assert short_paths(["/data/projects/ladder/runs/small/"]) == ["…/small"]
    for kept in (["runs/a", "runs/b"], ["/data/projects/ladder/runs/a/b", "/data/projects/ladder/runs/b/a"]):
        assert short_paths(kept) == kept
