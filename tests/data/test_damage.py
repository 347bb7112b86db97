"""The prepared text under damage, kills and files that change."""

import errno
import hashlib
import json
import os
import pickle
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest

from ccdd import UserError
from ccdd.data import caching, packing
from ccdd.data.loaders import training_batches
from ccdd.data.prepare import load_tokenizer, prepare
from ccdd.data.sources import lines, shards
from ccdd.data.sources.build import make_source
from ccdd.data.store import SplitWriter

LINES = [f"line {number} " + "word " * (number % 7) ** 2 + "é" for number in range(60)]


@pytest.fixture
def source(write):
    return make_source({"kind": "text", "valid": write("a.txt", "\n".join(LINES))})


def contents(split):
    batch = split.batch(np.arange(len(split)))
    return split.key, batch.tokens.tolist(), batch.scored.tolist(), batch.text_bytes.tolist(), split.info


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


def cut_short(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short])
@pytest.mark.parametrize("name", ["tokens.bin", "rows.bin", "tokens.crc", "rows.crc"])
def test_damage_is_repaired_for_everyone_who_has_the_split_open(name, damage, source, bytewise, cache):
    first, second = (prepare(source, "valid", bytewise, 16, cache) for _ in range(2))
    expected = contents(first)
    damage(first.folder / name)
    assert contents(first) == expected
    rebuilt = (first.folder / name).stat().st_ino
    assert contents(second) == contents(pickle.loads(pickle.dumps(first))) == expected
    assert (first.folder / name).stat().st_ino == rebuilt
    assert [path for path in first.folder.parent.iterdir() if path.is_dir()] == [first.folder]


def test_a_changed_count_in_the_header_is_noticed(source, bytewise, cache):
    split = prepare(source, "valid", bytewise, 16, cache)
    header = split.folder / "split.json"
    header.write_text(header.read_text().replace('"documents": 60', '"documents": 61'))
    assert prepare(source, "valid", bytewise, 16, cache).info["documents"] == 60


def test_a_rank_verifies_the_token_counts_of_other_ranks_rows(source, bytewise, cache):
    split = prepare(source, "valid", bytewise, 16, cache)
    whole = np.fromfile(split.folder / "rows.bin", "<i4").reshape(-1, 3)
    own = next(training_batches(split, len(split), 0, world_size=len(split)))
    mine = (split.tokens == own.tokens.numpy()).all(1, keepdims=True)
    with (split.folder / "rows.bin").open("r+b") as file:
        file.write((whole * mine).tobytes())
    assert next(training_batches(split, len(split), 0, world_size=len(split))).step_real == split.info["tokens"]


def test_damage_is_not_repaired_from_other_text(source, bytewise, cache, write):
    split = prepare(source, "valid", bytewise, 16, cache)
    cut_short(split.folder / "tokens.bin")
    write("a.txt", "other text")
    with pytest.raises(UserError, match=r"a\.txt has to be read again, but has changed"):
        contents(split)


def test_a_damaged_remembered_value_is_computed_again(cache):
    assert caching.remember(cache, "key", lambda: [123]) == caching.remember(cache, "key", list) == [123]
    (path,) = cache.glob("*.json")
    path.write_text(path.read_text().replace("[123]", "[124]"))
    assert caching.remember(cache, "key", lambda: [123]) == [123]


