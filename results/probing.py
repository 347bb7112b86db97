"""How well the hidden states of a half-trained CCDD foretell its success on Countdown-3, beside its own confidence."""

from collections.abc import Iterator

from results.make import Cell, Study, sweep

SEEDS = [1, 2, 3]
FORMAT = ".3f"
PROBES = {
    "auc_nested": "The paper's probe, on hidden states",
    "auc_shuffled": "The same on shuffled labels",
    "auc_confidence": "Confidence alone",
    "auc_combined": "Hidden states and confidence",
}


def cells(study: Study) -> Iterator[Cell]:
    runs = study.train("runs", "experiment=solve_countdown3", "max_steps=700", f"seed={sweep(SEEDS)}")
    task = ["task=probe", "task.split=valid", f"task.limit={study.size(2000, 16)}", "steps=8", "task.regions=1"]
    task += ["task.shuffles=1", "task.best_of=1", "task.live=0"]
    for found in study.evaluate("probes", *task, f"checkpoint={sweep(runs)}"):
        seed, details = runs[found["checkpoint"]]["seed"], {"accuracy": found["accuracy"]}
        for key, row in PROBES.items():
            if found.get(key) is not None:  # a trial has too few right answers
                yield Cell(row, "AUC", seed, found[key], details)
