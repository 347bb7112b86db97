"""The README's picture: the tokens and the latents of one sample, from the model that `make demo` trains."""

import re
from collections.abc import Iterator

import torch
from matplotlib.figure import Figure

import ccdd
from ccdd.models.generate import Observer
from ccdd.models.steering import plan
from results.make import Cell, Study

SEEDS: list[int] = []
FORMAT = ""
SHOWN = [1, 6, 12, 18, 24, 32]  # steps
WORDS = 8


class States(Observer):
    def __init__(self) -> None:
        self.seen: list[ccdd.State] = []

    def see(self, step: ccdd.State) -> None:
        self.seen.append(step)


def cells(study: Study) -> Iterator[Cell]:
    (run,) = study.train("runs", "experiment=quickstart", "seed=0")
    model, states = ccdd.load(run), States()
    model.sample(*plan(model, 1, steps=SHOWN[-1]), seed=0, batch_size=1, observers=[states])
    tokenizer, table = model.spec.tokenizer, model.spec.encoder["table"].float()
    shown = [states.seen[step - 1] for step in SHOWN]
    tokens = torch.stack([state.tokens[0, :WORDS] for state in shown]).cpu()
    latents = torch.stack([state.latents[0, :WORDS] for state in shown]).float().cpu()
    likeness = torch.cosine_similarity(latents[:, :, None], table, dim=-1)  # [steps, words, vocabulary]
    final = likeness.take_along_dim(tokens[-1, None, :, None], 2)[..., 0]
    readable = torch.tensor(
        [re.fullmatch(r" \w\w+|[A-Z]\w+|[.,]", tokenizer.decode([i])) is not None for i in range(len(table))]
    )
    nearest = likeness.masked_fill(~readable, -1).argmax(2)

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    panels = {
        "Latents: noise turns into word vectors. Each is shown as its nearest word.": (nearest, final),
        "Tokens: masks turn into words.": (tokens, (tokens != tokenizer.mask_id).float()),
    }
    for panel, (title, (words, shade)), colours in zip(
        figure.subplots(2), panels.items(), ("Oranges", "Blues"), strict=True
    ):
        panel.pcolormesh(shade.clamp(min=0), cmap=colours, vmin=0, vmax=2.2, edgecolor="white", linewidth=2)
        for row, line in enumerate(words.tolist()):
            for place, token in enumerate(line):
                word = "░░░" if token == tokenizer.mask_id else tokenizer.decode([token]).strip()
                ink = float(shade[row, place].clamp(0.3, 1))
                panel.text(place + 0.5, row + 0.5, word, ha="center", va="center", alpha=ink, parse_math=False)
        panel.set_yticks(torch.arange(len(SHOWN)) + 0.5, [f"step {step}" for step in SHOWN])
        panel.set(xticks=[], ylim=(len(SHOWN), 0), frame_on=False)
        panel.tick_params(length=0)
        panel.set_title(title, loc="left")
    figure.savefig(study.picture("denoising.png"), dpi=110)
    yield from ()
