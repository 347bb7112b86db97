"""`-m`: a command for every combination of values, here or through one of Hydra's launchers."""

import gc
import glob
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, product
from math import prod
from pathlib import Path
from typing import Any

from hydra import compose
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Glob
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from ccdd.commands.config import import_named_plugins, read_request, run_command
from ccdd.commands.evaluate import expand_patterns
from ccdd.commands.main import exit_status, log_to_console
from ccdd.common.errors import UserError, first_line, require
from ccdd.common.options import within
from ccdd.common.storage import fingerprint, write_text
from ccdd.formats.checkpoint import FOLDER
from ccdd.options.arguments import (
    NAMES,
    TEXT,
    composing,
    config_name,
    group_options,
    parse_override,
    quoted,
    sort_arguments,
    split_items,
)
from ccdd.options.layers import Request
from ccdd.training.options import FREE, UNRECORDED, checked

log = logging.getLogger(__name__)
LAUNCHER_OPTIONS = ("hydra/launcher", "hydra.launcher", "hydra.job.env_set")
LAUNCHER_FOLDER = ".launcher"  # hidden, so that a glob over the sweep's folder finds only runs
# Hydra's own logging and copies of the config would only repeat what each run writes.
QUIET = ("hydra/job_logging=none", "hydra.output_subdir=null", "hydra.sweep.subdir=''")
FINISHED = ".finished"
MOST_RUNS = 10_000
LONGEST_PART = 40  # characters of a value in a folder's name
LONGEST_NAME = 200  # bytes; file systems allow 255


def values_of(argument: str, config_dir: str | None) -> list[str]:
    """One argument for each value that `argument` sweeps over."""
    key, equals, value = argument.partition("=")
    if not equals or key in TEXT or key == "output_dir":
        return [argument]
    if key in NAMES:
        values = split_items(value) or [value]
        values = expand_patterns(values) if key == "branch" else values
    elif not (override := parse_override(argument)).is_sweep_override():
        return [argument]
    elif isinstance(pattern := override.value(), Glob):
        values = pattern.filter(group_options(override.key_or_group, config_dir))
    else:
        require(override.is_discrete_sweep(), f"{argument} has no end of values. List them, or use range(...).")
        values = list(islice(override.sweep_string_iterator(), MOST_RUNS + 1))
    require(values, f"{argument} gives no value to sweep over.")
    return [f"{key}={value}" for value in dict.fromkeys(values)]


def expand(arguments: list[str], config_dir: str | None) -> tuple[list[list[str]], list[str]]:
    """The arguments of each run, and the keys that have several values. The last mention of an option wins."""
    axes = {argument.partition("=")[0]: values_of(argument, config_dir) for argument in arguments}
    require(prod(map(len, axes.values())) <= MOST_RUNS, f"A sweep has at most {MOST_RUNS:,} runs. Give fewer values.")
    return [list(run) for run in product(*axes.values())], [key for key, values in axes.items() if len(values) > 1]


def _safe(value: str) -> str:
    """Fit for a folder's name. Where characters are lost, a hash keeps two values apart."""
    safe = re.sub(r"[^\w.-]+", "-", value)[-LONGEST_PART:]
    return value if safe == value else f"{safe.strip('-.')}-{fingerprint(value)[:6]}"


def folder_name(arguments: list[str], swept: list[str], config: dict[str, Any]) -> str:
    """Such as `model-mdit_seed-1`. The seed is always in it, so that a study of one seed can be given more.

    A branch has its parent's seed, and is named after that run and any milestone, as in `seed-1_step-0000200`.
    """
    values = {key.lstrip("+"): value for key, _, value in (a.partition("=") for a in arguments) if key in swept}
    branch = config.get("branch") and re.sub(rf"/{FOLDER}/([^/]*)\.ckpt$", r"_\1", Path(config["branch"]).as_posix())
    values |= {} if branch or config.get("seed") is None else {"seed": str(config["seed"])}
    own = [f"{_safe(key)}-{_safe(value)}" for key, value in sorted(values.items()) if key != "branch"]
    name = "_".join([os.path.basename(os.path.abspath(branch)), *own] if branch else own) or "run"
    return name if len(name.encode()) <= LONGEST_NAME else f"{name[:LONGEST_PART]}-{fingerprint(name)}"


@dataclass(frozen=True)
class Job:
    """One run of a sweep."""

    command: str
    arguments: list[str]  # of the command, with its flags
    request: Request  # what they ask for

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.request.merge(final=False).config

    @property
    def folder(self) -> Path:
        return Path(self.config["output_dir"])

    def run(self) -> int:
        """Training resumes by itself. Any other command leaves a marker until the whole sweep has finished."""
        import_named_plugins(self.request)  # again, since a launcher runs this in another process
        if self.command == "train":
            from ccdd.training.launch import ranks_to_start

            return self._run_apart() if ranks_to_start(checked(self.request).trainer) else self._run_here()
        given, marker = self.config["checkpoint"], self.folder / FINISHED
        names = [os.path.expanduser(str(name)) for name in (given if isinstance(given, list) else [given])]
        files = [file for name in names for found in (name, f"{name}/*/*.ckpt") for file in sorted(glob.glob(found))]
        key = fingerprint(self.arguments, str(self.config), [*map(os.path.getmtime, files)])  # a model may train on
        if marker.is_file() and marker.read_bytes() == key.encode():
            log.info(f"{self.folder} is finished already.")
            return 0
        if (status := self._run_here() if self.config.get("devices", 1) == 1 else self._run_apart()) == 0:
            write_text(marker, key)
        return status

    def _run_here(self) -> int:
        try:
            return exit_status(self.command, lambda: run_command(self.command, self.request))
        finally:
            if "torch._dynamo" in sys.modules:  # later runs would reach the limit on recompiling, and run uncompiled
                sys.modules["torch"].compiler.reset()
            gc.collect()

    def _run_apart(self) -> int:
        """Lightning gives each rank its process's command line. An interrupted sweep gives the run time to save."""
        command = [sys.executable, "-m", "ccdd", self.command, *self.arguments]
        with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}) as process:
            try:
                return process.wait()
            finally:
                process.terminate()
                process.wait()


