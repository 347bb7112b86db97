"""`-m`, and the rest of what people expect from Hydra's command line."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from ccdd.commands import multirun
from ccdd.commands.main import main
from ccdd.commands.multirun import plan_sweep
from tests.support.runs import assert_same_state, options_of, refusal, stored, train_arguments


def folders(command, *arguments, config_dir=None):
    return [job.config["output_dir"] for job in plan_sweep(command, list(arguments), config_dir).jobs]


def test_a_sweep_trains_each_run_as_it_would_alone_and_resumes(trained, tmp_path, capsys):
    sweep = [*train_arguments(tmp_path, "seed=2,1", "checkpoint_every=2"), "-m"]
    (tmp_path / "seed-2").write_text("in the way")
    assert main(sweep) == 1
    assert "1 of 2 runs" in (message := capsys.readouterr().err.splitlines()[-2]) and message.endswith("seed-2.")
    assert_same_state(tmp_path / "seed-1", trained)
    (tmp_path / "seed-2").unlink()
    assert main(sweep) == 0
    assert "seed-1 has already trained for 6 steps" in capsys.readouterr().err
    assert stored(tmp_path / "seed-2")["ccdd"]["config"]["seed"] == 2


def test_a_runs_folder_does_not_depend_on_the_order_or_the_other_values():
    first = folders("train", "model=mdit,mdlm")
    assert [name.rpartition("/")[2] for name in first] == ["model-mdit_seed-1", "model-mdlm_seed-1"]
    assert set(first) < set(folders("train", "seed=range(1,3)", "max_steps=9", "model=glob([mdit,mdlm])"))
    assert not set(first) & set(folders("train", "model=mdit,mdlm", "optimizer.lr=0.1"))


def test_paths_are_swept_over_and_a_prompt_is_not():
    sweep = plan_sweep("sample", ["checkpoint=../é 1,../é/1", "prompt=a, b", "output_dir=x,y"], None)
    assert [(job.config["checkpoint"], job.config["prompt"]) for job in sweep.jobs] == [
        ("../é 1", "a, b"),
        ("../é/1", "a, b"),
    ]
    first, second = (job.config["output_dir"].split("/") for job in sweep.jobs)
    assert first != second and first[:-1] == second[:-1] == ["x,y"]


def test_a_users_files_give_the_sweep_and_a_group_of_their_own(tmp_path):
    configs = tmp_path / "l'été 1"
    for name, text in {
        "experiment/mine": "# @package _global_\nhydra:\n  sweeper:\n    params:\n      seed: 4,5\n",
        "callbacks/timed": "timer:\n  _target_: a.B\n  folder: ${output_dir}\n  every: 1\n",
    }.items():
        (configs / name).parent.mkdir(parents=True)
        (configs / f"{name}.yaml").write_text(text)
    arguments = ["experiment=mine", "+callbacks=timed", "callbacks.timer.every=2", "output_dir=é"]
    assert [job.config["callbacks"]["timer"] for job in plan_sweep("train", arguments, str(configs)).jobs] == [
        {"_target_": "a.B", "folder": f"é/seed-{seed}", "every": 2} for seed in (4, 5)
    ]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["-m", "max_steps=1,0"], "max_steps is 0"),
        (["-m", "p_drop=interval(0,1)"], "range("),
        (["-m", "hydra.sweep.dir=a"], "output_dir"),
        (["-m", "hydra/launcher=cloud"], "submitit_slurm"),
        (["hydra/launcher=submitit_slurm"], "Add -m"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(tmp_path, capsys, options, named):
    assert named in refusal(capsys, train_arguments(tmp_path / "study", *options))
    assert not (tmp_path / "study").exists()


def test_an_interrupted_sweep_of_samples_goes_on_where_it_stopped(trained, tmp_path):
    late, out = tmp_path / "late", tmp_path / "out"
    sweep = ["sample", "-m", f"checkpoint={trained},{late}", "num_samples=1", f"output_dir={out}"]
    assert main(sweep) == 1
    shutil.copytree(trained, late)
    assert main(sweep) == 0
    assert [file.name for file in out.glob("*/samples*")] == ["samples.jsonl"] * 2
    assert not list(out.glob("*/.finished"))  # so that a whole sweep, like any command, can be repeated


def test_submitit_runs_the_jobs_with_their_plug_ins(tmp_path, monkeypatch, capsys):
    """The plug-in stands in for the slow part of the command, in the job's own process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "job_spy.py").write_text(
        "import json, os, pathlib, sys, types\n"
        "def run(request):\n"
        "    config = request.merge().config\n"
        "    pathlib.Path(config['output_dir']).mkdir()\n"
        "    pathlib.Path(config['output_dir'], 'config.json').write_text(json.dumps(config))\n"
        "if 'SUBMITIT_LOCAL_JOB_ID' in os.environ:\n"
        "    sys.modules['ccdd.commands.sample'] = types.SimpleNamespace(sample=run)\n"
    )
    options = ["seed=1,2", "prompt=It's ${x}, é", "plugins=[job_spy]", "output_dir=l'été"]
    assert main(["sample", "-m", *options, "hydra/launcher=submitit_local", "hydra.launcher.timeout_min=5"]) == 0
    configs = [json.loads((tmp_path / f"l'été/seed-{seed}/config.json").read_text()) for seed in (1, 2)]
    assert [(config["seed"], config["prompt"]) for config in configs] == [(1, "It's ${x}, é"), (2, "It's ${x}, é")]
    assert sorted(path.name for path in (tmp_path / "l'été").iterdir()) == [".launcher", "seed-1", "seed-2"]


def test_a_preempted_job_leaves_no_result_so_that_the_sweep_waits_for_it():
    """submitit writes a result if the job returns, and the sweep then counts it as ended."""
    statuses, first = [143, 1], SimpleNamespace(job=0)
    jobs = [SimpleNamespace(run=lambda: sys.exit(statuses.pop(0)))]
    with pytest.raises(SystemExit, match="143"):
        multirun._launched(jobs, first)
    assert multirun._launched(jobs, first) == 1


@pytest.mark.parametrize(
    ("given", "paths"),
    [
        ("[données.jsonl,b c.jsonl]", ["données.jsonl", "b c.jsonl"]),
        ("[l'été.txt, d'or (1).txt]", ["l'été.txt", "d'or (1).txt"]),
        ("[part[0,1]é.txt,'a,b.txt']", ["part[0,1]é.txt", "a,b.txt"]),
        ("[2023,007]", ["2023", "007"]),
        ("[${seed}.txt]", ["1.txt"]),
    ],
)
def test_a_list_of_paths_is_read_as_single_paths_are(given, paths):
    assert options_of("train", "data=text", f"data.train={given}")["data"]["train"] == paths
