"""The README's picture: the tokens and the latents of one sample, from the model that `make demo` trains."""

import textwrap
from collections.abc import Iterator

from matplotlib.figure import Figure

import ccdd
from ccdd.models.generate import Observer
from ccdd.models.steering import plan
from results.make import Cell, Study

SEEDS: list[int] = []
FORMAT = ""
STEPS, SHOWN = 16, (0, 6, 11, 16)
LINE = 44  # characters


class States(Observer):
    def __init__(self) -> None:
        self.seen: list[ccdd.State] = []

    def see(self, step: ccdd.State) -> None:
        self.seen.append(step)


def cells(study: Study) -> Iterator[Cell]:
    (run,) = study.train("runs", "experiment=quickstart", "seed=0")
    model, states = ccdd.load(run), States()
    model.sample(*plan(model, 1, steps=STEPS), seed=0, batch_size=1, observers=[states])
    tokenizer, final = model.spec.tokenizer, states.seen[-1].tokens[0].tolist()
    pieces = tokenizer.pieces(final)

    figure = Figure(figsize=(14, 3.8), layout="constrained")
    above, below = figure.subplots(2, len(SHOWN), height_ratios=(1, 1.1))
    for step, words, picture in zip(SHOWN, above, below, strict=True):
        state = states.seen[max(step - 1, 0)]
        known = (state.tokens[0] != tokenizer.mask_id).tolist()
        text = "".join(
            piece if shown else "".join(" " if c == " " else "░" for c in piece)
            for piece, shown in zip(pieces, known, strict=True)
        )
        words.text(0, 1, textwrap.fill(text, LINE), family="monospace", size=9, va="top", parse_math=False)
        words.set_title(f"After step {state.index} of {STEPS}", loc="left")
        words.set(xticks=[], yticks=[], frame_on=False)
        assert state.latents is not None
        latents = state.latents[0].float().T.cpu()
        limit = 2.5 * float(latents.std())
        picture.imshow(latents, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
        picture.set(xticks=[], yticks=[], xlabel="position")
    above[0].set_ylabel("tokens", size=12)
    below[0].set_ylabel("latents", size=12)
    figure.savefig(study.picture("denoising.png"), dpi=100)
    yield from ()
