import csv
import io
import json
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from ccdd import UserError
from ccdd.data import stream
from ccdd.data.loaders import Turns
from ccdd.data.prepare import load_tokenizer
from ccdd.data.sources.build import make_source, require_unseen
from ccdd.data.sources.shards import Shard
from tests.data.conftest import module_at
from tests.support import runs

either_way = pytest.mark.parametrize("streaming", [False, True])


def documents(letter, count, first=0):
    """Each is one row of 8 tokens."""
    return [f"{letter}-{number:05}" for number in range(first, first + count)]


@pytest.fixture
def mix(write, tmp_path, monkeypatch):
    """Makes mixtures of a folder (a), a small table (b) and a hub data set (c). Each holds out 2 documents."""
    monkeypatch.setattr(stream, "BLOCK_CHARACTERS", 30)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    for shard in range(3):
        write(f"web/{shard}.txt", "\n".join(documents("a", 40, 40 * shard)))
    write("set/train.parquet", {"text": documents("c", 62)})
    entries = {
        "a": str(tmp_path / "web"),
        "b": {"train": write("code.csv", "\n".join(["body", *documents("b", 7)])), "column": "body"},
        "c": {"name": str(tmp_path / "set")},
    }

    def mix(streaming=False, **weights):
        train = [entries[letter] for letter in weights]
        given = {"train": train, "weights": list(weights.values())} if len(train) > 1 else {"train": train[0]}
        return make_source({"kind": "text", "holdout": 2, "streaming": streaming, **given})

    return mix


def texts(batches, steps, tokenizer):
    return [tokenizer.decode(row).strip() for batch in islice(batches, steps) for row in batch.tokens]


def resumed(module, step, source, *arguments, **options):
    """Another module, which has the state of `module` at this step."""
    torch.save(module.state_dict(), file := io.BytesIO())
    other = module_at(step, source, *arguments, **options)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return other


@pytest.mark.parametrize("weights", [[1], [1, 1], [0.8, 0, 0.2], [1e-4, 1, 3], np.arange(1, 51) ** 2])
def test_no_source_strays_from_its_share_and_any_step_is_reached_at_once(weights):
    turns, shares = Turns.of(list(map(str, range(len(weights)))), weights), np.divide(weights, sum(weights))
    order = turns.at(0, 7, 7000)[1]
    counts = np.eye(len(weights), dtype=int)[order].cumsum(0)
    assert np.abs(counts - np.arange(1, 7001)[:, None] * shares).max() < 1.5
    for step in (1, 2, 13, 14, 15, 500, 999):
        taken, sources = turns.at(step, 7, 7)
        assert (taken, sources.tolist()) == (counts[7 * step - 1].tolist(), order[7 * step : 7 * step + 7].tolist())
    assert turns.at(10**9, 1000, 0)[0] == pytest.approx(10**12 * shares, abs=2)


@either_way
def test_each_source_gets_its_share_and_a_small_one_repeats(mix, streaming, bytewise, cache):
    module = module_at(0, mix(streaming, a=5, b=3, c=2), bytewise, cache)
    seen = Counter(texts(module.train_dataloader(), 25, bytewise))
    assert Counter(text[0] for text in seen.elements()) == {"a": 50, "b": 30, "c": 20}
    assert {text: count for text, count in seen.items() if count > 1} == dict.fromkeys(documents("b", 5), 6)
    together, *apart = (texts(loader, None, bytewise) for loader in module.val_dataloader())
    assert apart == [documents("a", 2, 118), documents("b", 2, 5), documents("c", 2, 60)]
    assert together == [text for own in apart for text in own] and seen.keys().isdisjoint(together)
    assert module.figure_suffixes == ["", "/web", "/code", "/set"]
    assert (module.valid.info["documents"], module.valid.info["tokens"]) == (6, 48)
    assert {bytewise.decode(row)[0] for row in module.sample_batch(40).tokens} == set("abc")


@either_way
def test_a_mixture_resumes_exactly_on_any_number_of_ranks(mix, streaming, bytewise, cache, monkeypatch):
    source, size = mix(streaming, a=0.55, b=0.15, c=0.3), {"batch_size": 7}
    expected = texts(module_at(0, source, bytewise, cache, **size).train_dataloader(), 40, bytewise)
    ranks = [module_at(0, source, bytewise, cache, rank, 2, **size) for rank in range(2)]
    steps = list(islice(zip(*(module.train_dataloader() for module in ranks), strict=True), 13))
    assert texts((part for step in steps for part in step), None, bytewise) == expected[: 13 * 7]

    def gather(positions, own):
        positions[:] = [part.position for part in steps[-1]]

    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    later = [resumed(ranks[0], 13, source, bytewise, cache, rank, 3, **size).train_dataloader() for rank in range(3)]
    parts = (part for step in zip(*later, strict=True) for part in step)
    assert texts(parts, 27 * 3, bytewise) == expected[13 * 7 :]


