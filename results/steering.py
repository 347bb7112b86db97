"""The share of samples on the topic of their examples, at equal variety, for the latent and two baselines on MDLM."""

import csv
import io
from collections.abc import Iterator

from results.make import Cell, Study, sweep

SEEDS = [1, 2, 3]
FORMAT = ".0%"
EXAMPLES = {1: "1 example", 4: "4 examples", 16: "16 examples"}
WAYS = {
    "latent": "CCDD, by its latent",
    "word counts": "MDLM, by word counts",
    "hidden states": "MDLM, by hidden states",
}
TOPICS = {"1": "world", "2": "sports", "3": "business", "4": "science"}


def labelled_texts(study: Study) -> str:
    """AG News's titles with their descriptions, in lower case. A backslash there stands for a line break."""
    (file,), table = study.files("ag_news/test.csv"), io.StringIO()
    rows = csv.reader(file.read_text("utf-8").splitlines())
    texts = [(" ".join(parts).replace("\\", " ").lower(), TOPICS[label]) for label, *parts in rows]
    csv.writer(table, lineterminator="\n").writerows([("text", "label"), *texts[: study.size(len(texts), 400)]])
    return table.getvalue()


def cells(study: Study) -> Iterator[Cell]:
    news = study.written("news.csv", labelled_texts(study))
    training = ["data=text", f"data.train={news}", "seq_len=32", "batch_size=64", "max_steps=1200"]
    training += ["tokenizer.name=bpe", "tokenizer.vocab_size=2048", "trainer.compile=false", f"seed={sweep(SEEDS)}"]
    joint, masked = study.train("ccdd", *training, "encoder=minilm"), study.train("mdlm", *training, "model=mdlm")

    task = ["task=steering", f"task.file={news}", "task.judge=null", f"task.sets={study.size(16, 1)}", "num_samples=4"]
    task += ["steps=8", "temperature=0.8", f"task.examples=[{sweep(EXAMPLES)}]", f"task.sources={study.size(192, 4)}"]
    results = study.evaluate("latent", *task, f"checkpoint={sweep(joint)}", "guidance=[0.75,1.25,2,3]", "task.bias=[]")
    for found in results + study.evaluate("baselines", *task, f"checkpoint={sweep(masked)}"):
        seed = (joint | masked)[found["checkpoint"]]["seed"]
        for line, share in found["at_equal_variety"].items():
            way, examples = line.split(", ")
            own = [cell for cell in found["cells"] if (cell["way"], cell["examples"]) == (way, int(examples))]
            details = {key: [round(cell[key], 3) for cell in own] for key in ("strength", "on_topic", "variety")}
            # Where no strength costs that much variety, the best of them all counts.
            share = max(details["on_topic"]) if share is None else share
            yield Cell(WAYS[way], EXAMPLES[int(examples)], seed, share, details)
        for like in found["like"]:
            yield Cell("CCDD with `like`: nearest to its source", EXAMPLES[1], seed, like["nearest"], like)
