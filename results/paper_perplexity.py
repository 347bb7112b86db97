"""The paper's perplexities on LM1B and OpenWebText, with the bound beside them. It needs GPUs and the hub."""

from collections.abc import Iterator

from results.make import Cell, Study, sweep

SEEDS = [1]  # a run takes 50 to 400 GPU hours
FORMAT = ".2f"
EXPERIMENTS = ["lm1b_mdlm", "lm1b_mdit", "lm1b_moedit", "lm1b_mmdit"]
EXPERIMENTS += ["owt_mdlm", "owt_moedit", "owt_mdlm_gpt2", "owt_moedit_roberta", "owt_gidd"]


def cells(study: Study) -> Iterator[Cell]:
    runs = study.train("runs", f"experiment={sweep(EXPERIMENTS)}", f"seed={sweep(SEEDS)}")
    names = dict(zip(runs, (name for name in EXPERIMENTS for _ in SEEDS), strict=True))
    limit = ["task.limit=8"] if study.trial else []
    for found in study.evaluate("valid", "task=perplexity", f"checkpoint={sweep(runs)}", *limit):
        folder = found["checkpoint"]
        for key in ("ppl_bound", "ppl_paper"):
            if found[key] is not None:
                yield Cell(f"`{names[folder]}`", f"`{key}`", runs[folder]["seed"], found[key], {})