@either_way
def test_other_weights_and_sources_go_on_from_each_sources_place(mix, streaming, bytewise, cache):
    module, seen = module_at(0, mix(streaming, a=1), bytewise, cache), []
    for stage, weights in enumerate([{"c": 1, "a": 3}, {"b": 1, "c": 1}, {"a": 1, "c": 1}, {"a": 1}], 1):
        seen += texts(module.train_dataloader(), 4, bytewise)
        module = resumed(module, 4 * stage, mix(streaming, **weights), bytewise, cache)
    assert Counter(text[0] for text in seen) == {"a": 16 + 12 + 8, "b": 8, "c": 4 + 8 + 8}
    alone = texts(module_at(0, mix(streaming, a=1), bytewise, cache).train_dataloader(), 9, bytewise)
    assert sorted(text for text in seen if text[0] == "a") == sorted(alone)
    assert len({text for text in seen if text[0] == "c"}) == 20


def test_changing_a_weight_prepares_nothing_again(mix, cache):
    def made(**weights):
        source = mix(**weights)
        module = module_at(0, source, load_tokenizer("bpe", source, 8, cache, 300), cache)
        return module.key, module.valid.key, module.sample_batch(9).tokens.tolist(), sorted(cache.rglob("*"))

    first, second = made(a=9, b=1), made(a=0, b=1)
    assert first[0] != second[0] and first[1:] == second[1:]


def test_the_tokenizer_is_fitted_on_every_source(mix, write, cache, monkeypatch):
    monkeypatch.setattr("ccdd.data.prepare.FITTING_CHARACTERS", 100)
    assert load_tokenizer("chars", mix(a=1, b=0), 8, cache).can_spell("ab")
    train = [write("long.txt", "\n".join(documents("a", 99))), write("words.txt", "zebra\n" * 30)]
    tokenizer = load_tokenizer("bpe", make_source({"kind": "text", "train": train, "weights": [1, 0]}), 8, cache)
    assert len(tokenizer.encode("zebra")) == 1


def test_pairs_share_the_scored_tokens_and_keep_their_columns_and_latents(write, bytewise, cache):
    def table(name, prompt):
        return write(name, "\n".join(json.dumps({"q": prompt, "r": str(row), name[0]: row}) for row in range(9)))

    pairs = {"prompt_column": "q", "response_column": "r", "holdout": 1, "weights": [1, 1]}
    source = make_source({"kind": "text", "train": [table("x.jsonl", "q"), table("y.jsonl", "qqqq")], **pairs})
    module = module_at(0, source, bytewise, cache)
    module.fill_latents = [lambda *_, part=part, **__: part.tokens[..., None] for part in module.train.parts]
    module.setup("fit")
    scored = Counter()
    for batch in islice(module.train_dataloader(), 9):
        assert torch.equal(batch.latents[..., 0].long(), batch.tokens)
        for row, mask, example in zip(batch.tokens, batch.scored, module.train.examples(batch.rows), strict=True):
            assert bytewise.decode(row[mask]).strip() == str(example.columns["x" if example.prompt == "q" else "y"])
            scored[example.prompt] += int(mask.sum())
    assert scored == {"q": 12 * 6, "qqqq": 24 * 3}
    assert module.train.column_names == ["q", "r", "x", "y"]