def _launched(jobs: list[Job], config: DictConfig) -> int:
    """What a launcher calls in each of its processes."""
    log_to_console()
    try:
        status = jobs[config.job].run()
    except SystemExit as stop:  # training has saved by now
        status = int(stop.code or 0)
    if status == 128 + signal.SIGUSR2:  # which comes before the time limit, for submitit to requeue the job
        signal.raise_signal(signal.SIGUSR2)
    if status == 128 + signal.SIGTERM:  # preempted: without a result, the sweep waits for SLURM to requeue the job
        sys.exit(status)
    return status


@dataclass(frozen=True)
class Sweep:
    folder: Path
    jobs: list[Job]
    launcher: list[str] | None  # Hydra's overrides, if they choose a launcher

    def run(self) -> None:
        """A run that fails does not stop the others."""
        for job in self.jobs:
            if job.command == "train":  # a bad value for the last run is refused before the first has trained for a day
                checked(job.request)
        statuses = list(self._launch(self.launcher) if self.launcher else self._run_here())
        failed = [job.folder.name for job, status in zip(self.jobs, statuses, strict=True) if status]
        logs = f"Their logs are in {self.folder / LAUNCHER_FOLDER}." if self.launcher else "Their messages are above."
        require(
            not failed,
            f"{len(failed)} of {len(self.jobs)} runs in {self.folder} did not finish: {', '.join(failed)}.\n"
            f"{logs} The same command resumes the sweep.",
        )
        for job in self.jobs:
            (job.folder / FINISHED).unlink(missing_ok=True)
        log.info(f"Finished the sweep in {self.folder}")

    def _run_here(self) -> Iterator[int]:
        for number, job in enumerate(self.jobs, 1):
            log.info(f"Run {number} of {len(self.jobs)}: {job.folder}")
            if (status := job.run()) > 128:  # it was stopped by a signal
                sys.exit(status)
            yield status

    def _launch(self, overrides: list[str]) -> list[int]:
        logs = self.folder / LAUNCHER_FOLDER
        overrides = [*overrides, *QUIET, f"hydra.sweep.dir={quoted(str(logs))}"]
        with composing():
            config = compose(config_name(self.jobs[0].command), overrides, return_hydra_config=True)
            context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(context, partial(_launched, self.jobs), config)
        log.info(f"Launching {len(self.jobs)} runs in {self.folder}, and waiting for them. Their logs are in {logs}.")
        try:
            results = launcher.launch([[f"+job={number}"] for number in range(len(self.jobs))], initial_job_idx=0)
        except RuntimeError as error:  # from submitit: no SLURM here, a refused submission, or a killed job
            raise UserError(
                f"The launcher failed: {first_line(error)}\nCheck the hydra.launcher options and the logs in {logs}. "
                "The same command resumes the sweep, and without hydra/launcher it runs on this machine."
            ) from error
        return [result.return_value for result in results]


def _default_folder(command: str, arguments: list[str], swept: list[str]) -> Path:
    """Stays the same when a swept option gets more values, or training gets more steps."""
    ignored = (*FREE, *UNRECORDED) if command == "train" else UNRECORDED
    options = {key: value for key, _, value in (argument.partition("=") for argument in arguments)}
    binding = {key: value for key, value in options.items() if not within(key.lstrip("+"), ignored)}
    identity = {key: value for key, value in (binding | dict.fromkeys(swept)).items() if key != "seed"}
    return Path("runs" if command == "train" else "outputs", f"{command}-sweep-{fingerprint(identity)[:6]}")


def plan_sweep(command: str, arguments: list[str], config_dir: str | None) -> Sweep:
    for_hydra = [argument for argument in arguments if argument.lstrip("+").startswith(("hydra/", "hydra."))]
    for key in (argument.partition("=")[0].lstrip("+") for argument in for_hydra):
        require(
            within(key, LAUNCHER_OPTIONS),
            f"{key} cannot be set. output_dir is the sweep's folder, and Hydra takes {', '.join(LAUNCHER_OPTIONS)}.",
        )
    arguments = [argument for argument in arguments if argument not in for_hydra]
    first = sort_arguments(command, expand(arguments, config_dir)[0][0], config_dir)
    overrides = [*first.for_hydra(config_dir), *for_hydra]
    with composing():
        hydra = compose(config_name(command), overrides, return_hydra_config=True).hydra
    arguments = [*(f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()), *arguments]
    runs, swept = expand(arguments, config_dir)

    configs = [read_request(command, run, config_dir).merge(final=False).config for run in runs]
    folder = Path(str(configs[0]["output_dir"] or _default_folder(command, arguments, swept))).expanduser()
    for run, config in zip(runs, configs, strict=True):
        run.append(f"output_dir={folder / folder_name(run, swept, config)}")
    flags = [f"--config-dir={config_dir}"] if config_dir else []
    jobs = [Job(command, [*flags, *run], read_request(command, run, config_dir)) for run in runs]
    require(
        len({job.folder for job in jobs}) == len(jobs),
        "Two runs of this sweep would share a folder. Give each value once, and branch from runs of different names.",
    )
    return Sweep(folder, jobs, None if hydra.launcher._target_.endswith(".BasicLauncher") else overrides)
