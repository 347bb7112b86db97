"""From a file of SMILES to a picture of sampled molecules. It needs RDKit: pip install 'ccdd[molecules]'.

ccdd train experiment=molecules data.train=molecules.smi output_dir=runs/molecules
ccdd train checkpoint=runs/molecules reward=critic output_dir=runs/molecules-critic
python examples/molecules.py runs/molecules-critic molecules.smi --passes 2

As a plug-in, it adds the same measurement to `ccdd evaluate`.
"""

import argparse
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from rdkit import Chem, rdBase
from rdkit.Chem import Draw

import ccdd

rdBase.DisableLog("rdApp.*")


@dataclass(frozen=True)
class Settings:
    files: list[Path] = field(default_factory=list)  # a SMILES in each line
    passes: int | None = None  # null is the checkpoint's own
    temperature: list[float | None] = field(default_factory=lambda: [None])  # likewise, or the best of several
    samples: int = 1024


def canonical(smiles: str) -> str | None:
    molecule = Chem.MolFromSmiles(smiles) if smiles.strip() else None
    return molecule and Chem.MolToSmiles(molecule)


@cache
def read_molecules(*files: Path) -> set[str]:
    lines = (line for file in files for line in file.read_text("utf-8-sig").splitlines())
    return set(filter(None, map(canonical, lines)))


def draw(texts: list[str], picture: Path) -> None:
    """The first 12 texts that are valid molecules."""
    if shown := list(filter(canonical, texts))[:12]:
        Draw.MolsToGridImage([Chem.MolFromSmiles(text) for text in shown], 6, (180, 140), shown).save(picture)


def measure(model: Any, settings: Settings, seed: int = 0) -> tuple[dict[str, Any], list[str]]:
    """The shares of samples that are valid, and that are distinct and in the files. Also the valid samples."""
    known = read_molecules(*settings.files)

    def valid_samples(temperature: float | None, seed: int) -> list[str]:
        texts = model.generate(settings.samples, steps=settings.passes, temperature=temperature, seed=seed)
        return [smiles for smiles in map(canonical, texts) if smiles]

    # The temperature is chosen on other samples than those that are reported.
    tried = {one: len(known.intersection(valid_samples(one, seed + 1))) for one in settings.temperature}
    temperature = max(tried, key=tried.__getitem__)
    valid = valid_samples(temperature, seed)
    shares = {"valid": len(valid) / settings.samples, "known": len(known.intersection(valid)) / settings.samples}
    return shares | {"temperature": temperature, "known_when_choosing": tried[temperature] / settings.samples}, valid


@ccdd.register("task", "molecules")
def molecules(job: Any, settings: Settings) -> list[dict[str, Any]]:
    if not settings.files:
        raise ccdd.UserError("Name the files of known molecules, as in 'task.files=[train.smi,valid.smi]'.")
    return [entry | measure(model, settings, job.seed)[0] for model, entry in job.models()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Count the distinct samples that are in the files, and draw 12.")
    parser.add_argument("checkpoint")
    parser.add_argument("files", nargs="+", type=Path, help="a SMILES in each line")
    parser.add_argument("--passes", type=int, help="by default, the checkpoint's own")
    parser.add_argument("--temperature", type=float, nargs="+", default=[None], help="likewise, or the best of several")
    parser.add_argument("--samples", type=int, default=Settings.samples)
    parser.add_argument("--picture", type=Path, default="molecules.png")
    options = parser.parse_args()

    settings = Settings(options.files, options.passes, options.temperature, options.samples)
    figures, valid = measure(ccdd.load(options.checkpoint), settings)
    if len(options.temperature) > 1:
        print(f"The best temperature is {figures['temperature']}.")
    print(f"{figures['valid']:.1%} valid, {figures['known']:.1%} distinct and in the files")
    draw(valid, options.picture)


if __name__ == "__main__":
    main()
