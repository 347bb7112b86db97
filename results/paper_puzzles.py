"""The paper's table of puzzles, at its size and training length. It needs a GPU."""

from collections.abc import Iterator

from results.make import Cell, Study, sweep

SEEDS = [1, 2, 3]
FORMAT = ".1%"
PUZZLES = {"sudoku9": "Sudoku", "sat9": "3-SAT", "countdown4": "Countdown"}
MODELS = {"ar": ("AR", [1]), "mdlm": ("MDLM", [20]), "looped": ("Looped", [2, 3]), "mdit": ("CCDD", [2, 3])}
TESTS = {"sudoku9": "sudoku_test.csv", "sat9": "3sat9_test.jsonl", "countdown4": "cd4_test.jsonl"}


def cells(study: Study) -> Iterator[Cell]:
    for puzzle, column in PUZZLES.items():
        (test,) = study.files(f"puzzles/{TESTS[puzzle]}")
        for model, (name, steps) in MODELS.items():
            options = [f"experiment={puzzle}", f"model={model}", f"data.test={test}", f"seed={sweep(SEEDS)}"]
            runs = study.train(f"{puzzle}-{model}", *options, *["data.train_size=64", "size=pico"] * study.trial)
            task = ["task=puzzles", f"steps=[{sweep(steps)}]", f"task.limit={study.size(1000, 2)}"]
            for found in study.evaluate(f"{puzzle}-{model}-test", *task, f"checkpoint={sweep(runs)}"):
                for count, accuracy in found["accuracy"].items():
                    row = name if found["causal"] else f"{name}, {count} steps"
                    yield Cell(row, column, runs[found["checkpoint"]]["seed"], accuracy, {})
