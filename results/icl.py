"""Whether a masked and a causal model learn from examples, and follow the latest when the labels flip halfway."""

from collections.abc import Iterator

from results.make import Cell, Study, sweep

SEEDS = [1, 2, 3]  # of the prompts, since nothing is trained
MODELS = ["answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]
DATA_SETS = {"sst2": "SST-2, 8 shots", "words": "Words, 8 shots"}
FLIP = {"accuracy": "Words, before the flip", "recency_gap": "Recency gap"}
FORMAT = dict.fromkeys([*DATA_SETS.values(), FLIP["accuracy"]], ".0%") | {FLIP["recency_gap"]: ".2f"}


def cells(study: Study) -> Iterator[Cell]:
    study.files("sst2/train.tsv", "sst2/dev.tsv")
    task = ["task=icl", "task.experiments=[shots,flip]", f"task.folder={study.data}", f"task.limit={study.size(32, 2)}"]
    task += [f"task.datasets=[{sweep(DATA_SETS)}]", "task.shots=[8]"]
    task += ["task.binary=words", "task.examples=16", "task.points=2"]
    for found in study.evaluate("prompts", *task, f"checkpoint={sweep(MODELS)}", f"seed={sweep(SEEDS)}"):
        figures = {DATA_SETS[row["dataset"]]: row["accuracy"] for row in found["shots"]["rows"]}
        figures |= {column: found["flip"][key] for key, column in FLIP.items()}
        for column, value in figures.items():
            yield Cell(found["checkpoint"].split("/")[1], column, found["seed"], value, {})
