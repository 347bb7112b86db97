"""The share of Countdown-3's public test problems that each model solves, with the same training arithmetic."""

from collections.abc import Iterator

from results.make import Cell, Study, sweep

SEEDS = [1, 2, 3]
FORMAT = ".1%"
STEPS = {1: "1 pass", 3: "3 passes", 15: "15 steps"}  # an answer has 15 tokens
MODELS = {
    "CCDD": ["model=mdit"],
    "MDLM with CCDD's memory and loss": ["model=mdlm", "objective=rollout"],
    "MDLM": ["model=mdlm"],
    "Looped": ["model=looped"],
    "AR": ["model=ar"],
}
ABLATIONS = {"latent_dropped": "CCDD without its latent", "memory_dropped": "CCDD without its memory"}


def cells(study: Study) -> Iterator[Cell]:
    (test,), ablated = study.files("puzzles/cd3_test.jsonl"), []
    training = ["experiment=solve_countdown3", f"data.test={test}", f"seed={sweep(SEEDS)}"]
    task = ["task=puzzles", f"steps=[{sweep(STEPS)}]", f"task.limit={study.size(1000, 8)}"]
    for place, (row, model) in enumerate(MODELS.items()):
        runs = study.train(f"runs-{place}", *training, *model)
        options = [*task, f"checkpoint={sweep(runs)}", f"task.ablations={row == 'CCDD'}"]
        for found in study.evaluate(f"test-{place}", *options):
            seed = runs[found["checkpoint"]]["seed"]
            for steps in [15] if found["causal"] else STEPS:
                passes = {"passes": found["nfe"][str(steps)]}
                yield Cell(row, STEPS[steps], seed, found["accuracy"][str(steps)], passes)
            for name, label in ABLATIONS.items() if row == "CCDD" else ():
                ablated.append(Cell(label, STEPS[3], seed, found["ablations"][name]["accuracy"]["3"], {}))
    yield from ablated
