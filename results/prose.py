"""How close the Penn Treebank's characters are to real text in one to eight passes, for jumps and for MDLM."""

from collections.abc import Iterator

from results.make import Cell, Study, sweep

SEEDS = [1, 2, 3]
MODELS = {"mdit": "CCDD", "mdlm": "MDLM"}
PASSES = [1, 2, 4, 8]
FORMAT = {"`js_4`": ".3f", "`non_words`": ".0%", "`entropy`": ".2f"}
TEMPERATURES = [0, 0.4, 0.6, 0.7, 0.8, 1]


def cells(study: Study) -> Iterator[Cell]:
    train, valid, test = study.files("ptb/ptb.train.txt", "ptb/ptb.valid.txt", "ptb/ptb.test.txt")
    data = ["data=text", f"data.train={train}"]
    options = ["experiment=jumps", *data, f"data.valid={valid}", f"model={sweep(MODELS)}", f"seed={sweep(SEEDS)}"]
    runs = study.train("runs", *options)

    # Fewer samples would favour a colder sampler, so the choice is made with as many as are reported.
    task, found_cells = ["task=sweep", "task.judge=null", f"num_samples={study.size(512, 4)}"], []
    for model, name in MODELS.items():
        own = [folder for folder, run in runs.items() if run["model"]["name"] == model]
        grid = [f"steps=[{sweep(PASSES)}]", f"temperature=[{sweep(TEMPERATURES)}]", *["jumps=[0,1]"] * (name == "CCDD")]
        (tried,) = study.evaluate(f"valid-{model}", *task, f"checkpoint={own[0]}", *grid, "task.copied=false")
        for passes in PASSES:  # the sampler is chosen on the validation text, with the first seed's model
            best = min((cell for cell in tried["cells"] if cell["steps"] == passes), key=lambda cell: cell["js_4"])
            sampler = {key: best[key] for key in ("steps", "temperature", "jumps") if best[key] is not None}
            options = [*task, *data, f"data.valid={test}", "seed=1"]
            options += [f"checkpoint={sweep(own)}", *(f"{key}={value}" for key, value in sampler.items())]
            for found in study.evaluate(f"test-{model}-{passes}", *options):
                row = f"{name}, {passes} pass{'es' * (passes > 1)}"
                found_cells.append((passes, row, runs[found["checkpoint"]]["seed"], found["cells"][0], sampler))
    rows = [*sorted(found_cells, key=lambda one: one[0]), (0, "The test text", SEEDS[0], found["real"], {})]
    for _, row, seed, figures, sampler in rows:
        for column in FORMAT:
            if (value := figures[column.strip("`")]) is not None:
                yield Cell(row, column, seed, value, sampler)
