"""The perplexity bound of the default recipe, against MDLM with the same layers, optimizer and steps."""

from collections.abc import Iterator

from results.make import Cell, Study, sweep

SEEDS = [1, 2, 3]
FORMAT = {"`ppl_bound`": ".1f", "`bits_per_byte`": ".3f"}
MODELS = {"mdit": "CCDD", "mdlm": "MDLM"}


def cells(study: Study) -> Iterator[Cell]:
    train, valid, test = study.files("ptb/ptb.train.txt", "ptb/ptb.valid.txt", "ptb/ptb.test.txt")
    data = ["data=text", f"data.train={train}", f"data.valid={valid}"]
    runs = study.train("runs", *data, f"model={sweep(MODELS)}", f"seed={sweep(SEEDS)}")
    scoring = ["task=perplexity", "task.draws=2", "task.with_latents=false", "data=text", f"data.valid={test}"]
    for found in study.evaluate("test", f"checkpoint={sweep(runs)}", *scoring, *["task.limit=8"] * study.trial):
        for key in ("ppl_bound", "bits_per_byte"):
            yield Cell(MODELS[found["model"]], f"`{key}`", runs[found["checkpoint"]]["seed"], found[key], {})
