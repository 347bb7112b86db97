"""The time and memory of each feature on one core, for a small input and one ten times as large.

A command's time is that of its whole process. A time in Python is that of the call, once the libraries are imported and
the model is loaded. The small call comes first, so it also pays for what a process does only once. "Outside" is the
share of the time that is not in a network, a backward pass or an optimizer's step. The memory is the larger of the two
processes' peaks on the large input.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from results.make import HERE, Cell, Study
from results.timing.inputs import texts, write_inputs

SEEDS: list[int] = []
COLUMNS = {
    "command": ("Command, s", "Command ×10, s", "Command ×10, outside"),
    "python": ("Python, s", "Python ×10, s", "Python ×10, outside"),
}
MEMORY = "Peak MiB"
FORMAT = {name: form for names in COLUMNS.values() for name, form in zip(names, (".2f", ".2f", ".0%"), strict=True)}
FORMAT[MEMORY] = ".0f"
Timing = dict[str, float]


class Feature(NamedTuple):
    """Each text has `{n}` where the size goes."""

    name: str
    size: int  # the small one
    command: str = ""
    python: str = ""
    before: str = "model = ccdd.load('text')"  # the call, and not timed


FEW = 2  # runs to compare, or blocks of a model
IMPORTS = "import ccdd, json\n"
TEXT = "data=text data.train=train.txt data.valid=valid.txt validation.limit=32 batch_size=8"
LIGHTNING = """
import lightning
build = ccdd.build
def fit(options, steps):
    trainer = lightning.Trainer(max_steps=steps, logger=False, callbacks=[ccdd.EMA()])
    trainer.fit(*build(*options.split()))
