"""`make results`: runs the sweeps that each file here names, and writes its figures into the manual."""

import argparse
import hashlib
import importlib
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from ccdd.commands.main import main as run_command
from ccdd.commands.multirun import plan_sweep
from ccdd.common.storage import write_text
from ccdd.formats.checkpoint import FOLDER, LAST, read_checkpoint
from ccdd.options.arguments import quoted

HERE = Path(__file__).parent
CODE = ["ccdd", "configs", "examples", "results", ":!results/*.json"]  # all that a figure depends on
TABLE = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
TRIAL = ["max_steps=2", "batch_size=8", "validation.limit=8", "trainer.compile=false"]


class Cell(NamedTuple):
    """One seed's figure, and its place in the table."""

    row: str
    column: str
    seed: int
    value: float
    details: dict[str, Any]  # kept in the result file, and not shown


def sweep(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def listed(paths: Iterable[Path | str]) -> str:
    return f"[{sweep(quoted(str(path)) for path in paths)}]"


def has_ended(run: str) -> bool:
    """Whether a run took all its steps or collapsed, which is a result too."""
    if not (path := Path(run, FOLDER, LAST)).exists():
        return False
    last = read_checkpoint(path)
    collapsed = last["callbacks"].get("RewardFigures", {}).get("collapse")
    return bool(collapsed) or last["global_step"] == last["ccdd"]["config"]["max_steps"]


@dataclass
class Study:
    """Runs the sweeps of one result inside `folder`, and notes what they ran on."""

    folder: Path
    data: Path
    launcher: list[str]
    trial: bool
    hashes: dict[str, str] = field(default_factory=dict)
    devices: set[str] = field(default_factory=set)

    def files(self, *names: str) -> list[Path]:
        """Files in the user's data folder."""
        for name in names:
            if not (self.data / name).is_file():
                sys.exit(f"Error: there is no {self.data / name}. Set DATA to a folder that holds {name}.")
            self.hashes[name] = hashlib.sha256((self.data / name).read_bytes()).hexdigest()
        return [self.data / name for name in names]

    def written(self, name: str, text: str) -> Path:
        """A data file that the result derives from the user's. It keeps its date if it is unchanged."""
        path = self.folder / name
        if not path.exists() or path.read_text("utf-8") != text:
            write_text(path, text)
        return path

    def picture(self, name: str) -> Path:
        """Where a picture for the manual goes."""
        return (self.folder if self.trial else HERE.parent / "docs" / "images") / name

    def size(self, full: int, trial: int) -> int:
        return trial if self.trial else full

    def _multirun(self, command: str, name: str, options: Iterable[str]) -> dict[str, Any]:
        arguments, configs = [*options, *self.launcher, f"output_dir={self.folder / name}"], str(HERE / "configs")
        status = run_command([command, "-m", "--config-dir", configs, *arguments])
        runs = {job.config["output_dir"]: job.config for job in plan_sweep(command, arguments, configs).jobs}
        if status and not (command == "train" and all(map(has_ended, runs))):
            sys.exit(status)
        return runs

    def train(self, name: str, *options: str) -> dict[str, Any]:
        """`ccdd train -m`. Returns the options of each run, by its folder. A trial sets the size itself."""
        if self.trial:
            replaced = {"budget", *(one.split("=")[0] for one in TRIAL)}
            options = (*(one for one in options if one.split("=")[0] not in replaced), *TRIAL)
        return self._multirun("train", name, options)

    def evaluate(self, name: str, *options: str) -> list[dict[str, Any]]:
        """`ccdd evaluate -m`. Returns each run's results.json."""
        folders = self._multirun("evaluate", name, options)
        found = [json.loads(Path(folder, "results.json").read_bytes()) for folder in folders]
        self.devices |= {f"{one['device']} in {one['precision']}" for one in found}
        return found


def table(file: Path) -> str:
    """A result file as Markdown. A cell that has several figures shows their mean and range."""
    command = f"`make results ONLY={file.stem}`"
    if not file.exists():
        return f"**Not run.** {command} writes its table here.\n"
    result = json.loads(file.read_bytes())
    rows, columns = (list(dict.fromkeys(cell[key] for cell in result["cells"])) for key in ("row", "column"))

    def figure(row: str, column: str) -> str:
        values = [cell["value"] for cell in result["cells"] if (cell["row"], cell["column"]) == (row, column)]
        if not values:
            return ""
        form = result["format"] if isinstance(result["format"], str) else result["format"][column]
        mean, least, most = (format(summary(values), form) for summary in (fmean, min, max))
        return mean if least == most else f"{mean} ({least.rstrip('%')} to {most.rstrip('%')})"

    lines = [["", *columns], ["---"] * (len(columns) + 1), *([r, *(figure(r, c) for c in columns)] for r in rows)]
    seeds = f"Means over seeds {', '.join(map(str, result['seeds']))}, with their range. " * bool(result["seeds"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines if rows) + (
        f"\n{seeds}{command} took {result['cpu_minutes']:.1f} CPU minutes ({result['host']}), "
        f"at commit {', then '.join(result['commits'])}.\n"
    )


def stale_pages(root: Path) -> dict[Path, str]:
    """Each page whose tables differ from the result files, with the text that it should have."""
    pages = {page: page.read_text("utf-8") for page in [root / "README.md", *(root / "docs").rglob("*.md")]}

    def block(found: re.Match[str]) -> str:
        return f"{found[1]}\n{table(root / 'results' / f'{found[2]}.json')}\n{found[3]}"

    return {page: fresh for page, text in pages.items() if (fresh := TABLE.sub(block, text)) != text}


def commit() -> str:
    """A table that an earlier result wrote into the manual does not make it dirty."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=HERE.parent, capture_output=True, text=True).stdout.strip()

    return (git("rev-parse", "--short", "HEAD") or "unknown") + "-dirty" * bool(git("status", "--short", *CODE))


def make(name: str, study: Study) -> Path:
    """A study that resumes may have run at several commits, so its folder lists each start with its CPU time."""
    recipe, log = importlib.import_module(f"results.{name}"), study.folder / "starts.json"
    starts = json.loads(log.read_bytes()) if log.exists() and any(study.folder.glob("*/*")) else []
    starts.append({"commit": commit(), "seconds": 0})
    study.folder.mkdir(parents=True, exist_ok=True)
    write_text(log, json.dumps(starts))
    began = sum(os.times()[:4])
    try:
        cells = [cell._asdict() for cell in recipe.cells(study)]
    finally:
        starts[-1]["seconds"] = sum(os.times()[:4]) - began
        write_text(log, json.dumps(starts))
    result = {
        "commits": list(dict.fromkeys(start["commit"] for start in starts)),
        "host": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "devices": sorted(study.devices),
        "torch": torch.__version__,
        "cpu_minutes": round(sum(start["seconds"] for start in starts) / 60, 1),
        "seeds": recipe.SEEDS,
        "sha256": study.hashes,
        "format": recipe.FORMAT,
    }
    file, lines = (study.folder if study.trial else HERE) / f"{name}.json", ",\n  ".join(map(json.dumps, cells))
    write_text(file, f'{json.dumps(result, indent=1)[:-2]},\n "cells": [\n  {lines}\n ]\n}}\n')  # a line for each cell
    return file


def main(arguments: list[str] | None = None) -> None:
    names = sorted(file.stem for file in HERE.glob("*.py") if file.stem != "make")
    parser = argparse.ArgumentParser("python -m results.make", description=__doc__)
    for_cpus = [name for name in names if not name.startswith("paper_")]
    parser.add_argument("--only", nargs="+", choices=names, default=for_cpus, help="by default, all that need no GPU")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of local data sets")
    parser.add_argument("--trial", action="store_true", help="run at a tiny size, and publish nothing")
    parser.add_argument("--launcher", nargs="+", default=[], help="such as hydra/launcher=submitit_slurm")
    options = parser.parse_args(arguments)
    if others := [one for one in options.launcher if not one.lstrip("+").startswith("hydra")]:
        parser.error(f"{others[0]} is not an option of Hydra's launcher, and could change the result.")
    for name in options.only:
        folder = Path("runs", "results-trial" if options.trial else "results", name)
        print(table(make(name, Study(folder, options.data.expanduser(), options.launcher, options.trial))))
        for page, text in {} if options.trial else stale_pages(HERE.parent).items():
            write_text(page, text)


if __name__ == "__main__":
    main()