class TestInterruptions:
    @pytest.fixture
    def interrupt(self, monkeypatch):
        """Stops each preparation after `after` writes, the last of which is not saved. Counts the writes."""
        monkeypatch.setattr(packing, "PASSAGE_CHARACTERS", 100)
        monkeypatch.setattr(lines, "ANCHOR_CHARACTERS", 300)
        monkeypatch.setattr("ccdd.data.prepare.SAVE_SECONDS", 0)
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        real, plan = SplitWriter.write, Counter()

        def write(self, *rows):
            real(self, *rows)
            plan["writes"] += 1
            if plan["after"] and plan["writes"] % plan["after"] == 0:
                raise KeyboardInterrupt

        monkeypatch.setattr(SplitWriter, "write", write)
        return plan

    @pytest.mark.parametrize("kind", ["files", "held out", "pairs", "generated"])
    def test_preparation_goes_on_with_the_same_result(self, kind, interrupt, write, bytewise, tmp_path):
        pairs = "\n".join(json.dumps({"q": "q", "a": line}) for line in LINES)
        files = [
            write("a.txt", "\n".join(LINES)),
            write("b.parquet", {"text": LINES[:20]}),
            write("c.txt", " ".join(LINES)),
        ]
        settings = {
            "files": {"valid": files},
            "held out": {"train": files, "holdout": 0.9},
            "pairs": {"valid": write("d.jsonl", pairs), "prompt_column": "q", "response_column": "a"},
            "generated": {"kind": "stories", "valid_size": 8},
        }[kind]
        source = make_source({"kind": "text", **settings} | ({"overlong": "skip"} if kind == "pairs" else {}))
        expected = prepare(source, "valid", bytewise, 64, tmp_path / "whole", workers=2)
        writes, stops = interrupt.pop("writes"), 0
        interrupt["after"] = 6
        while stops < writes:
            try:
                split = prepare(source, "valid", bytewise, 64, tmp_path / "interrupted", workers=2)
                break
            except KeyboardInterrupt:
                stops += 1
        assert contents(split) == contents(expected)
        assert stops > 1 and interrupt["writes"] == writes + stops
        assert sorted(os.listdir(split.folder)) == sorted(os.listdir(expected.folder))

    @pytest.mark.parametrize("name", ["tokens.bin", "rows.crc", "progress.json"])
    def test_damaged_progress_is_not_built_on(self, name, interrupt, source, bytewise, cache, tmp_path):
        interrupt["after"] = 20
        with pytest.raises(KeyboardInterrupt):
            prepare(source, "valid", bytewise, 16, cache)
        interrupt["after"] = 0
        flip_a_bit(next(cache.glob(f"splits/*/{name}")))
        assert contents(prepare(source, "valid", bytewise, 16, cache)) == contents(
            prepare(source, "valid", bytewise, 16, tmp_path / "whole")
        )


@pytest.mark.parametrize("work", ["tokens", "tokenizer", "holdout"])
def test_a_file_that_changes_while_it_is_read_is_not_cached(work, write, bytewise, cache, monkeypatch):
    path = write("a.txt", "\n".join(LINES))
    source = make_source({"kind": "text", "train": path, "valid": None if work == "holdout" else write("b.txt", "b")})
    read = shards.Shard.read

    def read_while_it_is_copied_again(self, *start):
        write("a.txt", "\n".join(LINES[:30]))
        yield from read(self, *start)
        write("a.txt", "\n".join(LINES))
        os.utime(path, (1, 1))

    monkeypatch.setattr(shards.Shard, "read", read_while_it_is_copied_again)
    with pytest.raises(UserError, match=r"a\.txt changed while it was being read"):
        load_tokenizer("chars", source, 8, cache) if work == "tokenizer" else prepare(
            source, "train", bytewise, 8, cache
        )
    assert not list(cache.rglob("*.json"))


def test_a_file_is_hashed_once_until_it_changes(write, cache, monkeypatch):
    monkeypatch.setattr(caching, "TIMESTAMP_SECONDS", 0)
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, name: hashed.append(file.name) or file_digest(file, name))
    source = make_source({"kind": "text", "train": write("a.txt", "\n".join(LINES))})
    tokenizer = load_tokenizer("chars", source, 8, cache)
    train, _ = (prepare(source, split, tokenizer, 8, cache) for split in ("train", "valid"))
    assert hashed.count(source.train) == 1
    write("a.txt", "\n".join(LINES[1:]))
    assert prepare(source, "train", tokenizer, 8, cache).key != train.key and hashed.count(source.train) == 2


def test_too_many_open_files_are_not_taken_for_damage(source, bytewise, cache, monkeypatch):
    header = prepare(source, "valid", bytewise, 16, cache).folder / "split.json"
    monkeypatch.setattr("mmap.mmap", Mock(side_effect=OSError(errno.EMFILE, "Too many open files")))
    with pytest.raises(UserError, match="ulimit -n"):
        prepare(source, "valid", bytewise, 16, cache)
    assert header.exists()
