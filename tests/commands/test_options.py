"""One rule of precedence: defaults, their groups, a parent, a reward, the experiment, a stored run, what is typed."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml
from lightning import Trainer

import ccdd
from ccdd.commands.config import group_options, list_options, read_request
from ccdd.commands.main import main
from ccdd.common.options import get
from ccdd.training.options import run_folder
from tests.support.pretrained import TEXT
from tests.support.refusals import assert_refused_without_torch
from tests.support.runs import ROOT, evaluate, refusal, stored, train, train_arguments

QUICK = ("trainer.accelerator=cpu", "trainer.peak_tflops=0.1", "validation.samples=0", "validation.limit=4")


@pytest.fixture
def shown(capsys):
    """The values that `--cfg` prints for some keys. Its whole text stays in `.text`."""

    def show(command, keys):
        capsys.readouterr()
        assert main(["train", "--cfg", *command.split()]) == 0
        show.text = capsys.readouterr().out
        config = yaml.safe_load(show.text)
        return [get(config, key) for key in keys.split()] if keys else config

    return show


@pytest.fixture(scope="module")
def parent(tmp_path_factory, private_cache):
    """An MDLM on a file with one text in each row."""
    folder = tmp_path_factory.mktemp("parent")
    (folder / "words.txt").write_text("\n".join(" ".join(TEXT).split()[:200]), encoding="utf-8")
    data = ("data=text", f"data.train={folder / 'words.txt'}", "data.layout=rows", "tokenizer.name=chars")
    return train(folder / "run", *data, "model=mdlm", "max_steps=2", "milestone_every=1")


def test_a_typed_group_counts_for_all_its_keys_and_cfg_says_where_each_value_came_from(shown):
    assert shown("experiment=jumps", "size.depth optimizer.lr") == [4, 8e-3]
    assert shown("seed=5 size=small experiment=jumps", "size.depth optimizer.lr") == [12, 2e-3]
    for line in ("depth: 12  # size=small", "seed: 5  # typed", "budget: 6000  # experiment=jumps", "seq_len: 64"):
        assert f"{line}\n" in shown.text
    assert shown("optimizer.lr=0.1 size.depth=3 size=small", "size.depth optimizer.lr") == [3, 0.1]
    assert shown("experiment=jumps objective=denoising", "p_drop loss.gamma_cont loss.options") == [0.75, 1, {}]


@pytest.mark.parametrize(
    ("group", "option"),
    [("objective=jumps", "loss.name=jumps"), ("model=gidd", "model.name=gidd"), ("size=tiny", "size.name=tiny")],
)
def test_two_spellings_give_one_run(shown, group, option):
    assert shown(f"p_r=0.5 {group}", "") == shown(f"p_r=0.5 {option}", "") != shown("p_r=0.5", "")


def test_a_reward_brings_its_recipe_wherever_it_is_set_and_keeps_the_model(shown, parent, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nreward: critic\nbatch_size: 8\n")
    (tmp_path / "experiment/long.yaml").write_text("# @package _global_\noptimizer: {lr: 0.008}\nbatch_size: 8\n")
    keys, start = "model.name optimizer.name optimizer.lr batch_size", f"checkpoint={parent} --config-dir={tmp_path}"
    for options, expected in {
        "reward=critic": ["mdlm", "adamw", 4e-4, 256],
        "objective=rewards": ["mdlm", "adamw", 4e-4, 256],
        "experiment=mine": ["mdlm", "adamw", 4e-4, 8],
        "reward=critic objective=jumps model=mdit": ["mdit", "adamw", 4e-4, 256],
        "reward=critic size=nano": ["mdlm", "adamw", 4e-4, 256],
        "reward=critic optimizer=muon batch_size=4": ["mdlm", "muon", 4e-4, 4],
        "experiment=mine reward=answer": ["mdlm", "adamw", 3e-5, 8],
        "experiment=long reward=critic": ["mdlm", "adamw", 4e-4, 256],
        "reward=answer": ["mdlm", "adamw", 3e-5, 128],
    }.items():
        assert shown(f"{start} {options}", keys) == expected, options


def test_a_checkpoint_hands_on_its_data_and_batch_and_their_options_can_be_set(parent, tmp_path):
    milestone = f"checkpoint={parent}/checkpoints/step-0000001.ckpt"
    assert main(["train", milestone, "data.bad_records=skip", "max_steps=1", *QUICK, f"output_dir={tmp_path}"]) == 0
    ours, theirs = (stored(run)["ccdd"] for run in (tmp_path, parent))
    assert ours["config"]["data"] == theirs["config"]["data"] | {"bad_records": "skip"}
    assert (ours["data_key"], ours["config"]["batch_size"]) == (theirs["data_key"], 6)


def test_a_model_without_text_of_its_own_is_refused_unless_data_is_named(llama, tmp_path, capsys):
    assert "data=text" in refusal(capsys, ["train", f"checkpoint={llama}", f"output_dir={tmp_path / 'run'}"])


def test_other_text_keeps_the_models_layout_unless_it_names_one(shown, parent, tmp_path):
    other, keys = f"checkpoint={parent} data=text data.train=other.txt", "data.layout data.train batch_size"
    assert shown(other, keys) == ["rows", "other.txt", 32]
    assert shown(f"{other} data.layout=packed", "data.layout") == ["packed"]
    assert "layout" not in shown(f"checkpoint={parent} data=stories", "data")[0]
    text = ("data=text", f"data.valid={parent.parent / 'words.txt'}", "task.draws=1")
    kept, rows, packed = (
        evaluate(parent, tmp_path, *text, *layout)["ppl_bound"]
        for layout in ([], ["data.layout=rows"], ["data.layout=packed"])
    )
    assert kept == rows != packed


def test_text_that_was_trained_on_is_never_scored_as_held_out(parent, tmp_path, capsys):
    words = parent.parent / "words.txt"
    twice = ("data=text", f"data.train={words}", f"data.valid={words}", "tokenizer.name=chars")
    for steps in (1, 2):
        assert stored(train(tmp_path / "a", *twice, f"max_steps={steps}"))["ccdd"]["config"]["data"]["valid"] is None
    more = ["train", f"checkpoint={parent}", "data.holdout=0.3", f"output_dir={tmp_path / 'b'}"]
    assert "trained on" in refusal(capsys, more)
    module, data = ccdd.build(*twice, "size=pico")
    with pytest.raises(ccdd.UserError, match="same text"):
        Trainer(max_steps=1, accelerator="cpu", logger=False, enable_checkpointing=False).fit(module, data)


def test_a_typed_budget_sets_the_length(tmp_path, capsys):
    def command(*options):
        return [one for one in train_arguments(tmp_path, *options) if one != "max_steps=6"]

    assert "Give one of them" in refusal(capsys, command("budget=3", "max_steps=4"))
    for options, steps in ((["budget=3"], 3), (["budget=4"], 4), (["budget=4", "max_steps=5"], 5)):
        assert main(command(*options)) == 0 and stored(tmp_path)["global_step"] == steps


def test_an_experiments_budget_replaces_that_of_the_one_it_includes_when_a_run_resumes(tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults: [solve_countdown3, _self_]\nbudget: 3"
    )
    options = ["experiment=mine", "size=pico", "data.train_size=64", "data.valid_size=4", "data.test_size=4"]
    for _ in range(2):
        assert main(["train", "--config-dir", str(tmp_path), *options, f"output_dir={tmp_path / 'run'}"]) == 0
    said = "".join(capsys.readouterr())
    assert "already trained" in said and "keeps its own" not in said


def test_a_time_grid_that_the_rule_would_ignore_is_refused(tmp_path, capsys):
    assert "reveal=spread" in refusal(capsys, train_arguments(tmp_path, "sampler.time_grid=cosine"))
    train(tmp_path, "sampler.time_grid=cosine", "sampler.reveal=ancestral", "max_steps=1")


def test_a_folder_without_a_checkpoint_starts_afresh(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("*.ckpt"))
    assert stored(train(run, "batch_size=8", "max_steps=1"))["ccdd"]["config"]["batch_size"] == 8
    assert (run / "metrics.1.csv").read_bytes() == (trained / "metrics.csv").read_bytes()


def test_a_stored_run_outranks_an_experiment_and_its_own_choices_but_not_what_is_typed(shown, trained, capsys):
    run = f"output_dir={trained}"
    assert shown(f"{run} size=nano", "size.width optimizer.lr data.train_size") == [16, 0.003, 20]
    assert "width: 16  # the stored run" in shown.text
    assert shown(f"{run} experiment=quickstart log_every=7", "batch_size log_every") == [6, 7]
    assert main(["train", run, "experiment=quickstart", "dry_run=true"]) == 0
    assert "batch_size: 6, not 8 (experiment=quickstart)" in capsys.readouterr().err
    assert "lag: 1.0 → 3.0 (schedule=latent_first)" in refusal(
        capsys, ["train", run, "schedule=latent_first", "dry_run=true"]
    )


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        ("seed=1", "mdit-nano-stories-3fdf9c"),
        ("data=text data.train=a.txt model=mdlm size=small optimizer=adamw", "mdlm-small-text-3cdada"),
        ("experiment=jumps +loss.options.p_jump=0.3", "mdit-nano-hub-614fe1"),
        ("data=countdown3 objective=rollout max_steps=9", "mdit-nano-puzzle-d5d0d4"),
        ("data=ptb encoder=minilm", "mdit-nano-hub-49d75a"),
    ],
)
def test_a_command_finds_the_folder_that_earlier_releases_gave_it(command, folder):
    assert run_folder(read_request("train", command.split()).merge(final=False)).name == folder


def test_a_rewards_recipe_is_no_part_of_a_folders_name():
    request = read_request("train", ["checkpoint=runs/a", "reward=critic"])
    bare = replace(request, assignments=tuple(one for one in request.assignments if not one.conditions))
    assert bare != request and run_folder(bare.merge()) == run_folder(request.merge())


def test_a_mistake_is_refused_without_torch_and_names_the_file_that_made_it(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\np_drop: 2\n")
    assert_refused_without_torch(
        {
            f"train experiment=mine --config-dir={tmp_path}": "comes from experiment=mine",
            "train checkpoint=runs/a batch_size=0": "batch_size is 0",
            "train experiment=jumps seed=x": "seed is 'x'",
            "train trainer=3": "trainer.NAME=VALUE",
            "train logger.offline=true": "logger=wandb",
            "evaluate checkpoint=. task.judge=a": "task=sweep",
            "check devices=0": "devices is 0",
            "export checkpoint=. merge=maybe": "merge is 'maybe'",
            "chat checkpoint=. top_p=2": "top_p is 2",
        }
    )


def test_every_option_has_a_meaning():
    choices = [("train", f"{group}={one}") for group in ("data", "logger") for one in group_options(group)]
    choices += [("evaluate", f"task={task}") for task in group_options("task")]
    choices += [(command, "plugins=[]") for command in ("sample", "chat", "export", "check")]
    assert {
        one.name for command, choice in choices for one in list_options(command, [choice]) if not one.meaning
    } == set()


def test_help_is_made_from_the_fields_without_importing_torch():
    code = (
        "import sys; from ccdd.commands.main import COMMANDS, main; [main([name, '--help']) for name in COMMANDS]; "
        "main(['evaluate', 'task=sweep', '--help']); assert 'torch' not in sys.modules"
    )
    output = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    for line in ("model=mdit", "seq_len=64  (int)  tokens in a row", "steps=[2, 8, 32]", "task.mauve=false"):
        assert line in output
