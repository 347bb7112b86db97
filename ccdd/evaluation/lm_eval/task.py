"""`task=lm_eval`: the tasks of EleutherAI's lm-eval."""

import importlib
import json
import logging
import os
import re
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ccdd.common.errors import UserError, first_line, require
from ccdd.common.registry import register
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.settings import LmEvalSettings, axis
from ccdd.evaluation.tables import print_table, with_error
from ccdd.models.model import Model

log = logging.getLogger(__name__)


def _import_hugging_face_evaluate() -> None:
    """lm-eval imports a package named `evaluate`, and `python evaluate.py` puts our script in its way."""
    before = list(sys.path)
    sys.path[:] = [entry for entry in before if not Path(entry, "evaluate.py").is_file()]
    try:
        if not hasattr(sys.modules.get("evaluate"), "__path__"):
            sys.modules.pop("evaluate", None)
        if find_spec("evaluate"):
            importlib.import_module("evaluate")
    finally:
        sys.path[:] = before


@patch.dict(os.environ, LOCAL_RANK="0")  # lm-eval returns its results only there, and every process needs them
def _measure(job: Job, model: Model, settings: LmEvalSettings, names: list[str], manager: Any) -> Run:
    from lm_eval import simple_evaluate

    from ccdd.evaluation.lm_eval.harness import VERSION, HarnessModel

    if model.spec.never_dropped_latent:
        model.warn(f"{model.path} was trained with p_drop=0, so its likelihoods come from an untrained branch.")
    harness = HarnessModel(model, settings.sampler, settings.new_tokens, settings.draws, job.seed, job.batch_size)
    try:
        found = simple_evaluate(
            model=harness,
            tasks=names,
            task_manager=manager,
            limit=settings.limit,
            num_fewshot=settings.num_fewshot,
            apply_chat_template=model.chat is not None,
            confirm_run_unsafe_code=settings.run_code,
        )
    except (OSError, ValueError) as error:  # a data set that cannot be had, or a task that runs generated code
        runs_code = re.search("unsafe|HF_ALLOW_CODE_EVAL", str(error))
        fix = "Pass task.run_code=true to allow it." if runs_code else "Check the task and its data."
        raise UserError(f"lm-eval could not run {', '.join(names)}: {first_line(error)}\n{fix}") from error
    except ImportError as error:
        raise UserError(f"lm-eval's task needs another package: {first_line(error)}\nInstall it with pip.") from error
    if harness.cut:
        log.warning(f"{harness.cut} requests lost their beginning to fit the window of {model.path}.")
    if harness.split_tokens:
        log.warning(
            f"In {harness.split_tokens} requests a token spans the end of the context. Their whole continuation is "
            "scored, which lm-eval's own models do not do, so figures from those may differ."
        )
    plain = json.loads(json.dumps({key: found.get(key) for key in ("results", "n-shot", "n-samples")}, default=str))
    run = {"tasks": plain["results"], "shots": plain["n-shot"], "examples": plain["n-samples"], "cut": harness.cut}
    run |= {"grader_version": VERSION, "lm_eval_version": version("lm_eval"), "split_tokens": harness.split_tokens}
    for task, items in (found.get("samples") or {}).items():
        job.record("predictions.jsonl", ({"task": task} | item for item in items))
    return run | {"generation": harness.used}


@register("task", "lm_eval")
def evaluate(job: Job, settings: LmEvalSettings) -> list[Run]:
    require(find_spec("lm_eval"), "task=lm_eval needs more packages: pip install 'ccdd[lm-eval]'.")
    _import_hugging_face_evaluate()
    if settings.run_code:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"  # the same consent, as the code metric asks for it
    from lm_eval.tasks import TaskManager

    names, rows = axis(settings.tasks, "task.tasks"), []
    folder = settings.include_path and str(Path(settings.include_path).expanduser())
    manager = TaskManager(include_path=folder, include_defaults=not folder)
    if folder and set(names) - set(manager.all_tasks):  # indexing lm-eval's own takes a while
        manager = TaskManager(include_path=folder)
    for name in names:
        require(name in manager.all_tasks, f"lm-eval has no task {name!r}. task.include_path=FOLDER adds your own.")
    runs = [entry | _measure(job, model, settings, names, manager) for model, entry in job.models()]
    for run in runs:
        for task, figures in run["tasks"].items():
            for key, value in figures.items():
                name, comma, kind = key.partition(",")
                if comma and isinstance(value, float) and not name.endswith("_stderr"):
                    error = figures.get(f"{name}_stderr,{kind}")
                    shown = with_error(value, error if isinstance(error, float) else None, ".4f")
                    rows.append([run["checkpoint"], task, name if kind == "none" else key, shown])
    print_table("lm-eval", ["checkpoint", "task", "metric", "value ± standard error"], rows)
    return runs
