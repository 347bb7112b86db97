"""The share of samples that are distinct molecules of QM9, in one and two passes, before and after post-training."""

from collections.abc import Iterator
from random import Random

import ccdd
from examples.molecules import draw, read_molecules
from results.make import Cell, Study, listed, sweep

SEEDS = [1, 2, 3]
MODELS = {"mdit": "CCDD", "mdlm": "MDLM"}
PASSES = {1: "1 pass", 2: "2 passes"}
FORMAT = ".1%"
LONGEST, HELD_OUT = 23, 4000


def split(study: Study) -> list[str]:
    """The training and validation text. They do not depend on how the user's files divide or order QM9."""
    names = [f"qm9/{file.name}" for file in sorted((study.data / "qm9").glob("*.smi"))] or ["qm9/qm9.smi"]
    molecules = sorted(smiles for smiles in read_molecules(*study.files(*names)) if len(smiles) <= LONGEST)
    Random(0).shuffle(molecules)
    held = min(HELD_OUT, len(molecules) // 4)
    return ["\n".join(part) + "\n" for part in (molecules[held:], molecules[:held])]


def cells(study: Study) -> Iterator[Cell]:
    train, valid = map(study.written, ("train.smi", "valid.smi"), split(study))
    data = [f"data.train={train}", f"data.valid={valid}"]
    bases = study.train("bases", "experiment=molecules", *data, f"model={sweep(MODELS)}", f"seed={sweep(SEEDS)}")

    tuned = {}
    for seed in SEEDS:  # a run is post-trained with the seed of its base
        parents = sweep(folder for folder, run in bases.items() if run["seed"] == seed)
        options = [f"checkpoint={parents}", "reward=critic", f"sampler.steps={sweep(PASSES)}", f"seed={seed}"]
        tuned |= study.train("critic", *options, *(["rewards.critic_head_start=1"] if study.trial else []))

    scoring = ["plugins=[examples.molecules]", "task=molecules", f"task.files={listed([train, valid])}"]
    scoring += ["task.temperature=[0,0.2,0.4,0.6,0.8,1]", f"task.samples={study.size(1024, 16)}"]
    for passes, column in PASSES.items():
        runs = bases | {folder: run for folder, run in tuned.items() if run["sampler"]["steps"] == passes}
        # A post-training run may collapse, so its last and its best checkpoint compete, as the temperatures do.
        files = {f"{folder}/checkpoints/last.ckpt": folder for folder in runs}
        files |= {f"{folder}/checkpoints/best.ckpt": folder for folder in runs if folder in tuned}
        results = study.evaluate(f"passes-{passes}", f"checkpoint={sweep(files)}", f"task.passes={passes}", *scoring)
        for folder, run in runs.items():
            own = [one for one in results if files[one["checkpoint"]] == folder]
            found = max(own, key=lambda one: one["known_when_choosing"])
            row = MODELS[found["model"]] + (", post-trained" if folder in tuned else "")
            details = {key: found[key] for key in ("valid", "temperature", "step")}
            yield Cell(row, column, run["seed"], found["known"], details)
            if (row, passes, run["seed"]) == ("CCDD, post-trained", 2, SEEDS[0]):
                texts = ccdd.load(found["checkpoint"]).generate(64, temperature=found["temperature"])
                draw(texts, study.picture("molecules.png"))
