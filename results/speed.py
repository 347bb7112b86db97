"""Our time and peak memory beside those of three other code bases, each in a fresh process with one thread.

`DATA/peers` must hold a checkout of each, under the name of its repository. They also need einops, which may be
installed into `DATA/peers/packages`.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from results.make import HERE, Cell, Study

SEEDS: list[int] = []
FORMAT = ".1f"
SMALL = {"width": 768, "depth": 12, "heads": 12, "length": 128}
TRIAL = {"width": 32, "depth": 1, "heads": 2, "length": 8, "vocab_size": 64, "steps": 2, "compile": False}
MDIT = SMALL | {"model": "mdit", "vocab_size": 151_670, "compile": True}


class Comparison(NamedTuple):
    row: str
    repository: str
    driver: str  # in results/peers
    job: dict[str, Any]  # the fields of `results.peers.timing.Job`


COMPARISONS = [
    Comparison(
        "A training step, against CCDD's authors", "zhouc20/CCDD", "authors", MDIT | {"work": "train", "batch": 8}
    ),
    Comparison(
        "8 guided steps, against CCDD's authors",
        "zhouc20/CCDD",
        "authors",
        MDIT | {"work": "sample", "batch": 4, "steps": 8, "guidance": 1.5},
    ),
    Comparison(
        "16 steps of ModernBERT, against dllm",
        "ZHZisZZ/dllm",
        "dllm_sampler",
        {"work": "generate", "model": "answerdotai/ModernBERT-base", "batch": 1, "length": 128, "steps": 16}
        | {"prompt": "The history of the city begins"},
    ),
    Comparison(
        "A training step, against MDLM's authors",
        "kuleshov-group/mdlm",
        "mdlm_trainer",
        SMALL | {"work": "train", "model": "mdlm", "vocab_size": 30_522, "batch": 8, "compile": True},
    ),
]


def commit_of(checkout: Path, repository: str) -> str:
    if not (checkout / ".git").exists():
        sys.exit(f"Error: there is no checkout at {checkout}. Clone github.com/{repository} there.")
    return subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=checkout, text=True).strip()


def drive(study: Study, driver: str, checkout: Path, job: dict[str, Any]) -> Path:
    """Runs it inside the checkout, whose packages therefore come before any of the same name. Returns its timings."""
    folder, paths = study.folder.resolve(), (HERE.parent, study.data / "peers" / "packages")
    variables = {"PYTHONPATH": os.pathsep.join(str(path.resolve()) for path in paths), "OMP_NUM_THREADS": "1"}
    given = json.dumps(job | {"folder": str(folder)} | (TRIAL if study.trial else {}))
    command = [sys.executable, "-m", f"results.peers.{driver}", given]
    if subprocess.run(command, cwd=checkout, env=os.environ | variables).returncode:
        sys.exit(f"Error: results/peers/{driver}.py failed on {given}.")
    return folder / "timing.json"


def cells(study: Study) -> Iterator[Cell]:
    checkouts = {one.repository: study.data / "peers" / Path(one.repository).name for one in COMPARISONS}
    commits = {repository: commit_of(checkout, repository) for repository, checkout in checkouts.items()}
    drive(study, "ours", HERE.parent, MDIT | {"work": "export"})
    for row, repository, driver, job in COMPARISONS:
        for precision in ("float32", "bf16"):
            both = job | {"bf16": precision == "bf16"}
            sides = {"Theirs": (driver, checkouts[repository]), "Ours": ("ours", HERE.parent)}
            found = {name: json.loads(drive(study, *side, both).read_bytes()) for name, side in sides.items()}
            seconds = {name: median(one["seconds"]) for name, one in found.items()}
            figures = {f"{name}, s": value for name, value in seconds.items()}
            figures["Speed, ×"] = seconds["Theirs"] / seconds["Ours"]
            figures |= {f"{name}, GiB": one["peak_bytes"] / 2**30 for name, one in found.items()}
            if precision == "float32":
                found["MKL"] = json.loads(drive(study, *sides["Ours"], both | {"mkl": True}).read_bytes())
                figures["Speed without oneDNN, ×"] = seconds["Theirs"] / median(found["MKL"]["seconds"])
            study.devices.add(f"cpu in {precision}")
            details = {"peer": f"{repository}@{commits[repository]}", "job": both, "timings": found}
            for column, value in figures.items():
                yield Cell(f"{row}, in {precision}", column, 1, value, details if column == "Speed, ×" else {})
