"""The paper's perplexity on uniformly random text of eight words, where no model can have one below 8."""

from collections.abc import Iterator

from results.make import Cell, Study, sweep

SEEDS = [1, 2, 3]
FORMAT = ".2f"


def cells(study: Study) -> Iterator[Cell]:
    runs = study.train("runs", "experiment=leak", f"seed={sweep(SEEDS)}")
    for p_r in (1, 0):
        for found in study.evaluate(f"p_r-{p_r}", f"checkpoint={sweep(runs)}", "task=perplexity", f"task.p_r={p_r}"):
            seed = runs[found["checkpoint"]]["seed"]
            if p_r:  # the bound reads no latent, so it does not depend on p_r
                yield Cell("CCDD", "`ppl_bound`", seed, found["ppl_bound"], {})
            yield Cell("CCDD", f"`ppl_paper` at `p_r={p_r}`", seed, found["ppl_paper"], {})
