"""Whether a masked and a causal model follow the latest examples, when the labels flip halfway through the prompt."""

from collections.abc import Iterator

from results.make import Cell, Study, sweep

SEEDS = [1, 2, 3]  # of the prompts, since nothing is trained
MODELS = ["answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]
FORMAT = {"Accuracy before the flip": ".0%", "Recency gap": ".2f"}


def cells(study: Study) -> Iterator[Cell]:
    task = ["task=icl", "task.experiments=[flip]", "task.binary=words", "task.examples=8", "task.points=2"]
    options = [*task, f"task.limit={study.size(24, 2)}", f"checkpoint={sweep(MODELS)}", f"seed={sweep(SEEDS)}"]
    for found in study.evaluate("flip", *options):
        flip = found["flip"]
        for column, key in zip(FORMAT, ("accuracy", "recency_gap"), strict=True):
            yield Cell(found["checkpoint"].split("/")[1], column, found["seed"], flip[key], {})