"""


def training(name: str, steps: int, options: str) -> Feature:
    command = f"train {options} max_steps={{n}}"
    return Feature(f"{name}, {{n}} steps", steps, command, f"fit('{options}', {{n}})", LIGHTNING)


def task(name: str, unit: str, size: int, options: str) -> Feature:
    return Feature(f"`task={name}`, {{n}} {unit}", size, f"evaluate task={name} {options}")


FEATURES = [
    Feature(
        "Prepare {n} documents",
        2000,
        "prepare data=text data.train=documents-{n}.txt cache_dir=command",
        "build('data=text', 'data.train=documents-{n}.txt', 'cache_dir=python')",
        LIGHTNING,
    ),
    training("Train by denoising", 4, TEXT),
    training("Train with jumps", 2, f"{TEXT} objective=jumps"),
    training("Train with rollouts", 2, f"{TEXT} objective=rollout"),
    training("Post-train", 2, f"checkpoint=text {TEXT} reward=critic sampler.steps=2 rewards.critic_head_start=1"),
    Feature("Sample {n} texts", 32, "sample checkpoint=text steps=8 num_samples={n}", "model.generate({n}, steps=8)"),
    Feature(
        "Stream {n} replies",
        8,
        "chat checkpoint=chat steps=8",
        "[list(model.stream([dict(role='user', content=text)], steps=8)) for text in prompts[:{n}]]",
        "model, prompts = ccdd.load('chat'), [json.loads(line)['text'] for line in open('labelled.jsonl')]",
    ),
    Feature(
        "Steer {n} texts, by as many",
        16,
        "sample checkpoint=text steps=8 num_samples={n} steer=documents-{n}.txt",
        "model.generate({n}, steps=8, steer='documents-{n}.txt')",
    ),
    Feature("Score {n} texts", 2, python="model.score(open('documents-{n}.txt').read().splitlines())"),
    task("perplexity", "rows", 32, "checkpoint=text task.limit={n}"),
    task("sweep", "samples", 16, "checkpoint=text num_samples={n} steps=[2,8] task.judge=null"),
    task(
        "steering",
        "samples a set",
        2,
        "checkpoint=text task.file=labelled.jsonl num_samples={n} steps=4 guidance=[2] "
        "task.sets=2 task.examples=[4] task.bias=[1] task.judge=null task.sources=0",
    ),
    task("replies", "replies", 10, "checkpoint=chat task.limit={n} steps=8"),
    task("puzzles", "problems", 40, "checkpoint=sudoku task.limit={n} steps=[2,8]"),
    task(
        "probe",
        "problems",
        60,
        "checkpoint=chat task.file=problems.jsonl task.match=contains task.limit={n} "
        "steps=4 task.capture=[1] task.regions=1 task.best_of=2",
    ),
    task(
        "icl",
        "questions",
        4,
        "checkpoint=long task.file=labelled.jsonl task.labels=[N,Y] task.experiments=[shots,flip] "
        "task.shots=[1,4] task.examples=4 task.points=2 task.limit={n}",
    ),
    task("lm_eval", "questions", 2, "checkpoint=text task.include_path=tasks task.tasks=choices task.limit={n}"),
    task("layers", "rows", 100, "checkpoint=text task.limit={n}"),
    task("scaling", "rows", 20, "checkpoint=text/checkpoints/step-*.ckpt task.limit={n}"),
    task("curves", "runs", FEW, "checkpoint=copies-{n}/*"),
    Feature("Export {n} blocks", FEW, "export checkpoint=deep-{n}"),
    Feature("Load {n} blocks", FEW, python="load('deep-{n}')", before="load = ccdd.load"),
]
MODELS = [  # what the features work on
    f"train {TEXT} max_steps=12 milestone_every=4 validate_every=4 output_dir=text",
    "train data=text data.train=chats.jsonl data.holdout=0.1 seq_len=32 batch_size=16 max_steps=60 output_dir=chat",
    "train experiment=sudoku4 max_steps=1 validation.limit=8 output_dir=sudoku",
    f"train {TEXT} model=mdlm seq_len=192 max_steps=1 output_dir=long",
    "train max_steps=1 output_dir=default",
]
DEEP = f"train {TEXT} size.depth={{n}} max_steps=1 output_dir=deep-{{n}}"


def as_code(command: str) -> str:
    """What the `ccdd` script runs."""
    return f"from ccdd.commands.main import main; assert main({command.split()}) == 0"


START_UP_ROUNDS = 5  # of which the shortest counts
START_UP = {
    "`import torch`": "import torch",
    "One sample, by command": as_code("sample checkpoint=default num_samples=1"),
    "One sample, with `ccdd.load`": "import ccdd; ccdd.load('default').generate(1)",
    "`import lightning`": "import lightning",
    "Two steps of training": as_code("train max_steps=2"),
    "A dry run": as_code("train dry_run=true"),
}


def run(folder: Path, *codes: str, messages: int = 0) -> list[Timing]:
    """The cost of each piece of code in one new process, and lastly that of the whole process."""
    settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "PYTHONPATH": HERE.parent}
    settings |= {"CCDD_CACHE": folder / "cache", "HF_HOME": folder / "cache"}
    settings["PYTHONDONTWRITEBYTECODE"] = ""  # our modules are compiled once, as an installed package's are
    for earlier in ("runs", "outputs"):  # or a command would resume
        shutil.rmtree(folder / earlier, ignore_errors=True)
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-m", "results.timing.stopwatch", "timings.json", *codes],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in settings.items()},
        input="\n/reset\n".join(texts("prompts", messages, 6)),
        capture_output=True,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
    )
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(process.stderr)
    timings = json.loads((folder / "timings.json").read_bytes())
    return [*timings, timings[-1] | {"seconds": seconds}]


def set_up(folder: Path, features: list[Feature], scales: list[int]) -> None:
    write_inputs(folder)
    for count in {feature.size * scale for feature in features for scale in scales}:
        (folder / f"documents-{count}.txt").write_text("\n".join(texts(f"documents {count}", count, 40)))
    counts = [FEW * scale for scale in scales]
    run(folder, *map(as_code, [*MODELS, *(DEEP.format(n=count) for count in counts)]))
    for count in counts:
        for number in range(count):
            shutil.copytree(folder / "text", folder / f"copies-{count}" / str(number), copy_function=os.link)


def feature_cells(folder: Path, feature: Feature) -> Iterator[Cell]:
    sizes, timings = (feature.size, 10 * feature.size), {}
    if feature.command:
        timings["command"] = [run(folder, as_code(feature.command.format(n=n)), messages=n)[-1] for n in sizes]
    if feature.python:
        timings["python"] = run(folder, IMPORTS + feature.before, *(feature.python.format(n=n) for n in sizes))[1:3]
    row = feature.name.format(n=f"{feature.size:,}")
    for way, (small, large) in timings.items():
        values = small["seconds"], large["seconds"], 1 - large["network_seconds"] / large["seconds"]
        for column, value, details in zip(COLUMNS[way], values, (small, large, {}), strict=True):
            yield Cell(row, column, 0, value, details)
    yield Cell(row, MEMORY, 0, max(large["peak_mib"] for _, large in timings.values()), {})


def trial_cells(folder: Path, features: list[Feature]) -> Iterator[Cell]:
    """One input each, in one process, so no time has its start-up."""
    codes = {}
    for feature in features:
        row, command, python = (text.format(n=feature.size) for text in (feature.name, feature.command, feature.python))
        if command:
            codes[row, COLUMNS["command"][0]] = as_code(command)
        if python:
            codes[row, COLUMNS["python"][0]] = f"{IMPORTS}{feature.before}\n{python}"
    for (row, column), timing in zip(codes, run(folder, *codes.values(), messages=1), strict=False):
        yield Cell(row, column, 0, timing["seconds"], timing)


def cells(study: Study) -> Iterator[Cell]:
    features = [feature for feature in FEATURES if "lm_eval" not in feature.name or find_spec("lm_eval")]
    if study.trial:
        features = [feature._replace(size=max(FEW, feature.size // 10)) for feature in features]
    with TemporaryDirectory(dir=study.folder) as name:
        set_up(folder := Path(name).absolute(), features, [1] if study.trial else [1, 10])
        if study.trial:
            yield from trial_cells(folder, features)
            return
        for feature in features:
            yield from feature_cells(folder, feature)
        rounds = [{row: run(folder, code)[-1] for row, code in START_UP.items()} for _ in range(START_UP_ROUNDS)]
        for row in START_UP:
            best = min((timings[row] for timings in rounds), key=lambda timing: timing["seconds"])
            yield Cell(row, COLUMNS["command"][0], 0, best["seconds"], best)
            yield Cell(row, MEMORY, 0, best["peak_mib"], {})