@either_way
def test_fifty_sources_are_each_read_a_fixed_number_of_times(write, streaming, bytewise, cache, monkeypatch):
    paths, reads, read = [write(f"{n}/a.txt", "\n".join(documents("a", 9, 9 * n))) for n in range(50)], [], Shard.read
    monkeypatch.setattr(Shard, "read", lambda *arguments, **options: reads.append(1) or read(*arguments, **options))
    source = make_source({"kind": "text", "train": paths, "weights": [1] * 50, "holdout": 1, "streaming": streaming})
    module = module_at(0, source, bytewise, cache, batch_size=100)
    assert len(set(texts(module.train_dataloader(), 1, bytewise))) == 100
    assert len(set(module.figure_suffixes)) == 51 and len(reads) <= 6 * 50


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": [1]}, r"data\.weights has 1 weight\(s\), but data\.train lists 2"),
        ({"train": None}, "lists 0 source"),
        ({"weights": [0, 0]}, "all 0"),
        ({"weights": [1, -1]}, r"data\.weights is"),
        ({"weights": [1, float("nan")]}, r"data\.weights is"),
        ({"valid": "v.txt"}, "one path for each"),
        ({"train": ["a.txt", {"column": "body"}]}, "names its files as `train`"),
        ({"train": ["a.txt", {"name": "a/b", "streaming": True}]}, "for the whole mixture"),
        ({"train": ["a.txt", {"name": "a/b", "colum": "x"}]}, r"data\.colum\. Did you mean data\.column"),
        ({"train": ["a.txt", {"name": "a/b"}], "weights": None}, "needs a mixture"),
    ],
)
def test_bad_settings_are_refused_before_any_file_is_read(settings, message):
    with pytest.raises(UserError, match=message):
        make_source({"kind": "text", "train": ["a.txt", "b.txt"], "weights": [1, 1]} | settings)


def test_sources_that_do_not_go_together_are_refused(mix, write, bytewise, cache, tmp_path):
    def refused(message, *listed, **more):
        with pytest.raises(UserError, match=message):
            module_at(
                0, make_source({"kind": "text", "train": list(listed), "weights": [1, 1], **more}), bytewise, cache
            )

    web, other = str(tmp_path / "web"), write("other.txt", "\n".join(documents("d", 9)))
    refused(r"web holds text that .*0\.txt would score", web, f"{web}/0.txt")
    refused("would score as held out", web, other, valid=[write("v.txt", "valid"), f"{web}/1.txt"])
    refused("same text", other, write("copy.txt", Path(other).read_text()))
    refused("web is packed and chats is chat", web, write("chats.csv", "instruction,output\na,b\nc,d"))
    with pytest.raises(UserError, match="checkpoint was trained on text"):
        require_unseen(
            make_source(mix(b=1, a=1).settings() | {"holdout": 3}), [{"data": mix(a=1, c=1).settings()}], cache
        )


def test_settings_find_the_same_sources_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = ["a.txt", {"train": "more/*.csv", "column": "x"}, {"name": "org/set", "config": "en"}]
    settings = make_source({"kind": "text", "train": train, "weights": [2, 1, 1]}).settings()
    monkeypatch.chdir("/")
    source = make_source(settings)
    assert source.settings() == settings and source.shares == [0.5, 0.25, 0.25]
    assert list(source.parts) == ["a", "more", "set_en"]
    assert source.parts["more"].train == str(tmp_path / "more/*.csv")


def test_a_hub_sets_size_is_that_on_its_card_or_of_its_files(mix, write, tmp_path):
    assert mix(a=1, c=1).parts["set"].training_bytes() == (tmp_path / "set/train.parquet").stat().st_size
    write("set/README.md", "---\ndataset_info:\n  splits:\n  - {name: train, num_bytes: 1234, num_examples: 62}\n---\n")
    assert mix(a=1, c=1).parts["set"].training_bytes() == 1234
    assert make_source({"kind": "hub", "name": str(tmp_path / "set"), "train_split": "no"}).training_bytes() == 0


def test_the_column_of_a_mixture_is_for_its_tables(write, read):
    listed = [write("a.txt", "one\ntwo"), write("b.csv", "body\nthree\nfour")]
    assert read(train=listed, weights=[1, 1], column="body", holdout=1) == ["two", "four"]


def test_a_sources_figure_is_the_perplexity_of_its_own_held_out_text(mix, tmp_path):
    listed = f"data.train=[{tmp_path}/web,{{name:{tmp_path}/set}},{{train:{tmp_path}/code.csv,column:body}}]"
    options = ("model=ar", "data=text", listed, "data.weights=[2,1,1]", "data.holdout=4", "tokenizer.name=chars")
    run = runs.train(tmp_path / "run", *options, "seq_len=8", "max_steps=2", "validation.limit=null")
    *_, logged = csv.DictReader((run / "metrics.csv").read_text().splitlines())
    alone = ("data=hub", f"data.name={tmp_path}/set", "data.holdout=4")
    for name, data in (("val/ppl_bound", ()), ("val/ppl_bound/set", alone)):
        scored = runs.evaluate(run, tmp_path / name, "task=perplexity", *data)
        assert float(logged[name]) == pytest.approx(scored["ppl_bound"], rel=1e-4)
    assert len({logged[f"val/ppl_bound{suffix}"] for suffix in ("", "/web", "/set", "/code")}) == 4
